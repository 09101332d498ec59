//! How the loop reaches those who are connected: mailboxes for streams, and wake-ups for calls that wait.

use std::{hash::Hash, sync::Arc};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, watch};

use crate::model::{Error, ErrorKind, messages::Urgency};

/// The error for a call or a stream whose loop has ended.
pub fn stepped_down() -> Error {
    ErrorKind::Unavailable.because("the server has stopped leading; try again")
}

/// The messages for one stream. Credit and windows bound what can collect here.
pub struct Mailbox<Message> {
    pub wake: Arc<Notify>,
    /// The messages, and whether the stream goes on after them.
    contents: Mutex<(Vec<Message>, bool)>,
}

impl<Message> Mailbox<Message> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { wake: Arc::default(), contents: Mutex::new((Vec::new(), true)) })
    }

    pub fn take(&self) -> (Vec<Message>, bool) {
        let (messages, is_open) = &mut *self.contents.lock();
        (std::mem::take(messages), *is_open)
    }

    pub fn close(&self) {
        self.contents.lock().1 = false;
        self.wake.notify_one();
    }
}

/// The mailbox of each peer's present stream. Dropping this table ends all of the streams.
pub struct Peers<Id, Message>(FxHashMap<Id, Arc<Mailbox<Message>>>);

impl<Id, Message> Default for Peers<Id, Message> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<Id, Message> Drop for Peers<Id, Message> {
    fn drop(&mut self) {
        self.0.values().for_each(|mailbox| mailbox.close());
    }
}

impl<Id: Hash + Eq + Copy, Message> Peers<Id, Message> {
    /// Ends the peer's previous stream, if it has one.
    pub fn connect(&mut self, id: Id, mailbox: Arc<Mailbox<Message>>) {
        if let Some(previous) = self.0.insert(id, mailbox) {
            previous.close();
        }
    }

    pub fn is_connected(&self, id: Id) -> bool {
        self.0.contains_key(&id)
    }

    pub fn is_current(&self, id: Id, mailbox: &Arc<Mailbox<Message>>) -> bool {
        self.0.get(&id).is_some_and(|current| Arc::ptr_eq(current, mailbox))
    }

    pub fn disconnect(&mut self, id: Id) {
        if let Some(mailbox) = self.0.remove(&id) {
            mailbox.close();
        }
    }

    /// A peer without a stream misses the message, and catches up when it has one again.
    pub fn send(&mut self, id: Id, message: Message, urgency: Urgency, is_last: bool) {
        let Some(mailbox) = self.0.get(&id) else { return };
        mailbox.contents.lock().0.push(message);
        if is_last {
            self.disconnect(id);
        } else if urgency == Urgency::Now {
            mailbox.wake.notify_one();
        }
    }
}

pub struct Watchers<Id>(FxHashMap<Id, watch::Sender<()>>);

impl<Id> Default for Watchers<Id> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<Id: Hash + Eq> Watchers<Id> {
    /// The future ends with the next change, or when the loop stops. The caller must not watch something that can no
    /// longer change.
    pub fn next_change(&mut self, id: Id) -> impl Future<Output = ()> + Send + use<Id> {
        let mut receiver = self.0.entry(id).or_default().subscribe();
        async move { _ = receiver.changed().await }
    }

    pub fn wake(&mut self, id: Id) {
        self.0.remove(&id);
    }
}
