//! A future, as a program uses it.

use std::{future::poll_fn, sync::Arc, task::Poll};

use bytes::Bytes;

use super::{
    connection::{Lifetime, Shared},
    graph::FutureId,
};
use crate::{
    model::{Error, Failed, Failure, FailureKind, Result, ValueRef, limits},
    values::{Mapping, Values},
};

/// The result of a task or a call, or data that was put, as an input for other work. A large result stays on its node,
/// and is freed when no clone of its future and no unfinished task needs it.
pub struct Future {
    id: FutureId,
    lifetime: Arc<Lifetime>,
}

/// A future's result in this process.
pub enum Data {
    Inline(Bytes),
    Mapped(Mapping),
}

impl From<Data> for Bytes {
    fn from(data: Data) -> Self {
        match data {
            Data::Inline(bytes) => bytes,
            Data::Mapped(mapping) => Self::from_owner(mapping),
        }
    }
}

impl Future {
    /// Takes over one user of the future.
    pub(super) fn new(id: FutureId, lifetime: &Arc<Lifetime>) -> Self {
        Self { id, lifetime: lifetime.clone() }
    }

    pub(super) fn ids(futures: &[&Self], lifetime: &Arc<Lifetime>) -> Result<Vec<FutureId>> {
        let foreign = || Error::invalid("a future of another owner is no input here; get its result, and put that");
        futures.iter().map(|it| Arc::ptr_eq(&it.lifetime, lifetime).then_some(it.id).ok_or_else(foreign)).collect()
    }

    /// Waits for the result, and brings it to this process. A value that is lost is made again first.
    pub async fn get(&self) -> Result<Bytes, Failure> {
        self.open().await.map(Into::into).map_err(|(failure, _)| failure)
    }

    /// Like `get`, but gives a value as a mapping that can be written, and a failure with the task's own bytes.
    pub async fn open(&self) -> Result<Data, Failed> {
        let shared = &self.lifetime.0;
        loop {
            let result = poll_fn(|context| {
                shared.update(|locked| match locked.state.poll_future(self.id, context.waker()) {
                    Poll::Pending if locked.end.is_some() => Poll::Ready(Err((closed(), Bytes::new()))),
                    outcome => outcome,
                })
            });
            let result = result.await?;
            let failure = match shared.open(&result).await {
                Ok(data) => return Ok(data),
                Err(failure) => failure,
            };
            let value =
                ValueRef::decode(&result).filter(|_| failure.kind == FailureKind::ValueLost && failure != closed());
            let value = value.ok_or_else(|| (failure.clone(), Bytes::new()))?;
            shared.update(|locked| locked.state.lose_value(value.id, |_| failure));
        }
    }

    /// Settles a future from [`Owner::promise`](super::Owner::promise). Any later call does nothing.
    pub fn resolve(&self, outcome: Result<Bytes, Failed>) {
        self.lifetime.0.update(|locked| locked.state.resolve(self.id, outcome));
    }
}

fn closed() -> Failure {
    FailureKind::ValueLost
        .because("the connection has closed, and its values are gone with it; ask for this result before closing it")
}

impl Clone for Future {
    fn clone(&self) -> Self {
        self.lifetime.0.update(|locked| locked.state.add_user(self.id));
        Self::new(self.id, &self.lifetime)
    }
}

impl Drop for Future {
    fn drop(&mut self) {
        self.lifetime.0.update(|locked| locked.state.remove_user(self.id));
    }
}

impl Shared {
    /// Returns the parts as one piece of data, or if that is large a reference that keeps it.
    pub(super) fn store(&self, parts: &[&[u8]]) -> Result<Bytes, Failure> {
        let is_large = parts.iter().map(|part| part.len()).sum::<usize>() >= limits::VALUE_BYTES;
        match self.values.get().filter(|_| is_large) {
            Some(values) => values.put(parts).map(|reference| self.needs.add(reference)),
            None => Ok(parts.concat().into()),
        }
    }

    /// Returns the data that these bytes are or refer to.
    pub(super) async fn open(&self, bytes: &Bytes) -> Result<Data, Failure> {
        let Some((value, values)) = ValueRef::decode(bytes).zip(self.values.get().cloned()) else {
            return Ok(Data::Inline(bytes.clone()));
        };
        let _turn = self.fetches.acquire().await;
        match tokio::task::spawn_blocking(move || values.open(&value)).await {
            Ok(Ok(mapping)) => Ok(Data::Mapped(mapping)),
            Ok(Err(failure)) if self.update(|locked| locked.end.is_none()) => Err(failure),
            _ => Err(closed()),
        }
    }
}
