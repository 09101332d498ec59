//! An actor as the server stores it.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;

use super::{ActorId, ActorSpec, Failure, HandleId, NodeId, OwnerId, messages::Grant};

#[derive(Clone, Debug, PartialEq)]
pub struct ActorRecord {
    pub id: ActorId,
    /// The context is stored in records of its own, so it is missing from a spec that has just been loaded.
    pub spec: Arc<ActorSpec>,
    pub context_bytes: usize,
    pub owner: Option<OwnerId>,
    pub request_id: Option<String>,
    /// The restarts after crashes and lost nodes. A move off a draining node is not counted.
    pub restarts: u32,
    /// Counts the starts of one object or a gang, from 1.
    pub incarnation: u64,
    /// The port at which this incarnation's ranks find rank 0.
    pub master_port: Option<u32>,
    /// This can name a node that is no longer stored. That member has been lost.
    pub members: Vec<MemberPlace>,
    pub phase: ActorPhase,
    pub last_end: Option<IncarnationEnd>,
    /// What a failed constructor gave beside its error.
    pub constructor_value: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MemberPlace {
    pub index: u32,
    pub node: NodeId,
    pub grant: Grant,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ActorPhase {
    Running,
    /// Its members are stopping, and new ones will then start.
    Restarting(Failure, StopMode),
    /// Its members are stopping for good.
    Ending(Failure, StopMode),
    Ended,
}

/// The greater one wins when both are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StopMode {
    /// Accepted calls finish, and the object is closed.
    Close,
    Kill,
}

/// How an incarnation ended, which decides what becomes of the calls that it did not answer.
#[derive(Clone, Debug, PartialEq)]
pub struct IncarnationEnd {
    pub incarnation: u64,
    pub cause: Failure,
    /// For each handle that had a call started, the number from which its calls certainly were not. It is `None` if
    /// that is not known, as after the loss of a node.
    pub first_unstarted: Option<BTreeMap<HandleId, u64>>,
}

impl ActorRecord {
    pub fn title(&self) -> String {
        if self.spec.name.is_empty() { self.id.to_string() } else { format!("actor {:?}", self.spec.name) }
    }

    pub fn is_ending_or_ended(&self) -> bool {
        matches!(self.phase, ActorPhase::Ending(..) | ActorPhase::Ended)
    }

    /// How its members must stop, if they must.
    pub fn stop_mode(&self) -> Option<StopMode> {
        match self.phase {
            ActorPhase::Restarting(_, mode) | ActorPhase::Ending(_, mode) => Some(mode),
            ActorPhase::Running | ActorPhase::Ended => None,
        }
    }

    /// Why its members are stopping, or else why they last stopped.
    pub fn cause(&self) -> Option<&Failure> {
        match &self.phase {
            ActorPhase::Restarting(cause, _) | ActorPhase::Ending(cause, _) => Some(cause),
            ActorPhase::Running | ActorPhase::Ended => self.last_end.as_ref().map(|end| &end.cause),
        }
    }
}
