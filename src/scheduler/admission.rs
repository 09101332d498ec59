//! Whether a job can ever run, and the group that is made for a gang.

use std::sync::Arc;

use super::{
    Scheduler, group_table::NodeNeeds, groups::removed_error, leases::SchedulingKey, placement::Capacity, pool::Subject,
};
use crate::model::{
    Bundle, ErrorKind, FailureKind, GroupId, GroupRequest, GroupSpec, JobId, JobSpec, OwnerId, Resource, Result,
    records::GroupRecord,
};

impl Scheduler {
    /// Checks that the job can run, and makes a gang's group. Returns the spec with that group in it.
    pub(super) fn admit(
        &mut self,
        id: JobId,
        owner: Option<OwnerId>,
        mut spec: Arc<JobSpec>,
        is_resumed: bool,
    ) -> Result<Arc<JobSpec>> {
        if let (Some(gang), None) = (spec.gang, spec.group) {
            let bundle = Bundle { resources: spec.resources.trimmed(), selector: spec.selector.clone() };
            let bundles = vec![bundle; gang.size as usize];
            let request = GroupRequest {
                spec: GroupSpec { strategy: gang.strategy, bundles, priority: spec.priority, ..GroupSpec::default() },
                current: self.ancestors(owner).find_map(|(_, lease)| lease.pool),
                inherit: false,
                owner,
                request_id: Some(id.to_string()),
                fail_if_infeasible: spec.fail_if_infeasible,
            };
            let needs = NodeNeeds { handler: spec.program.handler().map(Into::into), ..NodeNeeds::default() };
            let group = self.groups.created_by(&id.to_string());
            let group = group.map_or_else(|| self.create_group(request, Some(id), needs), Ok)?;
            Arc::make_mut(&mut spec).group = Some(group);
        }
        match spec.group {
            Some(group) => {
                let record = self.groups.get(&group.into())?;
                if record.removed { Err(removed_error(group)) } else { self.check_fits_group(&spec, owner, record) }
            }
            None if spec.fail_if_infeasible && !is_resumed => {
                let demand = self.demand_for(&SchedulingKey::new(id, &spec, owner));
                let refusal = self.pools.cluster().refusal(&demand, Subject::TaskOnNode, &[]);
                refusal.map_or(Ok(()), |reason| Err(ErrorKind::Infeasible.because(format!("the job {reason}"))))
            }
            None => Ok(()),
        }?;
        Ok(spec)
    }

    /// For a group that has become smaller.
    pub(super) fn refuse_jobs_without_room(&mut self, group: GroupId) {
        for id in self.groups.live[&group].jobs.clone() {
            let (Some(job), Some(record)) = (self.jobs.get(&id), self.groups.record(group)) else { continue };
            if let Err(error) = self.check_fits_group(&job.spec, job.owner, record) {
                self.stop_job(id, FailureKind::Refused.because(error.message), self.effects.latest_commit());
            }
        }
    }

    fn check_fits_group(&self, spec: &JobSpec, owner: Option<OwnerId>, record: &GroupRecord) -> Result<()> {
        let (bundles, need) = (&record.spec.bundles, &spec.resources);
        let usable = match spec.bundle_index.map(|index| index as usize) {
            Some(index) if index >= bundles.len() => Err(ErrorKind::Infeasible
                .because(format!("there is no bundle {index}: the group's last is {}", bundles.len() - 1)))?,
            Some(index) => index..index + 1,
            None => 0..bundles.len(),
        };
        let ranks = spec.gang.map_or(1, |gang| gang.size as usize);
        // Single tasks can borrow their ancestors' CPU, and gangs cannot.
        let ancestors: Vec<_> =
            self.ancestors(owner).filter(|(_, lease)| spec.gang.is_some() && lease.pool == Some(record.id)).collect();
        let room = usable.clone().map(|index| {
            let mut left = bundles[index].resources.clone();
            let here = ancestors.iter().filter(|(_, lease)| lease.slot as usize == index);
            here.for_each(|(_, lease)| left.add(&lease.share.resources, -1));
            Capacity::of_amounts(left).copies(need).min(ranks as i64) as usize
        });
        let room: usize = room.sum();
        let problem = match spec.bundle_index {
            _ if room >= ranks => return Ok(()),
            _ if spec.gang.is_some() && !ancestors.is_empty() => format!(
                "beside the tasks that it descends from, the group has room for {room} of the gang's {ranks} ranks of {need}; \
                 a task that only coordinates can ask for CPU=0"
            ),
            _ if spec.gang.is_some() => format!("the group has room for {room} of the gang's {ranks} ranks of {need}"),
            Some(index) => {
                format!("a task needs {need}, and bundle {index} has only {}", bundles[usable.start].resources)
            }
            None => format!(
                "a task needs {need}, and no bundle of the group has that (bundle 0 has {})",
                bundles[0].resources
            ),
        };
        let lacks_cpu =
            need.has(&Resource::Cpu) && !bundles[usable].iter().any(|bundle| bundle.resources.has(&Resource::Cpu));
        let advice = if lacks_cpu { "; a task that only coordinates can ask for CPU=0" } else { "" };
        Err(ErrorKind::Infeasible.because(format!("{problem}{advice}")))
    }
}
