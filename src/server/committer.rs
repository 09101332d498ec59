//! The store, working on one commit at a time beside the loop.

use std::time::Instant;

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use prometheus_client::metrics::histogram::Histogram;
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot, watch},
    task::{JoinHandle, spawn_blocking},
};

use crate::{
    model::records::Write,
    scheduler::{Commit, Effects},
    store::Store,
};

enum Request {
    Commit(Commit, Vec<Write>),
    Read(oneshot::Sender<anyhow::Result<Vec<Bytes>>>),
}

/// Reads the whole store between two commits. It does not keep the store open.
#[derive(Clone)]
pub struct StoreReader(mpsc::WeakUnboundedSender<Request>);

impl StoreReader {
    /// Returns `None` if this server no longer leads.
    pub async fn read(&self) -> Option<anyhow::Result<Vec<Bytes>>> {
        let (reply, values) = oneshot::channel();
        self.0.upgrade()?.send(Request::Read(reply)).ok()?;
        values.await.ok()
    }
}

pub struct Committer {
    requests: mpsc::UnboundedSender<Request>,
    outcomes: mpsc::UnboundedReceiver<anyhow::Result<Commit>>,
    lease_deadline: Option<watch::Receiver<Instant>>,
    is_busy: bool,
}

impl Committer {
    /// Starts the task that commits. It closes the store and ends once the committer is dropped.
    pub fn start(mut store: Store, seconds: Histogram) -> (Self, JoinHandle<anyhow::Result<()>>) {
        let (requests, mut commits) = mpsc::unbounded_channel();
        let (report, outcomes) = mpsc::unbounded_channel();
        let committer = Self { requests, outcomes, lease_deadline: store.lease_deadline(), is_busy: false };
        let storing = async move {
            while let Some(request) = commits.recv().await {
                match request {
                    Request::Commit(commit, writes) => {
                        let started = Instant::now();
                        _ = report.send(store.commit(writes).await.map(|()| commit));
                        seconds.observe(started.elapsed().as_secs_f64());
                    }
                    Request::Read(reply) => _ = reply.send(store.values().await),
                }
            }
            store.close().await
        };
        // The store gets a thread of its own, since a commit may block it.
        (committer, spawn_blocking(|| Handle::current().block_on(storing)))
    }

    pub fn reader(&self) -> StoreReader {
        StoreReader(self.requests.downgrade())
    }

    /// Starts the next commit, unless one is under way or nothing has been written.
    pub fn begin(&mut self, effects: &mut Effects) {
        if !self.is_busy
            && let Some((commit, writes)) = effects.take_writes()
        {
            // If the store's thread has died, `outcome` reports the error.
            _ = self.requests.send(Request::Commit(commit, writes));
            self.is_busy = true;
        }
    }

    /// Waits for the commit that is under way, if one is. Safe to cancel.
    pub async fn outcome(&mut self) -> Option<anyhow::Result<Commit>> {
        if !self.is_busy {
            return None;
        }
        let outcome = self.outcomes.recv().await;
        self.is_busy = false;
        Some(outcome.unwrap_or_else(|| Err(anyhow!("the store's thread has died"))))
    }

    pub fn check_lease(&self, now: Instant) -> anyhow::Result<()> {
        ensure!(
            self.lease_deadline.as_ref().is_none_or(|lease_deadline| now < *lease_deadline.borrow()),
            "the leader's lease ran out"
        );
        Ok(())
    }
}
