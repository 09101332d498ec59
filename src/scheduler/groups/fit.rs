//! Whether a job's tasks can ever run in its group.

use crate::{
    model::{ErrorKind, JobSpec, Resource, Result, records::GroupRecord},
    scheduler::capacity::{Capacity, Share, Slot},
};

/// `ancestors` is what the tasks that the job descends from hold in the group's bundles.
pub fn check_fits(spec: &JobSpec, record: &GroupRecord, ancestors: &[(Slot, &Share)]) -> Result<()> {
    let bundles = &record.spec.bundles;
    let need = &spec.resources;
    let usable = match spec.bundle_index.map(|index| index as usize) {
        Some(index) if index >= bundles.len() => Err(ErrorKind::Infeasible
            .because(format!("there is no bundle {index}: the group's last is {}", bundles.len() - 1)))?,
        Some(index) if !record.has_bundle(index) => {
            Err(ErrorKind::Infeasible.because(format!("bundle {index} has been removed from the group")))?
        }
        Some(index) => index..index + 1,
        None => 0..bundles.len(),
    };
    let ranks = spec.gang.map_or(1, |gang| gang.size as usize);
    // Single tasks can borrow their ancestors' CPU, and gangs cannot.
    let in_the_way = if spec.gang.is_some() { ancestors } else { &[] };
    let room = usable.clone().filter(|index| record.has_bundle(*index)).map(|index| {
        let mut left = bundles[index].resources.clone();
        for (_, share) in in_the_way.iter().filter(|(slot, _)| *slot as usize == index) {
            left.add(&share.resources, -1);
        }
        Capacity::of_amounts(left).copies(need).min(ranks as i64) as usize
    });
    let room: usize = room.sum();
    let problem = match spec.bundle_index {
        _ if room >= ranks => return Ok(()),
        _ if !in_the_way.is_empty() => format!(
            "beside the tasks that it descends from, the group has room for {room} of the gang's {ranks} ranks of {need}; \
             a task that only coordinates can ask for CPU=0"
        ),
        _ if spec.gang.is_some() => format!("the group has room for {room} of the gang's {ranks} ranks of {need}"),
        Some(index) => format!("a task needs {need}, and bundle {index} has only {}", bundles[usable.start].resources),
        None => {
            format!("a task needs {need}, and no bundle of the group has that (bundle 0 has {})", bundles[0].resources)
        }
    };
    let lacks_cpu =
        need.has(&Resource::Cpu) && !bundles[usable].iter().any(|bundle| bundle.resources.has(&Resource::Cpu));
    let advice = if lacks_cpu { "; a task that only coordinates can ask for CPU=0" } else { "" };
    Err(ErrorKind::Infeasible.because(format!("{problem}{advice}")))
}
