//! Messages on their way to nodes or owners. One that depends on a write waits here until that write is durable.
//!
//! Later messages on the same topic wait behind it. Those on other topics pass, so that a stalled store holds up only
//! the work that needs it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::model::{
    ActorId, JobId, LeaseId, Recipient,
    messages::{ToNode, ToOwner, Urgency},
    value_messages::ToValueStore,
};

/// Numbers the commits of one run of the server, from 1 on.
pub type Commit = u64;
/// What a message waits for if it depends on no write.
pub const NO_WRITE: Commit = 0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Topic {
    /// The message neither overtakes nor is overtaken by any other message to the same peer.
    Everything,
    Job(JobId),
    Lease(LeaseId),
    Actor(ActorId),
    Recipient(Recipient),
    Values,
}

pub trait Outgoing {
    /// Returns the message's topics. A message with only one returns it twice.
    fn topics(&self) -> [Topic; 2];
    /// Whether a crash that undid a write could make a message of this kind untrue.
    fn can_depend_on_write(&self) -> bool;
}

impl Outgoing for ToNode {
    fn topics(&self) -> [Topic; 2] {
        let topic = match self {
            Self::Run { lease, job, .. } => return [Topic::Lease(*lease), Topic::Job(*job)],
            Self::Welcome(_) | Self::Drain | Self::Dismissed(_) => Topic::Everything,
            Self::Define(definition) => Topic::Job(definition.job),
            Self::ForgetJob(job) | Self::Stop { job, .. } | Self::DeleteOutput(job) => Topic::Job(*job),
            Self::Actor(actor, _) => Topic::Actor(*actor),
            Self::Evict(lease, _) => Topic::Lease(*lease),
            Self::Grant(grant) => Topic::Lease(grant.lease),
            Self::Return(lease) | Self::FindPort(lease) | Self::Verdict(lease, _) | Self::Recall(lease) => {
                Topic::Lease(*lease)
            }
            Self::Read { .. } | Self::Inspect(_) => unreachable!("questions go past the scheduler"),
            Self::Values(_) => Topic::Values,
            Self::Acknowledge { recipient, .. } => Topic::Recipient(*recipient),
            Self::EndWorkers(owner) => Topic::Recipient(Recipient::Owner(*owner)),
        };
        [topic; 2]
    }

    fn can_depend_on_write(&self) -> bool {
        if let Self::Values(message) = self {
            return message.can_depend_on_write();
        }
        !matches!(
            self,
            Self::ForgetJob(_)
                | Self::Return(_)
                | Self::FindPort(_)
                | Self::Verdict(..)
                | Self::Read { .. }
                | Self::Recall(_)
                | Self::Drain
        )
    }
}

impl Outgoing for ToOwner {
    /// An owner acknowledges reports by counting them, so none may pass another.
    fn topics(&self) -> [Topic; 2] {
        [Topic::Everything; 2]
    }

    fn can_depend_on_write(&self) -> bool {
        match self {
            Self::Values(message) => message.can_depend_on_write(),
            _ => !matches!(self, Self::Credit(_) | Self::Waiting(..) | Self::NodeAvoided(..)),
        }
    }
}

impl ToValueStore {
    /// A crash could bring back the owner whose end frees a value, or the node whose loss loses one.
    fn can_depend_on_write(&self) -> bool {
        matches!(self, Self::Drop(_) | Self::Lost(..))
    }
}

pub struct Outbox<Peer, Message> {
    pub ready: Vec<(Peer, Message, Urgency)>,
    held: BTreeMap<Peer, Held<Message>>,
    durable: Commit,
}

struct Held<Message> {
    /// The commit that the latest message on each topic waits for, and the latest of those.
    topics: FxHashMap<Topic, Commit>,
    latest: Commit,
    messages: Vec<(Commit, Message, Urgency)>,
}

impl<Message> Held<Message> {
    fn commit_for(&self, topic: Topic) -> Commit {
        let of = |topic| self.topics.get(&topic).copied().unwrap_or(0);
        if topic == Topic::Everything { self.latest } else { of(topic).max(of(Topic::Everything)) }
    }
}

impl<Peer, Message> Default for Outbox<Peer, Message> {
    fn default() -> Self {
        Self { ready: Vec::new(), held: BTreeMap::new(), durable: 0 }
    }
}

impl<Peer: Copy + Ord, Message: Outgoing> Outbox<Peer, Message> {
    pub(super) fn durable_commit(&self) -> Commit {
        self.durable
    }

    pub(super) fn add(&mut self, commit: Commit, peer: Peer, message: Message, urgency: Urgency) {
        let earlier = self.held.get(&peer).into_iter().flat_map(|held| message.topics().map(|it| held.commit_for(it)));
        let commit = earlier.fold(commit, Commit::max);
        if commit <= self.durable {
            return self.ready.push((peer, message, urgency));
        }
        let new = || Held { topics: FxHashMap::default(), latest: 0, messages: Vec::new() };
        let held = self.held.entry(peer).or_insert_with(new);
        held.topics.extend(message.topics().map(|topic| (topic, commit)));
        held.latest = held.latest.max(commit);
        held.messages.push((commit, message, urgency));
    }

    /// Drops what was meant for the peer's previous stream.
    pub(super) fn discard(&mut self, peer: Peer) {
        self.ready.retain(|(addressee, ..)| *addressee != peer);
        self.held.remove(&peer);
    }

    pub(super) fn release(&mut self, durable: Commit) {
        self.durable = durable;
        self.held.retain(|peer, held| {
            let released = held.messages.extract_if(.., |(commit, ..)| *commit <= durable);
            self.ready.extend(released.map(|(_, message, urgency)| (*peer, message, urgency)));
            held.topics.retain(|_, commit| *commit > durable);
            !held.messages.is_empty()
        });
    }
}
