//! Finds a free port for a gang.
//!
//! The port stays unused until rank 0 has started. Meanwhile the kernel could give any port of its ephemeral range to
//! another program's connection, so the port is taken from below that range.

use std::{
    fs, io,
    net::TcpListener,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::wire::values::random_id;

/// Most services listen below this.
const LOWEST_PORT: u16 = 20_000;
const TRIES: usize = 100;

/// Ports are tried in turn, so that gangs which start together get different ones.
static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| AtomicU64::new(random_id() >> 1));

pub fn find_free() -> io::Result<u16> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let first_ephemeral: u16 = range.split_whitespace().next().and_then(|port| port.parse().ok()).unwrap_or(0);
    let count = u64::from(first_ephemeral.saturating_sub(LOWEST_PORT));
    let offsets = std::iter::from_fn(|| NEXT.fetch_add(1, Relaxed).checked_rem(count));
    let mut ports = offsets.take(TRIES).map(|offset| LOWEST_PORT + offset as u16);
    match ports.find(|port| TcpListener::bind(("0.0.0.0", *port)).is_ok()) {
        Some(port) => Ok(port),
        None => Ok(TcpListener::bind("0.0.0.0:0")?.local_addr()?.port()),
    }
}
