//! Which nodes to ask about a job or an actor.

use itertools::Itertools;

use crate::{
    model::{ActorId, ActorRef, ErrorKind, JobId, NodeId, Result, overview::Subject, views::Whereabouts},
    scheduler::Scheduler,
};

/// A name stands for at most this many jobs, since each question to a node lists them.
const JOBS_PER_NAME: usize = 1000;

impl Scheduler {
    /// An empty `id_or_name` stands for all work.
    pub fn whereabouts(&self, id_or_name: &str, namespace: &str) -> Result<Whereabouts> {
        match id_or_name.parse() {
            _ if id_or_name.is_empty() => {
                let is_busy =
                    |id: &NodeId| self.leases.on_node(*id).len() > 0 || self.actors.members_on(*id).next().is_some();
                Ok(self.on_nodes(self.nodes.iter().map(|(id, _)| id).filter(is_busy)))
            }
            Ok(Subject::Node(id)) => Ok(self.on_nodes([id])),
            Ok(Subject::Actor(id)) => self.whereabouts_of_actor(id),
            Ok(Subject::Job(id)) => self.whereabouts_of_jobs(vec![id]),
            _ => self.whereabouts_of_name(id_or_name, namespace),
        }
    }

    /// What is running goes before what has ended.
    fn whereabouts_of_name(&self, name: &str, namespace: &str) -> Result<Whereabouts> {
        let is_match = |its_name: &str, its_namespace: &str| {
            its_name == name && (namespace.is_empty() || its_namespace == namespace)
        };
        let actor = self.actors.find(&ActorRef::parse(name, namespace)).ok().map(|record| record.id);
        let in_any_namespace = || self.actors.with_name(name).exactly_one().ok().filter(|_| namespace.is_empty());
        if let Some(id) = actor.filter(|id| self.actors.live(*id).is_some()).or_else(in_any_namespace) {
            return self.whereabouts_of_actor(id);
        }
        let open =
            self.jobs.iter().filter(|(_, job)| !job.is_closed() && is_match(&job.spec.name, &job.spec.namespace));
        let waiting = self.detached.waiting().filter(|job| is_match(&job.spec.name, &job.spec.namespace));
        let open = open.map(|(id, _)| id).chain(waiting.map(|job| job.id)).take(JOBS_PER_NAME).collect_vec();
        match (self.history.jobs().rfind(|job| is_match(&job.name, &job.namespace)), actor) {
            _ if !open.is_empty() => self.whereabouts_of_jobs(open),
            (Some(job), _) => self.whereabouts_of_jobs(vec![job.id]),
            (None, Some(id)) => self.whereabouts_of_actor(id),
            (None, None) => Err(ErrorKind::NotFound.because(match self.actors.with_name(name).next() {
                Some(_) => format!("only other namespaces have an actor {name:?}; name one of them"),
                None => format!("no job or actor has the id or the name {name:?}"),
            })),
        }
    }

    fn whereabouts_of_jobs(&self, ids: Vec<JobId>) -> Result<Whereabouts> {
        let open = ids.iter().filter_map(|id| self.jobs.get(*id)).filter(|job| !job.is_closed()).collect_vec();
        // A pool's members run its calls, and have their output.
        if let Some(pool) = open.iter().find_map(|job| job.spec.program.actor()) {
            return self.whereabouts_of_actor(pool);
        }
        let (tasks, found) = match open[..] {
            [] if let Some(job) = self.detached.find(ids[0]).filter(|job| job.record.waits_for_others()) => {
                (job.record.tasks, self.on_nodes([]))
            }
            [] => (self.job(ids[0])?.tasks, self.of_ended_work()),
            _ => (
                open.iter().map(|job| job.tasks).sum(),
                self.on_nodes(open.iter().flat_map(|job| &job.defined_on).copied()),
            ),
        };
        Ok(Whereabouts { ids: Some(ids), is_single: tasks == 1, ..found })
    }

    fn whereabouts_of_actor(&self, id: ActorId) -> Result<Whereabouts> {
        let record = self.actors.find(&id.into())?;
        let found = match self.actors.live(id) {
            Some(actor) => self.on_nodes(actor.members.values().map(|member| member.place.node)),
            None => self.of_ended_work(),
        };
        let is_single = !record.spec.is_pool() && record.spec.job.gang.is_none();
        Ok(Whereabouts { ids: Some(vec![JobId(id.0)]), is_single, ..found })
    }

    /// Any node may still have output of it.
    fn of_ended_work(&self) -> Whereabouts {
        Whereabouts { has_ended: true, ..self.on_nodes(self.nodes.iter().map(|(id, _)| id)) }
    }

    fn on_nodes(&self, ids: impl IntoIterator<Item = NodeId>) -> Whereabouts {
        let nodes = ids.into_iter().unique().filter_map(|id| Some((id, self.nodes.get(id)?.spec.clone())));
        Whereabouts { ids: None, nodes: nodes.collect(), has_ended: false, is_single: false }
    }
}
