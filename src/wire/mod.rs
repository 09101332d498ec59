//! The generated protobuf, its validation into the model's types, and what both ends of a connection share.

mod accepted;
mod cluster;
pub mod codec;
mod deadline;
pub mod dial;
mod files;
mod groups;
pub mod health;
mod home;
mod jobs;
pub mod link;
pub mod listener;
mod node_messages;
mod owner_messages;
pub mod pieces;
mod status;
mod tasks;
pub mod tls;
mod token;
pub mod values;
pub mod worker_frames;

pub use files::{lock_directory, read_file, state_directory, write_private};
pub use groups::{bundles_from, bundles_to, reference_from, reference_to};
pub use jobs::{stored_result, submission_from};
pub use status::{check_revision, is_transient, root_cause};
pub use tasks::{results_from, results_to};
pub use token::Token;

#[allow(clippy::all, clippy::pedantic)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("billet.v1");
    }
    pub mod store {
        tonic::include_proto!("billet.store");
    }
    pub mod health {
        tonic::include_proto!("grpc.health.v1");
    }
    pub mod etcd {
        tonic::include_proto!("etcdserverpb");
    }
}

pub use generated::{etcd, store as stored, v1 as api};

/// The encoded `FileDescriptorSet` of the API, for reflection and JSON.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.bin"));
