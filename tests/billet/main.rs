//! Billet through real processes and sockets.

mod api;
mod cluster;
mod detached;
mod failover;
mod groups;
mod handlers;
mod health;
#[path = "../common/processes.rs"]
mod processes;
mod recovery;
mod run;
mod security;
mod storage;
mod strain;
mod trees;
