//! A connection to a node's value store that has been turned over to calls to an actor.
//!
//! The store lends only its port, its key and its TLS. What the calls mean is up to the owner and the agent.

use std::{
    io::{self, Read},
    os::fd::{AsFd, OwnedFd},
};

use parking_lot::Mutex;
use prost::Message;
use rustix::net::Shutdown;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::mpsc,
};

use super::{
    connection::{Connection, MESSAGE_BYTES},
    store::ValueStore,
};
use crate::{
    model::{HandleId, JobId, LeaseId, actor_messages::DirectRoute},
    system::readiness,
    wire::data::request,
};

/// So many connections may wait for the agent to take them.
const WAITING_CALLERS: usize = 64;

/// Any thread may send on it without waiting, and one task receives.
pub struct DirectConnection {
    connection: Mutex<Connection>,
    readable: AsyncFd<OwnedFd>,
    unread: Mutex<Vec<u8>>,
}

/// A handle that has connected to call a member.
pub struct DirectCaller {
    pub lease: LeaseId,
    pub handle: HandleId,
    connection: Connection,
}

impl DirectCaller {
    pub(super) fn new(request::Call { lease, handle }: request::Call, connection: Connection) -> Self {
        Self { lease: LeaseId(lease), handle: JobId(handle), connection }
    }

    pub fn accept(self) -> io::Result<DirectConnection> {
        DirectConnection::new(self.connection)
    }
}

impl ValueStore {
    /// Until this is called, the store hangs up on callers.
    pub fn direct_callers(&self) -> mpsc::Receiver<DirectCaller> {
        let (sender, receiver) = mpsc::channel(WAITING_CALLERS);
        self.direct_callers.get_or_init(|| sender);
        receiver
    }

    /// It blocks, and must be called within a tokio runtime.
    pub fn connect_directly(&self, route: &DirectRoute, handle: HandleId) -> io::Result<DirectConnection> {
        let request = || request::Message::Call(request::Call { lease: route.lease.0, handle: handle.0 });
        let answer = self.dialer.ask_on_this_machine(route.contact.key, request(), None);
        DirectConnection::new(answer.or_else(|_| self.dialer.ask_remotely(&route.contact, request()))?.connection)
    }
}

impl DirectConnection {
    fn new(connection: Connection) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&connection, true)?;
        let readable = readiness::register(connection.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
        Ok(Self { connection: Mutex::new(connection), readable, unread: Mutex::default() })
    }

    /// A message that cannot be sent at once breaks the connection, and `receive` then fails at both ends.
    pub fn send(&self, message: &impl Message) {
        if self.connection.lock().send(message, None).is_err() {
            _ = rustix::net::shutdown(&self.readable, Shutdown::Both);
        }
    }

    /// It is safe to cancel.
    pub async fn receive<M: Message + Default>(&self) -> io::Result<M> {
        loop {
            if let Some(message) = self.take_message()? {
                return Ok(message);
            }
            let mut ready = self.readable.readable().await?;
            self.read_available()?;
            ready.clear_ready();
        }
    }

    fn take_message<M: Message + Default>(&self) -> io::Result<Option<M>> {
        let mut unread = self.unread.lock();
        let Some((length, rest)) = unread.split_first_chunk() else { return Ok(None) };
        let Some(frame) = rest.get(..u32::from_be_bytes(*length) as usize) else { return Ok(None) };
        let (message, used) = (M::decode(frame)?, length.len() + frame.len());
        unread.drain(..used);
        Ok(Some(message))
    }

    fn read_available(&self) -> io::Result<()> {
        let mut unread = self.unread.lock();
        let room = MESSAGE_BYTES.saturating_sub(unread.len());
        match self.connection.lock().by_ref().take(room as u64).read_to_end(&mut unread) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(io::Error::other("the other end has hung up, or has sent too much")),
        }
    }
}
