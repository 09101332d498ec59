//! Gets one value from another store. It takes the first way that works: sharing the memory on one machine, dialling
//! the source, being dialled by it, or the server's relay. A broken transfer goes on where it stopped, from any source.

use std::{
    fs::File,
    io::{self, Read},
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use super::{
    arrival::{Arrival, Notice},
    dialer::Answer,
    memory::{self, Writer},
    store::ValueStore,
};
use crate::{
    model::{
        Failure, StoreKey, ValueRef,
        value_messages::{Contact, FromValueStore},
    },
    wire::{data::request, values::random_id},
};

/// The server does not answer while no store with the value is connected, so it is asked again after this long.
const ASK_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// How long a source gets to begin sending. It may first spend some of that on dialling.
const SUPPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// After this long of failed tries with no progress, the value counts as lost.
const LONGEST_FAILURE: Duration = Duration::from_secs(60);

pub struct Fetch<'a> {
    store: &'a ValueStore,
    value: &'a ValueRef,
    arrival: &'a Arc<Arrival>,
    notices: Receiver<Notice>,
    memory: Option<(Arc<File>, Writer)>,
    received: u64,
    /// The time spent on failed tries since the last byte came.
    wasted: Duration,
}

impl<'a> Fetch<'a> {
    pub fn new(
        store: &'a ValueStore,
        value: &'a ValueRef,
        arrival: &'a Arc<Arrival>,
        notices: Receiver<Notice>,
    ) -> Self {
        Self { store, value, arrival, notices, memory: None, received: 0, wasted: Duration::ZERO }
    }

    pub fn run(mut self) -> Result<Arc<File>, Failure> {
        if let Some(memory) = self.share(self.value.key) {
            return Ok(memory);
        }
        loop {
            if !self.store.ask_server(FromValueStore::Want(self.value.id)) {
                return Err(self.value.lost("its connection has closed"));
            }
            let source = match self.notices.recv_timeout(ASK_INTERVAL) {
                Ok(Notice::Source(source)) => source,
                Ok(Notice::Lost(why)) => return Err(self.value.lost(&why)),
                Ok(Notice::Supplied(..)) | Err(_) => continue,
            };
            let (started, before) = (Instant::now(), self.received);
            let error = match self.share(source.key).map_or_else(|| self.copy_from(&source), Ok) {
                Ok(memory) => return Ok(memory),
                Err(error) => error,
            };
            std::thread::sleep(RETRY_DELAY);
            self.wasted = if self.received > before { Duration::ZERO } else { self.wasted + started.elapsed() };
            if self.wasted > LONGEST_FAILURE {
                return Err(self.value.lost(&format!("it cannot be fetched: {error}")));
            }
        }
    }

    fn share(&self, source: StoreKey) -> Option<Arc<File>> {
        if source == self.store.key {
            return None;
        }
        self.store.dialer.open(source, self.value, false).ok().and_then(Result::ok)
    }

    fn copy_from(&mut self, source: &Contact) -> io::Result<Arc<File>> {
        let request = request::Message::Read(request::Read { value: self.value.id.0, offset: self.received });
        let Ok(Answer { reply, mut connection, .. }) = self.store.dialer.ask_remotely(source, request) else {
            return self.have_supplied();
        };
        let memory = reply.error.map_or_else(|| self.receive(&mut connection), |why| Err(io::Error::other(why)))?;
        if connection.write(&[0]).is_ok() {
            self.store.dialer.keep(source.key, connection);
        }
        Ok(memory)
    }

    /// Has the source send the value, to this store's data port or else through the server.
    fn have_supplied(&mut self) -> io::Result<Arc<File>> {
        let transfer = random_id();
        let arrival = self.arrival.clone();
        let _download = self
            .store
            .relay
            .download(transfer, move |data| arrival.tell(Notice::Supplied(transfer, Box::new(data))))?;
        self.store.ask_server(FromValueStore::CannotReach { value: self.value.id, transfer, offset: self.received });
        loop {
            match self.notices.recv_timeout(SUPPLY_TIMEOUT) {
                Ok(Notice::Supplied(number, mut data)) if number == transfer => return self.receive(&mut data),
                Ok(Notice::Supplied(..) | Notice::Source(_)) => {}
                Ok(Notice::Lost(_)) | Err(_) => return Err(io::Error::other("its source does not send it")),
            }
        }
    }

    /// Reads the rest of the value.
    fn receive(&mut self, data: &mut dyn Read) -> io::Result<Arc<File>> {
        let size = self.value.size;
        let (memory, writer) = match &mut self.memory {
            Some(memory) => memory,
            none => none.insert(memory::allocate(size).map(|file| (file.clone(), Writer::new(file, size)))?),
        };
        while self.received < size {
            writer.fill_piece(|piece| data.read_exact(piece))?;
            self.received = writer.position() as u64;
            self.arrival.advance(memory, self.received);
        }
        Ok(memory.clone())
    }
}
