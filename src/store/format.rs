//! Records as keys and bytes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use itertools::Itertools;
use prost::Message;

use super::{
    actor_format::{actor_from, actor_to},
    migration,
};
use crate::{
    model::{
        ActorId, Bundle, ClusterId, Error, GroupId, GroupSpec, JobId, NodeId, OwnerId, Recipient, Reservation,
        Resources, Result,
        history::Chunk,
        records::{ActorPhase, GroupRecord, JobRecord, Key, MemberPlace, Record, UploadRecord, Write},
    },
    wire::{
        grace_from, grace_to, quota_from, quota_to, results_from, results_to,
        stored::{self, record::Kind},
        values::*,
    },
};

/// Each record has the format that it was written in. A server's first write is the cluster's record, so no older release
/// opens a store that a newer one has used.
pub const FORMAT: u32 = 2;

/// A key, and its new value or `None` to delete it.
pub type Change = (String, Option<Vec<u8>>);

pub fn encode(write: Write) -> Change {
    let key = match write.key() {
        Key::Cluster => "c".into(),
        Key::Node(id) => format!("n{:016x}", id.0),
        Key::Owner(id) => format!("o{:016x}", id.0),
        Key::Group(id) => format!("g{:016x}", id.0),
        Key::Job(id) => format!("j{:016x}", id.0),
        Key::Payloads(job, first) => format!("p{:016x}{first:016x}", job.0),
        Key::Results(job, cursor) => format!("r{:016x}{cursor:016x}", job.0),
        Key::Dispatch(job, index) => format!("d{:016x}{index:016x}", job.0),
        Key::ActorContext(actor, offset) => format!("x{:016x}{offset:016x}", actor.0),
        Key::Actor(id) => format!("a{:016x}", id.0),
        Key::Quota(namespace) => format!("q{namespace}"),
        Key::Evicting => "e".into(),
        Key::FinishedJobs(place) => format!("f{place:016x}"),
        Key::Events(place) => format!("h{place:016x}"),
        Key::UploadPiece(upload, position) => format!("v{upload}{position:016x}"),
        Key::Upload(id) => format!("u{id}"),
    };
    let Write::Put(record) = write else { return (key, None) };
    (key, Some(stored::Record { format: FORMAT, kind: Some(record_to(record)) }.encode_to_vec()))
}

/// The last write to each key, for writes that are committed as one.
pub fn encode_last(writes: Vec<Write>) -> impl Iterator<Item = Change> {
    writes.into_iter().map(|write| (write.key(), write)).collect::<BTreeMap<_, _>>().into_values().map(encode)
}

pub fn decode_all(values: Vec<Bytes>) -> anyhow::Result<Vec<Record>> {
    let mut records: Vec<Record> = values.into_iter().map(decode).try_collect()?;
    records.sort_by_key(Record::key);
    check_whole(&records).context("the store is damaged; restore it from a backup")?;
    Ok(records)
}

fn decode(value: Bytes) -> anyhow::Result<Record> {
    let damaged = "the store has a damaged record; restore it from a backup";
    let stored::Record { format, kind } = Message::decode(value).context(damaged)?;
    ensure!(
        format <= FORMAT,
        "the store has format {format}, and this release reads up to {FORMAT}; use a newer release"
    );
    let record = record_from(kind.context(damaged)?).context(damaged)?;
    Ok(if format == 1 { migration::from_format_1(record) } else { record })
}

/// Checks what the scheduler takes for granted.
fn check_whole(records: &[Record]) -> anyhow::Result<()> {
    ensure!(matches!(records.first(), None | Some(Record::Cluster { .. })), "it has records but no cluster id");
    ensure!(records.iter().tuple_windows().all(|(a, b)| a.key() != b.key()), "two records have one id");
    let mut gpus = BTreeMap::new();
    let mut missing_payloads = BTreeMap::new();
    let mut results = BTreeMap::new();
    let mut context_bytes = BTreeMap::new();
    let mut upload_bytes = BTreeMap::new();
    for record in records {
        match record {
            Record::Node(id, spec) => _ = gpus.insert(*id, spec.gpus.len()),
            Record::Group(group) if group.permanent_bundles() > group.spec.bundles.len() => {
                bail!("{} lacks bundles", group.id)
            }
            Record::Group(group) if !group.removed => {
                let is_there = |at: &Reservation| {
                    gpus.get(&at.node).is_some_and(|gpus| at.devices.iter().all(|device| usize::from(*device) < *gpus))
                };
                ensure!(
                    group.reservations.iter().flatten().all(is_there),
                    "{} is on a node that is not stored",
                    group.id
                );
            }
            Record::Job(job) => {
                missing_payloads.insert(job.id, job.tasks);
                results.insert(job.id, (0, job.tasks));
            }
            Record::Payloads { job, payloads, .. } => {
                _ = missing_payloads
                    .entry(*job)
                    .and_modify(|missing| *missing = missing.wrapping_sub(payloads.len() as u64))
            }
            Record::Results { job, cursor, results: batch } if let Some((count, tasks)) = results.get_mut(job) => {
                ensure!(cursor == count && batch.iter().all(|result| result.index < *tasks), "{job} lacks results");
                *count += batch.len() as u64;
            }
            Record::ActorContext { actor, data, .. } => *context_bytes.entry(*actor).or_insert(0) += data.len(),
            Record::UploadPiece { upload, data, .. } => *upload_bytes.entry(*upload).or_insert(0) += data.len(),
            Record::Upload(upload) => {
                ensure!(upload_bytes.get(&upload.id) == Some(&upload.bytes), "an upload lacks some of its data")
            }
            Record::Actor(actor) if actor.phase != ActorPhase::Ended => {
                let has_devices = |member: &MemberPlace| {
                    let highest = member.grant.devices.iter().max().map(|device| usize::from(*device));
                    highest.zip(gpus.get(&member.node)).is_none_or(|(highest, gpus)| highest < *gpus)
                };
                ensure!(actor.members.iter().all(has_devices), "{} has a GPU that its node lacks", actor.id);
                let stored = context_bytes.get(&actor.id).copied().unwrap_or(0);
                ensure!(stored == actor.context_bytes, "{} lacks some of its context", actor.id);
            }
            _ => {}
        }
    }
    if let Some((job, _)) = missing_payloads.into_iter().find(|(_, missing)| *missing != 0) {
        bail!("{job} lacks payloads");
    }
    Ok(())
}

