//! A handle to one object or a gang. Its events reach Python as those of a job do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use billet::{
    ActorHandle, CallEvent, MethodCall, Owner,
    client::{CallSubmitter, Lines, Reply},
    model::{Channel, Payloads, ValueRef},
};
use bytes::Bytes;
use futures_util::{FutureExt, future::try_join_all};
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyList};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    conversions::exception,
    events::{BATCH_BYTES, Events, Origin, Sender, Value, print, reason},
    handoff::ResultHandoff,
    input::Input,
    pickles::{Pickle, shared},
    waiting::runtime,
};

#[pyclass(frozen, module = "billet._native")]
pub struct Calls {
    #[pyo3(get)]
    id: u64,
    submitter: CallSubmitter,
    handoff: Arc<ResultHandoff<Vec<Bytes>>>,
    reader: AbortOnDropHandle<()>,
}

impl Calls {
    pub fn new(owner: Owner, handle: ActorHandle, sender: Sender) -> PyResult<Self> {
        let submitter = handle.submitter();
        let handoff = Arc::<ResultHandoff<_>>::default();
        let reader = Reader {
            owner,
            submitter: submitter.clone(),
            handoff: handoff.clone(),
            lines: Default::default(),
            printing: BTreeSet::new(),
        };
        let reader = AbortOnDropHandle::new(runtime()?.spawn(reader.forward(handle, sender)));
        Ok(Self { id: submitter.id().0, submitter, handoff, reader })
    }

    fn add(&self, call: MethodCall, inputs: Option<Inputs>) -> PyResult<u64> {
        let Some(inputs) = inputs else { return self.submitter.submit(call).map_err(exception) };
        let inputs: Vec<_> = inputs.iter().map(|inputs| Input::futures(inputs)).collect();
        self.submitter.submit_with_inputs(call, &inputs).map_err(exception)
    }
}

fn value_of(values: Vec<impl Into<Pickle>>) -> Value {
    let mut values: Vec<_> = values.into_iter().map(Into::into).collect();
    if values.len() == 1 { Value::One(values.remove(0)) } else { Value::Ranks(values) }
}

fn payloads_for(rank: Option<u32>, payload: PyBackedBytes) -> Payloads {
    if let Some(rank) = rank { Payloads::Rank(rank, shared(payload)) } else { Payloads::All(shared(payload)) }
}

/// The inputs of each payload.
type Inputs = Vec<Vec<Py<Input>>>;

#[pymethods]
impl Calls {
    /// Calls one rank, or with `None` every member.
    fn submit(
        &self,
        method: String,
        payload: PyBackedBytes,
        rank: Option<u32>,
        is_stream: bool,
        inputs: Option<Inputs>,
    ) -> PyResult<u64> {
        self.add(MethodCall { method, payloads: payloads_for(rank, payload), is_stream }, inputs)
    }

    fn submit_each(&self, method: String, payloads: Vec<PyBackedBytes>, inputs: Option<Inputs>) -> PyResult<u64> {
        let payloads = Payloads::Each(payloads.into_iter().map(shared).collect());
        self.add(MethodCall { method, payloads, is_stream: false }, inputs)
    }

    /// Returns `None` if the reply is on its way to Python. Otherwise a large one comes as empty bytes.
    fn pass_on(&self, call: u64) -> Option<Input> {
        self.submitter.future(call).map(Input::new)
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
    owner: Owner,
    submitter: CallSubmitter,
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
            let mut bytes = self.add(first, &mut events).await;
            while bytes < BATCH_BYTES
                && let Some(Ok(event)) = handle.next_held().now_or_never()
            {
                bytes += self.add(event, &mut events).await;
            }
            if bytes > 0 && sender.send(Ok(events)).await.is_err() {
                return;
            }
        }
    }

    /// Returns how many bytes the event adds. Values are fetched here, so that events keep their order.
    async fn add(&mut self, event: CallEvent, events: &mut Events) -> usize {
        let weight = event.weight();
        match event {
            CallEvent::Finished(Reply { call, mut values, failure, failed_rank, failed_on }) => {
                let has_printed = self.finish_lines(call, events);
                let has_values = values.iter().any(|value| ValueRef::decode(value).is_some());
                if self.handoff.offer(call, (failure.is_none() && !has_printed && !has_values).then_some(&mut values)) {
                    return 0;
                }
                let outcome = match failure {
                    Some(failure) => Err((failure, values.pop().unwrap_or_default())),
                    None if has_values => {
                        let fetched = try_join_all(values.iter().map(|value| self.owner.open_value(value))).await;
                        fetched.map(value_of).map_err(|failure| (failure, Bytes::new()))
                    }
                    None => Ok(value_of(values)),
                };
                match outcome {
                    Ok(value) => {
                        events.indexes.push(call);
                        events.values.push(value);
                    }
                    Err((failure, value)) => {
                        let (node, attempt) = failed_on.unwrap_or_default();
                        events.add_failure(call, failure, value, Origin { node, attempt, rank: failed_rank });
                    }
                }
            }
            CallEvent::Item { call, value } => match (self.owner.open_value(&value).await, events.items.last_mut()) {
                (Ok(item), Some((last, items))) if *last == call => items.push(item.into()),
                (Ok(item), _) => events.items.push((call, vec![item.into()])),
                (Err(failure), _) => {
                    self.submitter.cancel(call);
                    events.add_failure(call, failure, Bytes::new(), Origin::default());
                    // This closes the batch, so that no later item comes before the failure.
                    return BATCH_BYTES;
                }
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
