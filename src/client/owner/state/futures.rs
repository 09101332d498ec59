//! Connects the graph of futures to the owner's jobs and handles.
//!
//! The server takes a job's tasks only in the order of their indexes. So a task that is sent late, because it waited
//! for inputs or runs again, goes in a *stand-in*: a second job with the same spec, whose events are passed to the first.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Poll, Waker},
};

use bytes::Bytes;

use super::OwnerState;
use crate::{
    client::owner::{
        followed_calls::Interest,
        graph::{Action, FutureId, Recipe, Slot, TaskRecipe},
        open_job::{Event, OpenJob},
    },
    model::{
        Arguments, Error, Failed, Failure, HandleId, JobId, JobSpec, MethodCall, OutputChunk, Result, TaskResult,
        ValueId, ValueRef, keeping, limits, messages::ReportBody,
    },
};

/// Makes a value in the owner's own store, and returns its reference.
pub type Put = Box<dyn Fn(&[&[u8]]) -> Result<Bytes, Failure> + Send>;

impl OwnerState {
    /// Lets the graph act on what has happened. Every change that concerns it ends with this.
    pub(super) fn advance_futures(&mut self) {
        self.advance_futures_with(None);
    }

    /// The task of `new` has just been given its index, and may still be sent under it.
    fn advance_futures_with(&mut self, new: Option<(FutureId, Slot)>) {
        loop {
            if let Some(action) = self.graph.next_action() {
                self.carry_out(action, new);
            } else if let Some((slot, result, task)) = self.ended.pop_front() {
                if result.stored().is_some() && self.jobs.contains_key(&slot.0) && !self.stand_ins.is_stand_in(slot.0) {
                    self.graph.follow(slot);
                }
                self.graph.finish(slot, result, task);
                self.close_stand_in_if_done(slot.0);
            } else if let Some((slot, result)) = self.handles.next_ended() {
                self.graph.finish(slot, result, None);
            } else {
                return;
            }
        }
    }

    fn carry_out(&mut self, action: Action, new: Option<(FutureId, Slot)>) {
        match action {
            Action::Send { future, job, spec, payload } => match self.store_if_large(payload) {
                Ok(payload) => {
                    let own = new.filter(|(id, _)| *id == future).map(|(_, slot)| slot);
                    let slot = own.unwrap_or_else(|| self.reserve_in_stand_in(job, spec));
                    self.graph.note_sent(future, slot);
                    self.queue(slot.0, |job| job.submit_reserved(slot.1, payload));
                }
                Err(failure) => self.graph.resolve(future, TaskResult::failed(failure, Bytes::new())),
            },
            Action::Release((id, number), inputs) => {
                let Some(Some(held)) = self.handles.change(id, |handle| handle.held_arguments(number, inputs)) else {
                    return;
                };
                let payloads = held.iter().map(|arguments| self.store_if_large(arguments.encode())).collect();
                self.handles.change(id, |handle| match payloads {
                    Ok(payloads) => handle.release(number, payloads),
                    Err(failure) => handle.fail_with(number, failure, Bytes::new()),
                });
            }
            Action::Report((id, number), result) if self.handles.contains(id) => {
                if let Some(failure) = result.failure().cloned() {
                    self.handles.change(id, |handle| handle.fail_with(number, failure, result.value));
                }
            }
            Action::Report((id, index), result) => {
                self.change(id, |job, _| job.add_result(TaskResult { index, ..result }));
            }
        }
    }

    /// Many small inputs can add up to more than should pass through the server.
    fn store_if_large(&self, payload: Bytes) -> Result<Bytes, Failure> {
        match &self.put {
            Some(put) if payload.len() > limits::FRAME_BYTES && Arguments::decode(&payload).is_some() => {
                put(&[&payload]).map(|reference| keeping(self.needs.add(reference), vec![payload]))
            }
            _ => Ok(payload),
        }
    }

    fn reserve_in_stand_in(&mut self, job: JobId, spec: Arc<JobSpec>) -> Slot {
        let id = self.stand_ins.get_or_add(job);
        (id, self.jobs.entry(id).or_insert_with(|| OpenJob::new(id, spec)).reserve())
    }

    /// A stand-in stays open while its job does, so that its context travels once.
    pub(super) fn close_stand_in_if_done(&mut self, id: JobId) {
        let is_orphan = self.stand_ins.job_of(id).is_some_and(|job| !self.jobs.contains_key(&job));
        if is_orphan && self.jobs[&id].is_idle() {
            self.stand_ins.remove(id);
            self.close_job(id);
        }
    }

    /// Passes a stand-in's output and waiting reasons on to its job.
    pub(super) fn pass_on_events(&mut self, id: JobId) {
        let Some(job) = self.stand_ins.job_of(id) else { return };
        let mut events = VecDeque::new();
        self.take_events(id, &mut events);
        for event in events {
            let event = match event {
                Event::Output(chunk) => match self.graph.known_as((id, chunk.index)) {
                    Some((_, index)) => Event::Output(OutputChunk { index, ..chunk }),
                    None => continue,
                },
                other => other,
            };
            self.change(job, |job, _| job.add_event(event));
        }
    }

    /// Notes that the values which a report refers to are needed, before it is acknowledged.
    pub(super) fn need_values(&self, body: &mut ReportBody) {
        let (ReportBody::Results(results) | ReportBody::Items(results)) = body else { return };
        if results.iter().any(|result| result.stored().is_some()) {
            for result in Arc::make_mut(results).iter_mut().filter(|result| result.stored().is_some()) {
                // The reference is copied, so that the frame that it came in is not kept.
                result.value = self.needs.add(Bytes::copy_from_slice(&result.value));
            }
        }
    }