fn record_to(record: Record) -> Kind {
    match record {
        Record::Cluster { id, epoch } => Kind::Cluster(stored::Cluster { id: id.0, epoch }),
        Record::Node(id, spec) => Kind::Node(stored::Node { id: id.0, spec: Some(spec.as_ref().into()) }),
        Record::Owner(id, parent) => Kind::Owner(stored::Owner { id: id.0, parent: parent.map(Into::into) }),
        Record::Group(group) => Kind::Group(group_to(&group)),
        Record::Actor(actor) => Kind::Actor(actor_to(&actor)),
        Record::Quota(namespace, quota) => Kind::Quota(quota_to(&namespace, &quota)),
        Record::Evicting => Kind::Evicting(stored::Evicting {}),
        Record::FinishedJobs(Chunk { number, entries }) => {
            Kind::FinishedJobs(stored::FinishedJobs { number, jobs: entries.iter().cloned().map_into().collect() })
        }
        Record::Events(Chunk { number, entries }) => {
            Kind::Events(stored::Events { number, events: entries.iter().cloned().map_into().collect() })
        }
        Record::ActorContext { actor, offset, data } => {
            Kind::ActorContext(stored::ActorContext { actor: actor.0, offset: offset as u64, data })
        }
        Record::UploadPiece { upload, position, data } => {
            Kind::UploadPiece(stored::UploadPiece { upload: upload.to_string(), position: position as u64, data })
        }
        Record::Upload(UploadRecord { id, bytes, owners, used }) => Kind::Upload(stored::Upload {
            id: id.to_string(),
            bytes: bytes as u64,
            owners: owners.into_iter().map(|owner| owner.0).collect(),
            used: used.as_secs(),
        }),
        Record::Job(job) => Kind::Job(stored::Job {
            id: job.id.0,
            spec: Some(job.spec.as_ref().into()),
            tasks: job.tasks,
            request_id: job.request_id.unwrap_or_default(),
            submitted: job.submitted.as_secs(),
            stopped: job.stopped.map(Into::into),
            finished: job.finished.map(|time| time.as_secs()),
            read: job.read.map(|time| time.as_secs()),
        }),
        Record::Payloads { job, first_index, payloads } => {
            Kind::Payloads(stored::Payloads { job: job.0, first_index, payloads: Arc::unwrap_or_clone(payloads) })
        }
        Record::Results { job, cursor, results } => {
            Kind::Results(stored::Results { job: job.0, cursor, results: Some(results_to(&results)) })
        }
        Record::Dispatch { job, index, node, recipient } => {
            Kind::Dispatch(stored::Dispatch { job: job.0, index, node: node.0, owner: recipient.number() })
        }
    }
}

