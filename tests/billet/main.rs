//! Billet through real processes and sockets.

mod actors;
mod api;
mod cluster;
mod detached;
mod failover;
mod floods;
mod freezes;
mod groups;
mod habits;
mod handlers;
mod health;
#[path = "../common/processes.rs"]
mod processes;
mod recovery;
mod rotation;
mod run;
mod security;
mod sharing;
mod shortages;
mod slow_readers;
mod storage;
mod strain;
mod trees;
mod uploads;
mod values;
