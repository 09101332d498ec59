//! A job's events, gathered into batches that cost Python one call each.

use std::sync::Arc;

use billet::{
    Event, TaskResult,
    client::Lines,
    model::{Channel, WaitingKind, WaitingReason},
};
use bytes::Bytes;
use futures_util::FutureExt;
use pyo3::prelude::*;
use tokio::sync::mpsc;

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
/// The index, the kind, the message, the value, and the rank of a gang that has failed.
type Failure = (u64, &'static str, String, Pickle, Option<u32>);

pub fn reason(reason: WaitingReason) -> Reason {
    let is_own_doing = reason.holders.iter().any(|holder| holder.callers_own);
    (reason.kind == WaitingKind::Infeasible || is_own_doing, reason.message)
}

pub fn print(channel: Channel, text: Vec<u8>) -> Option<Print> {
    (!text.is_empty()).then(|| (channel == Channel::Stderr, String::from_utf8_lossy(&text).into_owned()))
}

impl Events {
    /// Returns how many bytes the event adds.
    fn add(&mut self, event: Event, lines: &mut Lines) -> usize {
        let Self { prints, waiting, failures, indexes, values, .. } = self;
        match event {
            Event::Finished(result) => {
                let weight = result.weight();
                let TaskResult { index, value, detail } = result;
                let failure = detail.map(Arc::unwrap_or_clone).and_then(|detail| {
                    for (channel, end) in [(Channel::Stdout, &detail.stdout), (Channel::Stderr, &detail.stderr)] {
                        prints.extend(print(channel, lines.finish(index, detail.run, channel, end)));
                    }
                    detail.failure
                });
                // An earlier attempt may have left a line open, although the last one printed nothing.
                for channel in [Channel::Stdout, Channel::Stderr] {
                    prints.extend(print(channel, lines.finish(index, 0, channel, &[])));
                }
                match failure {
                    Some(failure) => {
                        failures.push((index, failure_name(failure.kind), failure.message, Pickle(value), None))
                    }
                    None => {
                        indexes.push(index);
                        values.push(Value::One(Pickle(value)));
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
                let note =
                    format!("billet: node {name} gets no more of a function that fails there and not elsewhere\n");
                prints.push((true, note));
            }
        }
        0
    }
}

/// Sends the job's events to `sender` in batches until the owner ends. Dropping this future closes the job.
pub async fn forward(
    mut job: billet::Job,
    handoff: Arc<ResultHandoff<Bytes>>,
    sender: mpsc::Sender<Result<Events, billet::Error>>,
) {
    let mut lines = Lines::default();
    while let Ok(first) = job.next().await {
        let mut events = Events { id: job.id().0, ..Events::default() };
        let mut bytes = 0;
        let ready = std::iter::once(first).chain(std::iter::from_fn(|| job.next().now_or_never()?.ok()));
        let mut left = ready.filter_map(|event| match event {
            Event::Finished(mut result) => {
                let is_taken = handoff.offer(result.index, result.detail.is_none().then_some(&mut result.value));
                (!is_taken).then_some(Event::Finished(result))
            }
            other => Some(other),
        });
        while bytes < BATCH_BYTES
            && let Some(event) = left.next()
        {
            bytes += 1 + events.add(event, &mut lines);
        }
        if bytes > 0 && sender.send(Ok(events)).await.is_err() {
            return;
        }
    }
}
