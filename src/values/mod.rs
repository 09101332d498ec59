//! Value stores, which hold large arguments and results and move them between machines.
//!
//! Each agent and each owner has one. The server only tells a store which other store to get a value from. Stores work
//! on threads of their own, so that copying gigabytes delays no heartbeat.
//!
//! | File | Job |
//! | --- | --- |
//! | `memory`, `disk` | A value's bytes: in a memfd, or spilled to an unlinked file |
//! | `contents` | Which values a store has, and which goes first when it needs room |
//! | `store` | The store itself, and its talk with the server |
//! | `fetch`, `arrival`, `source` | Getting a value, and sending one, even while it arrives |
//! | `connection`, `dialer`, `serve` | Connections between stores, and from workers |
//! | `relay` | Transfers through the server, where no connection can be made |
//! | `direct` | Connections that carry calls to an actor instead |
//! | `producer`, `access` | The agent's and the worker's end of a worker's values |
//! | `inputs` | What a Rust handler gets and returns |

mod access;
mod arrival;
mod connection;
mod contents;
mod dialer;
mod direct;
mod disk;
mod fetch;
mod inputs;
mod memory;
mod producer;
mod relay;
mod reuse;
mod serve;
mod source;
mod store;

pub use access::ValueAccess;
pub use direct::{DirectCaller, DirectConnection};
pub use inputs::Values;
pub use memory::Mapping;
pub use producer::Producer;
pub use store::{Budget, ValueStore};
