//! What servers, agents and clients all need of the machine: files, descriptors and memory.

mod files;
mod memory;
pub mod readiness;
pub mod shortage;

use std::io;

pub use files::{check_free_space, lock_directory, read_file, state_directory, without_byte_order_mark, write_private};
pub use memory::{MemoryScopes, MemoryUse, usable_memory};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit is raised no higher than this, since tasks inherit it and some programs are slow with a huge one.
const WANTED_DESCRIPTORS: u64 = 1 << 16;

/// Raises the limit on open files. Each node and each running command takes descriptors, and the usual limit is 1,024.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(WANTED_DESCRIPTORS);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: current.map(|current| current.max(wanted)), maximum })?)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
