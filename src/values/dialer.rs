//! Makes requests to value stores, and keeps the connections for the next ones.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    net::{TcpStream, ToSocketAddrs},
    os::unix::net::UnixStream,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::connection::{self, Connection};
use crate::{
    model::{Failure, FailureKind, StoreKey, ValueRef, value_messages::Contact},
    transport::tls,
    wire::data::{Reply, Request, request},
};

const KEPT_CONNECTIONS: usize = 32;
/// A firewall may drop packets without an answer, and the value then takes another way.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// A store that gave no answer is not dialled again for this long. A refusal costs no time, and is not remembered.
const UNREACHABLE_TIME: Duration = Duration::from_secs(300);

pub struct Dialer {
    /// How long a store on this machine may take to answer.
    local_timeout: Option<Duration>,
    idle: Mutex<VecDeque<(StoreKey, Connection)>>,
    unreachable: Mutex<FxHashMap<StoreKey, Instant>>,
}

pub struct Answer {
    pub reply: Reply,
    pub memory: Option<File>,
    pub connection: Connection,
}

impl Reply {
    pub fn failure(&self) -> Option<Failure> {
        let kind = if self.is_lost { FailureKind::ValueLost } else { FailureKind::Failed };
        self.error.as_ref().map(|message| kind.because(message))
    }
}

impl Dialer {
    pub fn new(local_timeout: Option<Duration>) -> Self {
        Self { local_timeout, idle: Mutex::default(), unreachable: Mutex::default() }
    }

    /// Keeps a connection whose request is over.
    pub fn keep(&self, key: StoreKey, connection: Connection) {
        let mut idle = self.idle.lock();
        idle.push_front((key, connection));
        idle.truncate(KEPT_CONNECTIONS);
    }

    pub fn close_idle(&self) {
        self.idle.lock().clear();
    }

    fn take_idle(&self, key: StoreKey, is_local: bool) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let position = idle.iter().position(|it| it.0 == key && matches!(it.1, Connection::Local(_)) == is_local)?;
        idle.remove(position).map(|(_, connection)| connection)
    }

    pub fn ask_on_this_machine(
        &self,
        key: StoreKey,
        request: request::Message,
        memory: Option<&File>,
    ) -> io::Result<Answer> {
        let connect = || {
            let socket = UnixStream::connect_addr(&connection::local_address(key)?)?;
            socket.set_read_timeout(self.local_timeout)?;
            Connection::Local(socket).greet(key)
        };
        ask(self.take_idle(key, true), connect, request, memory)
    }

    /// Asks a store on this machine, and keeps the connection.
    pub fn ask_locally(
        &self,
        key: StoreKey,
        request: request::Message,
        memory: Option<&File>,
    ) -> io::Result<(Reply, Option<File>)> {
        let Answer { reply, memory, connection } = self.ask_on_this_machine(key, request, memory)?;
        self.keep(key, connection);
        Ok((reply, memory))
    }

    /// Gets a value's memory from a store on this machine.
    pub fn open(&self, key: StoreKey, value: &ValueRef, may_fetch: bool) -> io::Result<Result<Arc<File>, Failure>> {
        let request = request::Message::Open(request::Open { reference: value.encode(), may_fetch });
        let (reply, memory) = self.ask_locally(key, request, None)?;
        match reply.failure() {
            Some(failure) => Ok(Err(failure)),
            None => Ok(Ok(memory.ok_or(io::ErrorKind::InvalidData)?.into())),
        }
    }

    /// Asks a store at its data port.
    pub fn ask_remotely(&self, store: &Contact, request: request::Message) -> io::Result<Answer> {
        let connect = || {
            self.unreachable.lock().retain(|_, since| since.elapsed() < UNREACHABLE_TIME);
            let address = store.address.as_ref().filter(|_| !self.unreachable.lock().contains_key(&store.key));
            dial(store, address.ok_or(io::ErrorKind::HostUnreachable)?).inspect_err(|error| {
                tracing::debug!(address, %error, "cannot reach a data port");
                if matches!(
                    error.kind(),
                    io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock | io::ErrorKind::HostUnreachable
                ) {
                    self.unreachable.lock().insert(store.key, Instant::now());
                }
            })
        };
        ask(self.take_idle(store.key, false), connect, request, None)
    }
}

fn dial(store: &Contact, address: &str) -> io::Result<Connection> {
    let target = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::HostUnreachable)?;
    let socket = TcpStream::connect_timeout(&target, CONNECT_TIMEOUT)?;
    connection::configure(&socket)?;
    let connection = match &store.certificate {
        Some(pinned) => Connection::Tls(Box::new(tls::connect_pinned(socket, pinned).map_err(io::Error::other)?)),
        None => Connection::Plain(socket),
    };
    connection.greet(store.key)
}

/// The store may have closed the idle connection meanwhile, and the request is then made again on a new one.
fn ask(
    idle: Option<Connection>,
    connect: impl FnOnce() -> io::Result<Connection>,
    request: request::Message,
    memory: Option<&File>,
) -> io::Result<Answer> {
    let request = Request { message: Some(request) };
    let ask_on = |mut connection: Connection| {
        connection.send(&request, memory)?;
        let (reply, memory) = connection.receive()?;
        io::Result::Ok(Answer { reply, memory, connection })
    };
    match idle.map(ask_on) {
        Some(Ok(answer)) => Ok(answer),
        Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
        _ => ask_on(connect()?),
    }
}
