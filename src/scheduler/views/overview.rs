//! The lists of the status page. Each has exact matches first, then what needs attention, and then the newest.

use std::{cmp::Reverse, fmt::Display};

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::{
    model::{
        ActorId, ActorState, JobId, JobSpec, NodeId,
        history::Event,
        limits,
        overview::{Filter, Listing, Overview, Subject},
        views::{ActorView, GroupView, JobView, NodeView},
    },
    scheduler::Scheduler,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    Exact,
    Partial,
}

/// Decides what is listed. A search's text is in lower case here.
enum Matcher {
    Search(String),
    /// The subject, and all that has to do with it.
    Around(Subject, FxHashSet<Subject>),
}

impl Matcher {
    fn test(&self, it: Subject, texts: &[&dyn Display]) -> Option<Match> {
        match self {
            Self::Around(subject, _) if *subject == it => Some(Match::Exact),
            Self::Around(_, related) => related.contains(&it).then_some(Match::Partial),
            Self::Search(text) if text.is_empty() => Some(Match::Partial),
            Self::Search(text) => search(text, texts.iter().copied().chain([&it as &dyn Display])),
        }
    }

    fn is_about(&self, event: &Event) -> bool {
        match self {
            Self::Around(Subject::Node(id), _) => event.node.as_ref().is_some_and(|(node, _)| node == id),
            Self::Around(subject, _) => event.affected.contains(&subject.to_string()),
            Self::Search(text) => {
                let texts =
                    event.affected.iter().chain(event.node.iter().map(|(_, name)| name)).chain([&event.message]);
                search(text, texts).is_some()
            }
        }
    }
}

fn search(wanted: &str, texts: impl Iterator<Item = impl Display>) -> Option<Match> {
    let texts = texts.map(|text| text.to_string().to_lowercase());
    texts
        .filter(|text| text.contains(wanted))
        .map(|text| if text == wanted { Match::Exact } else { Match::Partial })
        .min()
}

/// Lists the first `limit` of the matches, in their own order.
fn first_of<K: Ord, T>(matches: impl Iterator<Item = K>, limit: usize, view: impl FnMut(K) -> Option<T>) -> Listing<T> {
    let mut total = 0;
    let first = matches.inspect(|_| total += 1).k_smallest(limit).filter_map(view).collect();
    Listing { items: first, total }
}

impl Scheduler {
    /// `limit` is for each list but that of the nodes, which is whole.
    pub fn overview(&self, filter: Filter, limit: usize) -> Overview {
        let matcher = match filter {
            Filter::Search(text) => Matcher::Search(text.trim().to_lowercase()),
            Filter::Around(subject) => Matcher::Around(subject, self.related_to(subject)),
        };
        let events = self.history.events().rev().filter(|event| matcher.is_about(event)).collect_vec();
        Overview {
            totals: self.totals(),
            samples: self.counters.samples.iter().copied().collect(),
            jobs: self.list_jobs(&matcher, limit),
            actors: self.list_actors(&matcher, limit),
            groups: self.list_groups(&matcher, limit),
            nodes: self.list_nodes(&matcher),
            events: Listing { total: events.len(), items: events.into_iter().take(limit).cloned().collect() },
        }
    }

    fn related_to(&self, subject: Subject) -> FxHashSet<Subject> {
        let needs_of = |spec: &JobSpec| [spec.group.map(Subject::Group), spec.program.actor().map(Subject::Actor)];
        match subject {
            Subject::Job(id) if let Some(job) = self.jobs.get(id) => {
                let nodes = job.defined_on.iter().copied().map(Subject::Node);
                nodes.chain(needs_of(&job.spec).into_iter().flatten()).collect()
            }
            Subject::Actor(id) if let Some(actor) = self.actors.live(id) => {
                let nodes = actor.members.values().map(|member| Subject::Node(member.place.node));
                nodes.chain(needs_of(&actor.record.spec.job).into_iter().flatten()).collect()
            }
            Subject::Group(id) if let Some(group) = self.groups.live(id) => {
                let nodes = group.record.shares().map(|(_, node, _)| Subject::Node(node));
                let actors = self.actors.in_group(id).into_iter().map(Subject::Actor);
                nodes.chain(actors).chain(self.jobs.in_group(id).map(Subject::Job)).collect()
            }
            Subject::Node(id) => {
                let groups = self.groups.bundles_on(id).map(|(group, _)| Subject::Group(group));
                let actors = self.actors.members_on(id).map(|(actor, _)| Subject::Actor(actor));
                groups.chain(actors).chain(self.jobs.defined_on(id).map(Subject::Job)).collect()
            }
            _ => FxHashSet::default(),
        }
    }

