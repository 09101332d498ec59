//! The generated protobuf, and its validation into the model's types.

mod actor_messages;
mod actors;
mod cluster;
pub mod codec;
pub mod entries;
mod groups;
mod history;
mod inspection;
mod jobs;
mod node_messages;
mod owner_messages;
pub mod pieces;
mod sharing;
pub mod status;
mod tasks;
mod value_messages;
pub mod values;
pub mod worker_frames;

use std::sync::LazyLock;

pub use actor_messages::{by_handle_from, by_handle_to};
pub use actors::spec_without_context;
pub use groups::{bundles_from, bundles_to};
pub use jobs::{stored_result, submission_from};
use prost_reflect::DescriptorPool;
pub use sharing::{grace_from, grace_to, quota_from, quota_to};
pub use status::{check_release, check_revision, is_transient, root_cause};
pub use tasks::{results_from, results_to};
pub use values::reference_from;

/// Validates a stream's message into the model's. A kind that this release does not know gives `None`.
pub trait Decode<M> {
    fn decode(self) -> crate::model::Result<Option<M>>;
}

#[allow(clippy::all, clippy::pedantic)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("billet.v1");
    }
    pub mod store {
        tonic::include_proto!("billet.store");
    }
    pub mod data {
        tonic::include_proto!("billet.data");
    }
    pub mod health {
        tonic::include_proto!("grpc.health.v1");
    }
    pub mod etcd {
        tonic::include_proto!("etcdserverpb");
    }
}

pub use generated::{data, etcd, health, store as stored, v1 as api};

/// The encoded `FileDescriptorSet` of the API, for reflection and JSON.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.bin"));
pub static API: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("the build made them"));
