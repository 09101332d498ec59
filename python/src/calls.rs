//! A handle to one object or a gang. Its events reach Python as those of a job do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use billet::{
    ActorHandle, CallEvent, MethodCall,
    client::{CallSubmitter, Lines, Reply},
    model::{Channel, Payloads},
};
use bytes::Bytes;
use futures_util::FutureExt;
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyList};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    conversions::{exception, failure_name},
    events::{BATCH_BYTES, Events, Value, print, reason},
    handoff::ResultHandoff,
    pickles::{Pickle, shared},
    waiting::runtime,
};

type Sender = mpsc::Sender<Result<Events, billet::Error>>;

#[pyclass(frozen, module = "billet._native")]
pub struct Calls {
    #[pyo3(get)]
    id: u64,
    submitter: CallSubmitter,
    handoff: Arc<ResultHandoff<Vec<Bytes>>>,
    reader: AbortOnDropHandle<()>,
}

impl Calls {
    pub fn new(handle: ActorHandle, sender: Sender) -> PyResult<Self> {
        let submitter = handle.submitter();
        let handoff = Arc::<ResultHandoff<_>>::default();
        let reader = Reader { handoff: handoff.clone(), lines: Default::default(), printing: BTreeSet::new() };
        let reader = AbortOnDropHandle::new(runtime()?.spawn(reader.forward(handle, sender)));
        Ok(Self { id: submitter.id().0, submitter, handoff, reader })
    }
}

fn value_of(mut values: Vec<Bytes>) -> Value {
    match values.len() {
        1 => Value::One(Pickle(values.remove(0))),
        _ => Value::Ranks(values.into_iter().map(Pickle).collect()),
    }
}

#[pymethods]
impl Calls {
    /// Calls one rank, or with `None` every member.
    fn submit(&self, method: String, payload: PyBackedBytes, rank: Option<u32>, is_stream: bool) -> PyResult<u64> {
        let payload = shared(payload);
        let payloads = if let Some(rank) = rank { Payloads::Rank(rank, payload) } else { Payloads::All(payload) };
        self.submitter.submit(MethodCall { method, payloads, is_stream }).map_err(exception)
    }

    fn submit_each(&self, method: String, payloads: Vec<PyBackedBytes>) -> PyResult<u64> {
        let payloads = Payloads::Each(payloads.into_iter().map(shared).collect());
        self.submitter.submit(MethodCall { method, payloads, is_stream: false }).map_err(exception)
    }

    /// Appends the call's value to `values` if [`ResultHandoff::wait`] gets it.
    fn wait_briefly(&self, call: u64, values: &Bound<PyList>) -> PyResult<()> {
        values.py().detach(|| self.handoff.wait(call)).map_or(Ok(()), |ranks| values.append(value_of(ranks)))
    }

    fn cancel(&self, call: u64) {
        self.submitter.cancel(call);
    }

    fn consume(&self, call: u64, items: u64, bytes: u64) {
        self.submitter.consume(call, items, bytes);
    }

    /// Cancels the unfinished calls and stops their events.
    fn close(&self) {
        self.reader.abort();
    }
}

struct Reader {
    handoff: Arc<ResultHandoff<Vec<Bytes>>>,
    /// The unfinished lines of each rank, by call.
    lines: BTreeMap<u32, Lines>,
    /// The calls and ranks that have printed.
    printing: BTreeSet<(u64, u32)>,
}

impl Reader {
    /// Sends the handle's events to `sender` in batches until the owner ends. Dropping this future closes the handle.
    async fn forward(mut self, mut handle: ActorHandle, sender: Sender) {
        while let Ok(first) = handle.next_held().await {
            let mut events = Events { id: handle.id().0, ..Events::default() };
            let mut bytes = self.add(first, &mut events);
            while bytes < BATCH_BYTES
                && let Some(Ok(event)) = handle.next_held().now_or_never()
            {
                bytes += self.add(event, &mut events);
            }
            if bytes > 0 && sender.send(Ok(events)).await.is_err() {
                return;
            }
        }
    }

    /// Returns how many bytes the event adds.
    fn add(&mut self, event: CallEvent, events: &mut Events) -> usize {
        let weight = event.weight();
        match event {
            CallEvent::Finished(Reply { call, mut values, failure, failed_rank }) => {
                let has_printed = self.finish_lines(call, events);
                if self.handoff.offer(call, (failure.is_none() && !has_printed).then_some(&mut values)) {
                    return 0;
                }
                if let Some(failure) = failure {
                    let value = Pickle(values.pop().unwrap_or_default());
                    events.failures.push((call, failure_name(failure.kind), failure.message, value, failed_rank));
                } else {
                    events.indexes.push(call);
                    events.values.push(value_of(values));
                }
            }
            CallEvent::Item { call, value } => match events.items.last_mut() {
                Some((last, items)) if *last == call => items.push(Pickle(value)),
                _ => events.items.push((call, vec![Pickle(value)])),
            },
            CallEvent::Output { call, rank, channel, data } => {
                self.printing.insert((call, rank));
                events.prints.extend(print(channel, self.lines.entry(rank).or_default().add(call, 0, channel, &data)));
            }
            CallEvent::NotCancelled(call) => events.not_cancelled.push(call),
            CallEvent::Waiting(why) => events.waiting = Some(reason(why)),
            CallEvent::Ready => (events.waiting, events.is_ready) = (None, true),
        }
        weight
    }

    /// Returns whether the call has printed anything.
    fn finish_lines(&mut self, call: u64, events: &mut Events) -> bool {
        let mut has_printed = false;
        for (_, rank) in self.printing.extract_if((call, 0)..=(call, u32::MAX), |_| true) {
            has_printed = true;
            for channel in [Channel::Stdout, Channel::Stderr] {
                events.prints.extend(print(channel, self.lines.entry(rank).or_default().finish(call, 0, channel, &[])));
            }
        }
        has_printed
    }
}
