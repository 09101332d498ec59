//! Loads and commits records, in an embedded file or in etcd.

mod actor_format;
mod election;
mod embedded;
mod etcd;
mod format;
mod migration;
#[cfg(test)]
mod tests;

use std::time::Instant;

use bytes::Bytes;
pub use election::{Campaign, Leadership};
pub use embedded::{Embedded, write_backup};
pub use etcd::{Etcd, EtcdOptions};
#[cfg(test)]
pub use {
    embedded::RECORDS,
    format::{decode_all, encode},
};

use crate::model::{
    Error, ErrorKind,
    records::{Record, Write},
};

pub enum Store {
    Embedded(Embedded),
    Etcd(Leadership),
}

impl Store {
    /// Every record, in the order of their keys. Refuses a store that is damaged or from a newer release.
    pub async fn load(&mut self) -> anyhow::Result<Vec<Record>> {
        let values = self.values().await?;
        tokio::task::spawn_blocking(|| format::decode_all(values)).await?
    }

    /// Every record as it is stored.
    pub async fn values(&self) -> anyhow::Result<Vec<Bytes>> {
        match self {
            Self::Embedded(store) => store.values().await,
            Self::Etcd(leadership) => leadership.values().await,
        }
    }

    /// Whether an error says only that etcd could not be reached just now.
    pub fn is_transient_error(error: &anyhow::Error) -> bool {
        error.downcast_ref::<Error>().is_some_and(|error| error.kind == ErrorKind::Unavailable)
    }

    /// After an error some of the writes may be durable all the same, and the store must not be used again.
    /// The embedded store blocks the thread meanwhile.
    pub async fn commit(&mut self, writes: Vec<Write>) -> anyhow::Result<()> {
        match self {
            Self::Embedded(store) => store.commit(writes),
            Self::Etcd(leadership) => leadership.commit(writes).await,
        }
    }

    /// Says until when no other server can have taken over. `None` for a store that no other server can use.
    pub fn lease_deadline(&self) -> Option<tokio::sync::watch::Receiver<Instant>> {
        if let Self::Etcd(leadership) = self { Some(leadership.lease_deadline()) } else { None }
    }

    /// Closes the file or gives up the etcd lease, so that the next server can start at once.
    pub async fn close(self) -> anyhow::Result<()> {
        match self {
            Self::Embedded(store) => store.close().await?,
            Self::Etcd(leadership) => leadership.resign().await,
        }
        Ok(())
    }
}