    /// How many rows of a list get their waiting reason. Each reason looks at every node.
    fn reasons_per_list(&self) -> usize {
        limits::FRAME_BYTES / self.reason_cost()
    }

    fn list_jobs(&self, matcher: &Matcher, limit: usize) -> Listing<JobView> {
        let test = |id, spec: &JobSpec| {
            matcher.test(Subject::Job(id), &[&spec.name, &spec.namespace, &spec.user, &spec.host, &spec.program])
        };
        let is_open = |id: JobId| self.jobs.get(id).is_some_and(|job| !job.is_closed());
        let open = self.jobs.iter().filter(|(_, job)| !job.is_closed() && job.tasks > 0).filter_map(|(id, job)| {
            Some((test(id, &job.spec)?, job.ended.total() >= job.tasks, Reverse(job.submitted), id))
        });
        let stored = self.detached.starting_at(JobId(0)).map(|job| &job.record).filter(|job| !is_open(job.id));
        let stored = stored.filter_map(|job| {
            Some((test(job.id, &job.spec)?, !job.waits_for_others(), Reverse(job.submitted), job.id))
        });
        let closed = self.history.jobs().filter(|job| !is_open(job.id) && self.detached.find(job.id).is_none());
        let closed = closed.filter_map(|job| {
            let texts: [&dyn Display; _] = [&job.name, &job.namespace, &job.user, &job.host, &job.program];
            Some((matcher.test(Subject::Job(job.id), &texts)?, true, Reverse(job.submitted), job.id))
        });
        let mut reasons = 0..self.reasons_per_list();
        first_of(open.chain(stored).chain(closed), limit, |(_, has_ended, _, id)| {
            if has_ended || reasons.next().is_some() { self.job(id).ok() } else { self.job_progress(id) }
        })
    }

    fn list_actors(&self, matcher: &Matcher, limit: usize) -> Listing<ActorView> {
        let live = self.actors.starting_at(ActorId(0)).filter_map(|actor| {
            let (id, spec) = (actor.record.id, &actor.record.spec);
            let texts: [&dyn Display; _] =
                [&spec.name, &spec.class_name, &spec.job.namespace, &spec.job.user, &spec.job.program];
            Some((matcher.test(Subject::Actor(id), &texts)?, actor.state() == ActorState::Ready, Reverse(id)))
        });
        let ended = match matcher {
            Matcher::Around(Subject::Actor(id), _) if self.actors.live(*id).is_none() => {
                Some((Match::Exact, true, Reverse(*id)))
            }
            _ => None,
        };
        let mut reasons = 0..self.reasons_per_list();
        first_of(live.chain(ended), limit, |(.., Reverse(id))| {
            let record = self.actors.find(&id.into()).ok()?;
            Some(if reasons.next().is_some() { self.actor_view(record) } else { self.members_view(record) })
        })
    }

    fn list_groups(&self, matcher: &Matcher, limit: usize) -> Listing<GroupView> {
        let live = self.groups.iter().filter_map(|group| {
            let (id, spec) = (group.record.id, &group.record.spec);
            Some((
                matcher.test(Subject::Group(id), &[&spec.name, &spec.namespace])?,
                group.wanted.is_empty(),
                Reverse(id),
            ))
        });
        let removed = match matcher {
            Matcher::Around(Subject::Group(id), _) if self.groups.live(*id).is_none() => {
                Some((Match::Exact, true, Reverse(*id)))
            }
            _ => None,
        };
        let mut reasons = 0..self.reasons_per_list();
        first_of(live.chain(removed), limit, |(.., Reverse(id))| {
            let record = self.groups.find(&id.into()).ok()?;
            Some(if reasons.next().is_some() { self.group_view(record) } else { self.placement_view(record) })
        })
    }

    fn list_nodes(&self, matcher: &Matcher) -> Listing<NodeView> {
        let matches = self.nodes.iter().filter_map(|(id, node)| {
            let labels =
                std::fmt::from_fn(|f| node.spec.labels.iter().try_for_each(|(key, value)| write!(f, "{key}={value} ")));
            Some((matcher.test(Subject::Node(id), &[&node.spec.name, &labels])?, id))
        });
        let items = matches.sorted().map(|(_, id): (_, NodeId)| self.node_view(id)).collect_vec();
        Listing { total: items.len(), items }
    }
}