fn record_from(kind: Kind) -> Result<Record> {
    Ok(match kind {
        Kind::Cluster(stored::Cluster { id, epoch }) => Record::Cluster { id: ClusterId(id), epoch },
        Kind::Node(stored::Node { id, spec }) => {
            Record::Node(NodeId(id), Arc::new(required(spec, "a node's spec")?.try_into()?))
        }
        Kind::Owner(stored::Owner { id, parent }) => Record::Owner(OwnerId(id), parent.map(Into::into)),
        Kind::Group(group) => Record::Group(Arc::new(group_from(group)?)),
        Kind::Actor(actor) => Record::Actor(Arc::new(actor_from(actor)?)),
        Kind::ActorContext(stored::ActorContext { actor, offset, data }) => {
            Record::ActorContext { actor: ActorId(actor), offset: offset as usize, data }
        }
        Kind::Quota(quota) => quota_from(quota).map(|(namespace, quota)| Record::Quota(namespace, quota.into()))?,
        Kind::Evicting(_) => Record::Evicting,
        Kind::FinishedJobs(stored::FinishedJobs { number, jobs }) => Record::FinishedJobs(chunk_from(number, jobs)?),
        Kind::Events(stored::Events { number, events }) => Record::Events(chunk_from(number, events)?),
        Kind::UploadPiece(stored::UploadPiece { upload, position, data }) => {
            Record::UploadPiece { upload: upload.parse()?, position: position as usize, data }
        }
        Kind::Upload(stored::Upload { id, bytes, owners, used }) => Record::Upload(UploadRecord {
            id: id.parse()?,
            bytes: bytes as usize,
            owners: owners.into_iter().map(OwnerId).collect(),
            used: Duration::from_secs(used),
        }),
        Kind::Job(job) => Record::Job(JobRecord {
            id: JobId(job.id),
            spec: Arc::new(required(job.spec, "a job's spec")?.try_into()?),
            tasks: job.tasks,
            request_id: non_empty(job.request_id),
            submitted: Duration::from_secs(job.submitted),
            stopped: job.stopped.map(Into::into),
            finished: job.finished.map(Duration::from_secs),
            read: job.read.map(Duration::from_secs),
        }),
        Kind::Payloads(stored::Payloads { job, first_index, payloads }) => {
            Record::Payloads { job: JobId(job), first_index, payloads: Arc::new(payloads) }
        }
        Kind::Results(stored::Results { job, cursor, results }) => Record::Results {
            job: JobId(job),
            cursor,
            results: Arc::new(results_from(required(results, "a batch of results")?)?),
        },
        Kind::Dispatch(stored::Dispatch { job, index, node, owner }) => {
            Record::Dispatch { job: JobId(job), index, node: NodeId(node), recipient: Recipient::from_number(owner) }
        }
    })
}

fn chunk_from<S, T: TryFrom<S, Error = Error>>(number: u64, stored: Vec<S>) -> Result<Chunk<T>> {
    Ok(Chunk { number, entries: Arc::new(stored.into_iter().map(T::try_from).try_collect()?) })
}

fn group_to(group: &GroupRecord) -> stored::Group {
    let spec = &group.spec;
    let runs = spec.bundles.iter().dedup_with_count().map(|(count, bundle)| stored::group::Run {
        count: count as u32,
        resources: resources_to(&bundle.resources),
        selector: bundle.selector.to_string(),
    });
    let reservations = group.reservations.iter().map(|reservation| {
        let stored = reservation
            .as_ref()
            .map(|at| stored::group::Reservation { node: at.node.0, devices: devices_to(&at.devices) });
        stored.unwrap_or_default()
    });
    stored::Group {
        id: group.id.0,
        name: spec.name.clone(),
        namespace: spec.namespace.clone(),
        strategy: strategy_to(spec.strategy),
        bundles: runs.collect(),
        same_label: spec.same_label.clone().unwrap_or_default(),
        priority: spec.priority,
        idle_timeout: duration_to(spec.idle_timeout),
        original_bundles: group.original_bundles as u32,
        reservations: reservations.collect(),
        owner: group.owner.map_or(0, |owner| owner.0),
        gang: group.gang.map_or(0, |job| job.0),
        request_id: group.request_id.clone().unwrap_or_default(),
        additions: group.additions.clone(),
        removed: group.removed,
        grace: grace_to(spec.preemptible),
        removed_bundles: group.removed_bundles.iter().copied().collect(),
    }
}

fn group_from(group: stored::Group) -> Result<GroupRecord> {
    let runs = group.bundles.into_iter().map(|run| -> Result<_> {
        let bundle = Bundle { resources: Resources::new(run.resources)?, selector: run.selector.parse()? };
        Ok(std::iter::repeat_n(bundle, run.count as usize))
    });
    let reservations = group.reservations.into_iter().map(|at| -> Result<_> {
        let devices = devices_from(at.devices)?;
        Ok(NodeId::new(at.node).map(|node| Reservation { node, devices }))
    });
    Ok(GroupRecord {
        id: GroupId(group.id),
        spec: GroupSpec {
            name: group.name,
            namespace: group.namespace,
            strategy: strategy_from(group.strategy)?,
            bundles: runs.flatten_ok().try_collect()?,
            same_label: non_empty(group.same_label),
            priority: group.priority,
            idle_timeout: duration_from(group.idle_timeout, "idle_timeout")?,
            preemptible: grace_from(group.grace.is_some(), group.grace)?,
        },
        original_bundles: group.original_bundles as usize,
        reservations: reservations.try_collect()?,
        removed_bundles: group.removed_bundles.into_iter().collect(),
        owner: OwnerId::new(group.owner),
        gang: JobId::new(group.gang),
        request_id: non_empty(group.request_id),
        additions: group.additions,
        removed: group.removed,
    })
}
