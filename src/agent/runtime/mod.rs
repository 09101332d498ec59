//! A running agent. Only this folder sees the lock around the node's state.

mod control;
mod direct;
mod inspect;
mod lease_thread;
mod main_loop;
mod member_task;
mod memory_watch;
mod node;
mod parker;
pub mod probes;
mod stream;
mod threads;

pub use node::{Node, Options};
