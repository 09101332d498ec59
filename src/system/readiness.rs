//! Lets tokio wait for a descriptor that is read and written elsewhere.

use std::{io, os::fd::OwnedFd};

use tokio::io::{Interest, unix::AsyncFd};

#[expect(unsafe_code, reason = "tokio has no safe way to wait for a descriptor")]
pub fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned, so it stays open and the same until the `AsyncFd` is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}
