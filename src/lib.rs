//! Billet is a gRPC control plane for compute clusters. This crate has the server, the agent and the Rust client.
//!
//! A program that offers handlers embeds an [`Agent`], and one that submits tasks starts from a [`Client`]:
//!
//! ```no_run
//! use billet::{Client, JobSpec, Settings};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let owner = Client::new(Settings::from_env()?).owner().await?;
//! let mut job = owner.open(JobSpec::command(["sha256sum", "{}"]))?;
//! job.submit("/etc/hostname")?;
//! let result = job.result().await?;
//! println!("{:?}", result.detail.map(|detail| detail.stdout.clone()));
//! owner.close().await;
//! # Ok(())
//! # }
//! ```

pub mod agent;
#[doc(hidden)]
pub mod cli;
pub mod client;
#[cfg(test)]
mod fuzz;
pub mod model;
mod scheduler;
pub mod server;
#[cfg(test)]
mod simulation;
#[doc(hidden)]
pub mod spin;
mod store;
mod system;
mod transport;
mod values;
mod wire;
pub mod worker;

pub use agent::{Agent, Call};
pub use client::{ActorHandle, CallEvent, Client, Event, Future, Job, Owner, Settings};
pub use model::{
    ActorRef, ActorSpec, Bundle, Error, ErrorKind, Grace, GroupRef, GroupRequest, GroupSpec, JobSpec, MethodCall,
    Quota, Resources, Strategy, TaskResult,
};
pub use transport::{Token, dial::Security};
#[doc(hidden)]
pub use values::{Mapping, ValueAccess, Values};
pub use wire::api;
