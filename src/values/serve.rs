//! A store's local socket and data port, and the sending of values. Each connection has a thread.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::unix::net::UnixListener,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::{
    arrival::Notice,
    connection::{self, Connection, STALL_TIMEOUT},
    contents::Entry,
    direct::DirectCaller,
    source::Source,
    store::ValueStore,
};
use crate::{
    model::{Failure, FailureKind, ValueId, ValueRef, value_messages::Contact},
    transport::tls,
    wire::data::{Reply, Request, request},
};

/// So many connections may have yet to prove the key. More wait, so strangers cannot use up the process's threads.
const MOST_STRANGERS: usize = 64;

fn reply_with(outcome: Result<Bytes, Failure>) -> Reply {
    match outcome {
        Ok(reference) => Reply { reference, ..Reply::default() },
        Err(Failure { kind, message, .. }) => {
            Reply { error: Some(message), is_lost: kind == FailureKind::ValueLost, ..Reply::default() }
        }
    }
}

impl ValueStore {
    pub(super) fn listen_locally(self: &Arc<Self>) -> io::Result<AbortOnDropHandle<()>> {
        let listener = UnixListener::bind_addr(&connection::local_address(self.key)?)?;
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let store = self.clone();
        let accept = async move || {
            let socket = listener.accept().await?.0.into_std()?;
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(Some(STALL_TIMEOUT))?;
            Ok(Connection::Local(socket))
        };
        Ok(AbortOnDropHandle::new(tokio::spawn(store.accept_all(accept))))
    }

    /// Opens the data port, unless it is open. Other stores are told to dial `host`, or else the address itself.
    pub fn listen(self: &Arc<Self>, address: SocketAddr, host: Option<&str>, uses_tls: bool) -> anyhow::Result<()> {
        let mut state = self.state.lock();
        if state.contact.address.is_some() {
            return Ok(());
        }
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let bound = listener.local_addr()?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let (certificate, config) = uses_tls.then(tls::self_signed).transpose()?.unzip();
        let address = match host {
            Some(host) if host.contains(':') => format!("[{host}]:{}", bound.port()),
            Some(host) => format!("{host}:{}", bound.port()),
            None => bound.to_string(),
        };
        tracing::info!(%address, tls = uses_tls, "listening for values");
        state.contact = Contact { key: self.key, address: Some(address), certificate };
        let accept = async move || {
            let socket = listener.accept().await?.0.into_std()?;
            socket.set_nonblocking(false)?;
            connection::configure(&socket)?;
            Ok(match config.clone() {
                Some(config) => Connection::Tls(Box::new(tls::accept(socket, config).map_err(io::Error::other)?)),
                None => Connection::Plain(socket),
            })
        };
        state.listeners.push(AbortOnDropHandle::new(tokio::spawn(self.clone().accept_all(accept))));
        Ok(())
    }

    async fn accept_all(self: Arc<Self>, accept: impl AsyncFn() -> io::Result<Connection>) {
        let strangers = Arc::new(Semaphore::new(MOST_STRANGERS));
        while let Ok(stranger) = strangers.clone().acquire_owned().await {
            let store = self.clone();
            let serve = |connection: Connection| {
                connection::spawn_thread(move || {
                    let connection = connection.admit(store.key)?;
                    drop(stranger);
                    store.serve(connection)
                })
            };
            if accept().await.and_then(serve).is_err() {
                // The process is short of descriptors or threads. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }

    /// Answers requests until the connection closes, or has been idle for a while.
    fn serve(&self, mut connection: Connection) -> io::Result<()> {
        let is_local = matches!(connection, Connection::Local(_));
        loop {
            match connection.receive().map(|(Request { message }, memory)| (message, memory))? {
                (Some(request::Message::Open(request::Open { reference, may_fetch })), _) if is_local => {
                    let value = ValueRef::decode(&reference).ok_or(io::ErrorKind::InvalidData)?;
                    let memory = self.memory_of(&value, may_fetch);
                    connection.send(&reply_with(memory.clone().map(|_| Bytes::new())), memory.ok().as_deref())?;
                }
                (Some(request::Message::Add(request::Add { producer })), Some(memory)) => {
                    connection.send(&reply_with(self.add_for(producer, memory)), None)?;
                }
                (Some(request::Message::Read(request::Read { value, offset })), _) => match self.source(ValueId(value))
                {
                    Some(source) => {
                        connection.send(&Reply::default(), None)?;
                        source.send_on(&mut connection, offset)?;
                    }
                    None => connection.send(&reply_with(Err(FailureKind::ValueLost.because("it is gone"))), None)?,
                },
                (Some(request::Message::Supply(request::Supply { value, transfer })), _) => {
                    connection.send(&Reply::default(), None)?;
                    self.tell_arrival(ValueId(value), Notice::Supplied(transfer, Box::new(connection)));
                    return Ok(());
                }
                (Some(request::Message::Call(call)), _) => {
                    let callers = self.direct_callers.get().ok_or(io::ErrorKind::Unsupported)?;
                    connection.send(&Reply::default(), None)?;
                    return callers
                        .try_send(DirectCaller::new(call, connection))
                        .or(Err(io::ErrorKind::ResourceBusy.into()));
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    fn source(&self, id: ValueId) -> Option<Source> {
        let mut state = self.state.lock();
        match (state.contents.get(id).cloned(), state.arrivals.get(&id).cloned()) {
            (Some(Entry { value, memory: Some(memory), .. }), _) => Some(Source::Memory(memory, value.size)),
            (Some(Entry { extent: Some(extent), .. }), _) => Some(Source::Disk(extent)),
            (_, Some(arrival)) => Some(Source::Arriving(arrival)),
            _ => {
                state.report_lack(id);
                None
            }
        }
    }

    /// Sends a value to a store that cannot dial this one.
    pub(super) fn supply(&self, value: ValueId, transfer: u64, offset: u64, to: &Contact) -> io::Result<()> {
        let source = self.source(value).ok_or(io::ErrorKind::NotFound)?;
        match self.dialer.ask_remotely(to, request::Message::Supply(request::Supply { value: value.0, transfer })) {
            Ok(mut answer) => source.send_on(&mut answer.connection, offset),
            Err(_) => {
                let upload = self.relay.upload(transfer);
                source.send_from(offset, |piece| upload.send(piece.read()?.into()))
            }
        }
    }
}
