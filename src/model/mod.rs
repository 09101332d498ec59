//! The types that every other module uses: ids, amounts, specs, states, messages, limits and errors.

mod actor;
pub(crate) mod actor_messages;
mod actor_record;
mod address;
mod environment;
mod error;
mod group;
mod group_record;
pub(crate) mod history;
mod ids;
pub(crate) mod inspection;
mod job;
pub mod limits;
pub(crate) mod messages;
mod node;
pub(crate) mod overview;
mod reason;
pub(crate) mod records;
mod reference;
mod resources;
mod selector;
mod sharing;
mod task;
pub(crate) mod template;
mod value;
pub(crate) mod value_messages;
pub(crate) mod views;

pub use actor::{ActorRef, ActorRequest, ActorSpec, ActorState, Form, MethodCall, Payloads};
pub use address::Address;
pub use environment::{Environment, UploadId};
pub(crate) use error::after_printing;
pub use error::{Error, ErrorKind, Result, shorten};
pub use group::{Bundle, GroupRef, GroupRequest, GroupSpec, GroupState, Outcome, Reservation, Strategy};
pub use ids::{ActorId, ClusterId, DirectoryId, GroupId, HandleId, Id, JobId, LeaseId, NodeId, OwnerId, ValueId};
pub(crate) use job::Recipient;
pub use job::{Gang, Hint, JobSpec, Parent, Program};
pub use node::NodeSpec;
pub use reason::{Holder, Shortage, WaitingKind, WaitingReason};
pub use reference::Reference;
pub use resources::{Amount, Devices, Resource, Resources};
pub use selector::{Labels, Selector, check_label};
pub(crate) use sharing::Eviction;
pub use sharing::{Grace, Quota};
pub use task::{Blame, Channel, Detail, Failed, Failure, FailureKind, OutputChunk, Task, TaskResult};
pub(crate) use task::{OutcomeCounts, Selection};
pub use value::{Arguments, Location, StoreKey, ValueRef};
pub(crate) use value::{failure_kind_of, keeping};

/// This release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Changes only when the protocol breaks, so that clients need not be upgraded with the server.
pub const PROTOCOL_REVISION: u32 = 1;

/// A moment, as the time since the Unix epoch. It never runs backwards within a process.
pub type Time = std::time::Duration;
