//! A job's events, gathered into batches that cost Python one call each.

use std::sync::Arc;

use billet::{
    Event, Future, Owner, TaskResult,
    client::Lines,
    model::{Channel, ValueRef, WaitingKind, WaitingReason},
};
use bytes::Bytes;
use futures_util::FutureExt;
use pyo3::prelude::*;
use tokio::{sync::mpsc, task::JoinSet};

use crate::{conversions::failure_name, handoff::ResultHandoff, pickles::Pickle};

pub const BATCH_BYTES: usize = 1 << 20;

#[derive(Default, IntoPyObject)]
pub struct Events {
    pub id: u64,
    pub prints: Vec<Print>,
    pub waiting: Option<Reason>,
    pub failures: Vec<Failure>,
    /// `indexes` and `values` are those of the tasks that succeeded.
    pub indexes: Vec<u64>,
    pub values: Vec<Value>,
    /// The rest is for calls to an actor. Items come in runs, each of one call.
    pub items: Vec<(u64, Vec<Pickle>)>,
    pub not_cancelled: Vec<u64>,
    pub is_ready: bool,
}

#[derive(IntoPyObject)]
pub enum Value {
    One(Pickle),
    Ranks(Vec<Pickle>),
}

/// Whether the text is for standard error, and the text, in whole lines.
type Print = (bool, String);
/// Whether the job would wait for ever, and the reason.
type Reason = (bool, String);
/// The index, the kind, the message, the value and the origin.
type Failure = (u64, &'static str, String, Pickle, Origin);

/// Where a task or a call has failed, as far as that is known.
#[derive(Default, IntoPyObject)]
pub struct Origin {
    pub node: String,
    pub attempt: u32,
    /// The rank that has failed, in a call to a gang.
    pub rank: Option<u32>,
}

pub fn reason(reason: WaitingReason) -> Reason {
    let is_own_doing = reason.holders.iter().any(|holder| holder.callers_own);
    (
        matches!(reason.kind, WaitingKind::Infeasible | WaitingKind::Quota | WaitingKind::Preempted) || is_own_doing,
        reason.message,
    )
}

pub fn print(channel: Channel, text: Vec<u8>) -> Option<Print> {
    (!text.is_empty()).then(|| (channel == Channel::Stderr, String::from_utf8_lossy(&text).into_owned()))
}

impl Events {
    fn is_empty(&self) -> bool {
        self.prints.is_empty() && self.waiting.is_none() && self.failures.is_empty() && self.indexes.is_empty()
    }

    pub fn add_failure(&mut self, index: u64, failure: billet::model::Failure, value: Bytes, origin: Origin) {
        self.failures.push((index, failure_name(failure.kind), failure.message, value.into(), origin));
    }

    /// Returns how many bytes the event adds. `on_value` is called for a result that is a value, and returns whether it
    /// will be fetched. If not, Python gets empty bytes.
    fn add(&mut self, event: Event, lines: &mut Lines, on_value: impl FnOnce(u64) -> bool) -> usize {
        let Self { prints, waiting, indexes, values, .. } = self;
        match event {
            Event::Finished(result) => {
                let weight = result.weight();
                let TaskResult { index, value, detail } = result;
                let failure = detail.map(Arc::unwrap_or_clone).and_then(|detail| {
                    for (channel, end) in [(Channel::Stdout, &detail.stdout), (Channel::Stderr, &detail.stderr)] {
                        prints.extend(print(channel, lines.finish(index, detail.run, channel, end)));
                    }
                    Some((detail.failure?, Origin { node: detail.node_name, attempt: detail.attempt, rank: None }))
                });
                // An earlier attempt may have left a line open, although the last one printed nothing.
                for channel in [Channel::Stdout, Channel::Stderr] {
                    prints.extend(print(channel, lines.finish(index, 0, channel, &[])));
                }
                let is_value = ValueRef::decode(&value).is_some();
                match failure {
                    Some((failure, origin)) => self.add_failure(index, failure, value, origin),
                    None if is_value && on_value(index) => {}
                    None => {
                        indexes.push(index);
                        values.push(Value::One(if is_value { Bytes::new() } else { value }.into()));
                    }
                }
                return weight;
            }
            Event::Output(chunk) => {
                prints.extend(print(chunk.channel, lines.add(chunk.index, chunk.run, chunk.channel, &chunk.data)));
                return chunk.data.len();
            }
            Event::Waiting(why) => *waiting = Some(reason(why)),
            Event::NodeAvoided(name) => {
                let note = format!("billet: node {name} gets no more of a function that has failed there\n");
                prints.push((true, note));
            }
        }
        0
    }
}

pub type Sender = mpsc::Sender<Result<Events, billet::Error>>;

/// Sends the job's events to `sender` in batches until the owner ends. Dropping this future closes the job.
pub async fn forward(owner: Owner, mut job: billet::Job, handoff: Arc<ResultHandoff<Bytes>>, sender: Sender) {
    let (id, submitter) = (job.id().0, job.submitter());
    let mut lines = Lines::default();
    let mut fetches = JoinSet::new();
    while let Ok(first) = job.next().await {
        let mut events = Events { id, ..Events::default() };
        let mut to_fetch = Vec::new();
        let mut bytes = 0;
        let ready = std::iter::once(first).chain(std::iter::from_fn(|| job.next().now_or_never()?.ok()));
        let mut left = ready.filter_map(|event| match event {
            Event::Finished(mut result) => {
                let is_plain = result.detail.is_none() && ValueRef::decode(&result.value).is_none();
                let is_taken = handoff.offer(result.index, is_plain.then_some(&mut result.value));
                (!is_taken).then_some(Event::Finished(result))
            }
            other => Some(other),
        });
        while bytes < BATCH_BYTES
            && let Some(event) = left.next()
        {
            // A value whose future the program has passed on stays on its node.
            let on_value = |index| submitter.future(index).map(|future| to_fetch.push((index, future))).is_some();
            bytes += 1 + events.add(event, &mut lines, on_value);
        }
        let is_empty = bytes == 0 || (!to_fetch.is_empty() && events.is_empty());
        if !is_empty && sender.send(Ok(events)).await.is_err() {
            return;
        }
        // While values come faster than they are fetched, events stay unread, which pauses the tasks.
        for (index, future) in to_fetch {
            while fetches.try_join_next().is_some() {}
            owner.wait_for_fetches().await;
            drop(sender.reserve().await);
            fetches.spawn(fetch(id, index, future, sender.clone()));
            tokio::task::yield_now().await;
        }
    }
}

async fn fetch(id: u64, index: u64, future: Future, sender: Sender) {
    let mut events = Events { id, ..Events::default() };
    match future.open().await {
        Ok(data) => (events.indexes, events.values) = (vec![index], vec![Value::One(Pickle(data))]),
        Err((failure, value)) => events.add_failure(index, failure, value, Origin::default()),
    }
    drop(future);
    _ = sender.send(Ok(events)).await;
}