    /// Adds a task that runs once its inputs are ready. Returns its index, or `None` if the job is closed.
    pub fn submit_with_inputs(&mut self, job: JobId, payload: Bytes, inputs: Vec<FutureId>) -> Option<u64> {
        self.add_task(job, payload, inputs, Interest::Event).map(|(index, _)| index)
    }

    /// Like `submit_with_inputs`, but returns the task's future with one user, and the job gets no event.
    pub fn spawn(&mut self, job: JobId, payload: Bytes, inputs: Vec<FutureId>) -> Result<FutureId> {
        let open = self.jobs.get(&job).ok_or_else(|| Error::invalid("the job has been dropped"))?;
        if !open.takes_inputs() {
            return Err(Error::invalid(
                "only the tasks of a handler or a pool have futures, and not commands or gangs",
            ));
        }
        Ok(self.add_task(job, payload, inputs, Interest::Future).expect("the job is open").1)
    }

    fn add_task(
        &mut self,
        job: JobId,
        payload: Bytes,
        inputs: Vec<FutureId>,
        interest: Interest,
    ) -> Option<(u64, FutureId)> {
        let open = self.jobs.get_mut(&job)?;
        let (slot, is_cancelled) = ((job, open.reserve()), open.is_cancelled());
        let task = TaskRecipe { takes_inputs: true, ..open.recipe(payload) };
        let future = self.graph.submit(slot, Recipe { inputs, task: Some(task) }, interest == Interest::Event);
        if interest == Interest::Future {
            self.graph.add_user(future);
        }
        if is_cancelled {
            self.graph.abandon(slot);
        }
        self.advance_futures_with(Some((future, slot)));
        Some((slot.1, future))
    }

    /// Adds a call that is sent once its inputs are ready, with a list of them for each payload. Later calls wait behind
    /// it. Returns its number, or `None` if the handle is closed.
    pub fn call_with_inputs(&mut self, id: HandleId, call: MethodCall, inputs: Vec<Vec<FutureId>>) -> Option<u64> {
        let number = self.add_call(id, call, inputs, Interest::Event)?.0;
        self.advance_futures();
        Some(number)
    }

    /// Like `call_with_inputs`, but returns the call's future with one user, and the handle gets no event.
    pub fn spawn_call(&mut self, id: HandleId, call: MethodCall, inputs: Vec<FutureId>) -> Result<FutureId> {
        let added = self.add_call(id, call, vec![inputs], Interest::Future);
        let (_, future) = added.ok_or_else(|| Error::invalid("the handle has been dropped"))?;
        self.graph.add_user(future);
        self.advance_futures();
        Ok(future)
    }

    fn add_call(
        &mut self,
        id: HandleId,
        call: MethodCall,
        inputs: Vec<Vec<FutureId>>,
        interest: Interest,
    ) -> Option<(u64, FutureId)> {
        let counts = inputs.iter().map(Vec::len).collect();
        let number = self.handles.change(id, |handle| handle.hold(call, counts, interest))?;
        Some((number, self.graph.submit((id, number), Recipe { inputs: inputs.concat(), task: None }, true)))
    }

    /// Returns the future of an unfinished task or call, with one more user. For a task whose result is a value, the
    /// first caller still gets it afterwards.
    pub fn future_of(&mut self, slot @ (id, index): Slot) -> Option<FutureId> {
        let is_unfinished = match self.jobs.get_mut(&id) {
            Some(job) => job.follow(index),
            None => self.handles.change(id, |handle| handle.pass_on(index))?,
        };
        if is_unfinished {
            self.graph.follow(slot);
        }
        self.graph.take_future(slot)
    }

    /// Returns a future with one user, which `resolve` settles.
    pub fn promise(&mut self, is_argument: bool) -> FutureId {
        self.graph.promise(is_argument)
    }

    pub fn resolve(&mut self, id: FutureId, outcome: Result<Bytes, Failed>) {
        let result = match outcome {
            Ok(value) => TaskResult { index: 0, value, detail: None },
            Err((failure, value)) => TaskResult::failed(failure, value),
        };
        self.graph.resolve(id, result);
        self.advance_futures();
    }

    /// The size of the large arguments of unfinished tasks and calls.
    pub fn argument_bytes(&self) -> usize {
        self.graph.argument_bytes()
    }

    pub fn add_user(&mut self, id: FutureId) {
        self.graph.add_user(id);
    }

    pub fn remove_user(&mut self, id: FutureId) {
        self.graph.remove_user(id);
        self.advance_futures();
    }

    /// Returns the future's data or its reference. A value that is known to be lost is made again first.
    pub fn poll_future(&mut self, id: FutureId, reader: &Waker) -> Poll<Result<Bytes, Failed>> {
        let outcome = self.graph.poll(id, reader);
        self.advance_futures();
        outcome
    }

    pub fn wake_readers_of_futures(&mut self) {
        self.graph.wake_readers();
    }

    pub fn lose_value(&mut self, id: ValueId, why: impl FnOnce(ValueRef) -> Failure) {
        self.graph.lose(id, why);
    }

    /// Ends the futures of a job or a handle that is being closed.
    pub(super) fn abandon_futures(&mut self, id: JobId) {
        for index in self.graph.indexes_of(id) {
            if let Some((job, index)) = self.graph.sent_as((id, index)).filter(|(job, _)| *job != id) {
                self.cancel_sent(job, index);
            }
            self.graph.abandon((id, index));
        }
    }
}
