//! Small values that many messages carry.

use std::{
    collections::BTreeMap,
    str::FromStr,
    time::{Duration, UNIX_EPOCH},
};

use super::api;
use crate::model::{
    Channel, ClusterId, Devices, Error, Failure, FailureKind, Id, JobId, LeaseId, NodeId, Parent, Reference, Resources,
    Result, Selection, Strategy, Time, limits,
    messages::{ClusterEpoch, Welcome},
};

/// The bytes come from the system's secure generator.
pub fn random<const N: usize>() -> [u8; N] {
    ring::rand::generate(&ring::rand::SystemRandom::new())
        .map(ring::rand::Random::expose)
        .expect("the system has a source of randomness")
}

/// The id is never 0, which stands for no id.
pub fn random_id() -> u64 {
    u64::from_le_bytes(random()).max(1)
}

pub fn required<T>(value: Option<T>, what: &str) -> Result<T> {
    value.ok_or_else(|| Error::invalid(format!("{what} is missing")))
}

pub fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

pub fn optional_id<T: FromStr<Err = Error>>(text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

pub fn id_text(id: Option<impl ToString>) -> String {
    id.map_or(String::new(), |id| id.to_string())
}

pub fn reference_from<I: Id>(id: &str, name: String, namespace: String) -> Result<Reference<I>> {
    match (optional_id(id)?, name.is_empty()) {
        (Some(id), true) => Ok(Reference::Id(id)),
        (None, false) => Ok(Reference::Name { namespace, name }),
        _ => Err(Error::invalid(format!("give either the {}'s id or its name", I::KIND))),
    }
}

pub fn request_id(text: String) -> Result<Option<String>> {
    limits::check_name("request id", &text)?;
    Ok(non_empty(text))
}

pub fn page_start(token: &str) -> Result<u64> {
    if token.is_empty() {
        Ok(0)
    } else {
        token.parse().map_err(|_| Error::invalid("the page token is not one that a reply gave"))
    }
}

/// 0 counts as unset.
pub fn duration_from(duration: Option<prost_types::Duration>, what: &str) -> Result<Option<Duration>> {
    let duration =
        duration.map(Duration::try_from).transpose().map_err(|_| Error::invalid(format!("{what} is negative")))?;
    Ok(duration.filter(|duration| !duration.is_zero()).map(|duration| duration.min(limits::LONGEST_DURATION)))
}

pub fn duration_to(duration: Option<Duration>) -> Option<prost_types::Duration> {
    duration?.min(limits::LONGEST_DURATION).try_into().ok()
}

/// The time is cut to whole seconds.
pub fn timestamp(time: Time) -> prost_types::Timestamp {
    (UNIX_EPOCH + Duration::from_secs(time.as_secs())).into()
}

pub fn resources_to(resources: &Resources) -> BTreeMap<String, f64> {
    resources.named().map(|(resource, amount)| (resource.to_string(), amount.to_f64())).collect()
}

pub fn devices_from(devices: Vec<u32>) -> Result<Devices> {
    limits::check("GPUs", devices.len(), limits::GPUS_PER_NODE)?;
    devices.into_iter().map(|device| device.try_into().map_err(|_| Error::invalid("there is no such GPU"))).collect()
}

pub fn devices_to(devices: &Devices) -> Vec<u32> {
    devices.iter().map(|device| u32::from(*device)).collect()
}

pub fn strategy_from(number: i32) -> Result<Strategy> {
    Ok(match api::Strategy::try_from(number).map_err(|_| Error::invalid(format!("{number} is not a strategy")))? {
        api::Strategy::Unspecified | api::Strategy::Pack => Strategy::Pack,
        api::Strategy::Spread => Strategy::Spread,
        api::Strategy::StrictPack => Strategy::StrictPack,
        api::Strategy::StrictSpread => Strategy::StrictSpread,
    })
}

pub fn strategy_to(strategy: Strategy) -> i32 {
    i32::from(match strategy {
        Strategy::Pack => api::Strategy::Pack,
        Strategy::Spread => api::Strategy::Spread,
        Strategy::StrictPack => api::Strategy::StrictPack,
        Strategy::StrictSpread => api::Strategy::StrictSpread,
    })
}

pub fn channel_from(channel: api::Channel) -> Channel {
    match channel {
        api::Channel::Unspecified | api::Channel::Stdout => Channel::Stdout,
        api::Channel::Stderr => Channel::Stderr,
        api::Channel::Value => Channel::Value,
    }
}

pub fn channel_to(channel: Channel) -> i32 {
    i32::from(match channel {
        Channel::Stdout => api::Channel::Stdout,
        Channel::Stderr => api::Channel::Stderr,
        Channel::Value => api::Channel::Value,
    })
}

impl From<api::Failure> for Failure {
    fn from(failure: api::Failure) -> Self {
        use api::failure::Kind;
        let kind = match failure.kind() {
            Kind::Unspecified | Kind::Failed => FailureKind::Failed,
            Kind::Crashed => FailureKind::Crashed,
            Kind::TimedOut => FailureKind::TimedOut,
            Kind::Cancelled => FailureKind::Cancelled,
            Kind::GroupRemoved => FailureKind::GroupRemoved,
            Kind::NodeLost => FailureKind::NodeLost,
            Kind::CannotStart => FailureKind::CannotStart,
            Kind::Refused => FailureKind::Refused,
            Kind::ActorEnded => FailureKind::ActorEnded,
            Kind::ValueLost => FailureKind::ValueLost,
            Kind::OutOfMemory => FailureKind::OutOfMemory,
            Kind::Preempted => FailureKind::Preempted,
        };
        Self { kind, message: failure.message, exit_code: Some(failure.exit_code).filter(|code| *code != 0) }
    }
}

impl From<Failure> for api::Failure {
    fn from(failure: Failure) -> Self {
        use api::failure::Kind;
        let kind = match failure.kind {
            FailureKind::Failed => Kind::Failed,
            FailureKind::Crashed => Kind::Crashed,
            FailureKind::TimedOut => Kind::TimedOut,
            FailureKind::Cancelled => Kind::Cancelled,
            FailureKind::GroupRemoved => Kind::GroupRemoved,
            FailureKind::NodeLost => Kind::NodeLost,
            FailureKind::CannotStart => Kind::CannotStart,
            FailureKind::Refused => Kind::Refused,
            FailureKind::ActorEnded => Kind::ActorEnded,
            FailureKind::ValueLost => Kind::ValueLost,
            FailureKind::OutOfMemory => Kind::OutOfMemory,
            FailureKind::Preempted => Kind::Preempted,
        };
        Self { kind: kind.into(), message: failure.message, exit_code: failure.exit_code.unwrap_or(0) }
    }
}

impl From<api::Parent> for Parent {
    fn from(api::Parent { cluster, node, lease, job, index }: api::Parent) -> Self {
        Self { cluster: ClusterId(cluster), node: NodeId(node), lease: LeaseId(lease), job: JobId(job), index }
    }
}

impl From<Parent> for api::Parent {
    fn from(Parent { cluster, node, lease, job, index }: Parent) -> Self {
        Self { cluster: cluster.0, node: node.0, lease: lease.0, job: job.0, index }
    }
}

pub fn epoch_from(membership: Option<api::Membership>) -> Option<ClusterEpoch> {
    let api::Membership { cluster, epoch } = membership?;
    Some(ClusterEpoch { cluster: ClusterId::new(cluster)?, epoch })
}

/// The protocol says "all of the job's tasks" with an empty list.
pub fn selection_from(indexes: Vec<u64>) -> Selection {
    if indexes.is_empty() { Selection::All } else { Selection::Only(indexes) }
}

pub fn selection_to(tasks: Selection) -> Vec<u64> {
    match tasks {
        Selection::All => Vec::new(),
        // No task has this index, and an empty list would select them all.
        Selection::Only(indexes) if indexes.is_empty() => vec![u64::MAX],
        Selection::Only(indexes) => indexes,
    }
}

impl From<ClusterEpoch> for api::Membership {
    fn from(ClusterEpoch { cluster, epoch }: ClusterEpoch) -> Self {
        Self { cluster: cluster.0, epoch }
    }
}

impl TryFrom<api::Welcome> for Welcome {
    type Error = Error;

    fn try_from(api::Welcome { cluster, epoch, heartbeat }: api::Welcome) -> Result<Self> {
        let heartbeat = required(duration_from(heartbeat, "the heartbeat")?, "the heartbeat")?;
        Ok(Self { epoch: ClusterEpoch { cluster: ClusterId(cluster), epoch }, heartbeat })
    }
}

impl From<Welcome> for api::Welcome {
    fn from(Welcome { epoch: ClusterEpoch { cluster, epoch }, heartbeat }: Welcome) -> Self {
        Self { cluster: cluster.0, epoch, heartbeat: duration_to(Some(heartbeat)) }
    }
}

/// These two look up a table that pairs each value of one of our enums with the protocol's.
pub fn to_theirs<Ours: PartialEq, Theirs: Copy + Into<i32>>(table: &[(Ours, Theirs)], value: Ours) -> i32 {
    table.iter().find(|(ours, _)| *ours == value).map_or(0, |(_, theirs)| (*theirs).into())
}

pub fn to_ours<Ours: Copy, Theirs: PartialEq>(table: &[(Ours, Theirs)], value: Theirs) -> Option<Ours> {
    table.iter().find(|(_, theirs)| *theirs == value).map(|(ours, _)| *ours)
}
