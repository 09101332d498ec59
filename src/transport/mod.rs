//! Connections: finding a server, proving the token, accepting clients, and carrying messages on two-way streams.

mod accepted;
mod connection_runtime;
mod deadline;
pub mod dial;
mod first_answer;
pub mod frames;
pub mod health;
pub mod listener;
pub mod session;
mod settings;
pub mod tls;
mod token;

pub use first_answer::first_to_answer;
pub use settings::{Caller, Link, Overrides, Settings, TokenSource, credential_files, variables};
pub use token::Token;
