//! Owners: the real bookkeeping, with a reader that checks every event.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;

use super::{World, actors::Caller, job, streams::Stream, tasks::piece, value_stores::Store};
use crate::{
    client::{Event, owner::state::OwnerState},
    model::{
        JobId, JobSpec, Location, OwnerId, Parent, TaskResult, Time, limits,
        messages::{FromOwner, ToOwner},
    },
    wire::api,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behaviour {
    Succeed,
    Fail,
    Crash,
    /// Crashes half of the time.
    Flaky,
    Print(u8),
    /// Submits this many tasks, and waits for them.
    Parent(u8),
    /// Has a value of this many pieces.
    Return(u8),
    KillNode,
    /// Combines its inputs. With 1, the result is a value.
    Combine(u8),
}

/// What a task does, which is its payload.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub millis: u16,
    pub behaviour: Behaviour,
}

impl Work {
    pub fn lasting(millis: u16) -> Self {
        Self { millis, behaviour: Behaviour::Succeed }
    }

    pub fn times(self, count: usize) -> impl Iterator<Item = Self> + Clone {
        std::iter::repeat_n(self, count)
    }

    pub fn payload(self) -> Bytes {
        let (kind, count) = match self.behaviour {
            Behaviour::Succeed => (0, 0),
            Behaviour::Fail => (1, 0),
            Behaviour::Crash => (2, 0),
            Behaviour::Flaky => (3, 0),
            Behaviour::Print(count) => (4, count),
            Behaviour::Parent(count) => (5, count),
            Behaviour::Return(count) => (6, count),
            Behaviour::KillNode => (7, 0),
            Behaviour::Combine(count) => (8, count),
        };
        [self.millis.to_le_bytes(), [kind, count]].concat().into()
    }

    /// A gang's ranks have no payload, and find their work in the job's context.
    pub fn from_payload(payload: &[u8], context: &[u8]) -> Self {
        let &[low, high, kind, count] = (if payload.is_empty() { context } else { payload }) else {
            panic!("a task lost its payload")
        };
        let kinds = [
            Behaviour::Succeed,
            Behaviour::Fail,
            Behaviour::Crash,
            Behaviour::Flaky,
            Behaviour::Print(count),
            Behaviour::Parent(count),
            Behaviour::Return(count),
            Behaviour::KillNode,
            Behaviour::Combine(count),
        ];
        Self { millis: u16::from_le_bytes([low, high]), behaviour: kinds[usize::from(kind)] }
    }
}

#[derive(Default)]
pub struct Job {
    payloads: Vec<Bytes>,
    pub results: BTreeMap<u64, TaskResult>,
    output: BTreeMap<(u64, u64), Vec<u8>>,
    pub reasons: Vec<String>,
    pub avoided: Vec<String>,
}

impl Job {
    pub fn is_done(&self) -> bool {
        self.results.len() == self.payloads.len()
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Output(chunk) => {
                self.output.entry((chunk.index, chunk.run)).or_default().extend_from_slice(&chunk.data)
            }
            Event::Waiting(reason) => self.reasons.push(reason.message),
            Event::NodeAvoided(name) => self.avoided.push(name),
            Event::Finished(result) => {
                let payload = &self.payloads[result.index as usize];
                if result.failure().is_none() {
                    let work = (!payload.is_empty()).then(|| Work::from_payload(payload, &[]).behaviour);
                    let pieces = if let Some(Behaviour::Return(pieces)) = work { pieces } else { 0 };
                    let value = (0..pieces).map(piece).chain([payload.to_vec()]).collect::<Vec<_>>().concat();
                    assert!(result.value == value, "a task got another's result, or a part of its own");
                }
                if let (None, false) = (result.failure(), payload.is_empty())
                    && let Behaviour::Print(pieces @ 1..) = Work::from_payload(payload, &[]).behaviour
                {
                    let output = self.output.remove(&(result.index, result.detail.as_ref().unwrap().run));
                    assert!(
                        output == Some((0..pieces).map(piece).collect::<Vec<_>>().concat()),
                        "output was lost or repeated"
                    );
                }
                assert!(self.results.insert(result.index, result).is_none(), "a task has two final states");
            }
        }
    }
}

pub struct Owner {
    pub id: OwnerId,
    pub state: OwnerState,
    pub values: Store,
    pub stream: Option<Stream<FromOwner, ToOwner>>,
    pub jobs: BTreeMap<JobId, Job>,
    pub callers: BTreeMap<JobId, Caller>,
    pub is_dead: bool,
    pub is_child: bool,
    pub cut_off_until: Time,
    pub frozen_until: Time,
    pub is_reading: bool,
}

impl Owner {
    pub fn has_ended(&self) -> bool {
        self.is_dead || self.state.dismissal().is_some()
    }
}

impl World {
    pub(super) fn add_owner(&mut self, parent: Option<Parent>) -> usize {
        let (id, is_child) = (OwnerId(self.next_id()), parent.is_some());
        let state = OwnerState::new(id, parent);
        self.owners.push(Owner {
            id,
            state,
            values: Store::default(),
            stream: None,
            jobs: BTreeMap::new(),
            callers: BTreeMap::new(),
            is_dead: false,
            is_child,
            cut_off_until: Time::ZERO,
            frozen_until: Time::ZERO,
            is_reading: true,
        });
        self.owners.len() - 1
    }

    pub(super) fn open(&mut self, owner: usize, spec: Arc<JobSpec>) -> JobId {
        let (id, ranks) = (JobId(self.next_id()), spec.gang.map_or(0, |gang| gang.size as usize));
        self.owners[owner].state.open(id, spec);
        self.owners[owner].jobs.insert(id, Job { payloads: vec![Bytes::new(); ranks], ..Job::default() });
        id
    }

    pub(super) fn submit(&mut self, owner: usize, job: JobId, tasks: impl IntoIterator<Item = Work>) {
        let (Owner { state, jobs, .. }, payloads) =
            (&mut self.owners[owner], tasks.into_iter().map(Work::payload).collect::<Vec<_>>());
        jobs.get_mut(&job).unwrap().payloads.extend(payloads.clone());
        state.submit(job, payloads);
    }

    pub(super) fn spawn_children(&mut self, parent: Parent, spec: &JobSpec, count: u8) -> (usize, JobId) {
        let owner = self.add_owner(Some(parent));
        let job = self.open(
            owner,
            Arc::new(JobSpec { group: spec.group.filter(|_| spec.inherit_placement_group), ..job("CPU=1") }),
        );
        self.submit(owner, job, Work::lasting(2).times(count.into()));
        (owner, job)
    }

    pub(super) fn kill_owner(&mut self, at: usize) {
        self.cut_owner(at);
        self.owners[at].is_dead = true;
    }

    pub(super) fn cut_owner(&mut self, at: usize) {
        self.owners[at].state.disconnect();
        self.owners[at].values.disconnect();
        self.owners[at].stream = None;
    }

    pub(super) fn deliver_from_owner(&mut self, at: usize, server: u64) {
        let id = self.owners[at].id;
        let Some(stream) = self.owners[at].stream.as_mut().filter(|stream| stream.server == server) else { return };
        let Some(said) = stream.said.receive(self.now) else { return };
        stream.is_greeted = true;
        for message in said {
            self.trace_message::<api::FromOwner>(format_args!("{id} to server {server}"), &message);
            let scheduler = self.server(server).unwrap();
            match message {
                FromOwner::Hello(hello) if scheduler.owner_hello(hello.clone()).is_err() => {
                    return self.owners[at].stream = None;
                }
                message => scheduler.owner_message(id, message),
            }
        }
        self.server(server).unwrap().heard_from_owner(id);
    }

    pub(super) fn step_owner(&mut self, at: usize) {
        let (now, owner) = (self.now, &mut self.owners[at]);
        if owner.has_ended() || now < owner.frozen_until {
            return;
        }
        let Owner { id, state, values, stream, jobs, callers, is_reading, .. } = owner;
        for message in stream.as_mut().and_then(|stream| stream.told.receive(now)).into_iter().flatten() {
            match &message {
                ToOwner::Welcome(_) => values.welcome(Location::Owner(*id)),
                ToOwner::Values(message) => values.receive(message.clone()),
                _ => {}
            }
            state.receive(message);
        }
        for id in if *is_reading { state.take_jobs_with_events().collect() } else { Vec::new() } {
            state.handles.change(id, |handle| {
                let mut events = VecDeque::new();
                handle.take_events(&mut events);
                for (call, bytes) in events.into_iter().filter_map(|event| callers.get_mut(&id).unwrap().take(event)) {
                    handle.consume(call, bytes);
                }
            });
            let mut events = VecDeque::new();
            state.take_events(id, &mut events);
            for event in events {
                jobs.get_mut(&id).unwrap().take(event);
            }
        }
        if state.dismissal().is_some() {
            return *stream = None;
        }
        let server =
            stream.as_ref().filter(|stream| !stream.is_silent(state.heartbeat(), now)).map(|stream| stream.server);
        if server.is_none_or(|server| !self.has_server(server)) {
            self.cut_owner(at);
            if let Some(server) = self.some_server().filter(|_| now >= self.owners[at].cut_off_until) {
                self.owners[at].state.connect();
                self.owners[at].stream = Some(Stream::to(server, now));
            }
        }
        self.send_from_owner(at);
    }

    pub(super) fn send_from_owner(&mut self, at: usize) {
        let (arrival, Owner { state, values, stream, .. }) = (self.arrival(), &mut self.owners[at]);
        let Some(Stream { said, is_greeted, .. }) = stream else { return };
        let heartbeat = state.heartbeat().unwrap_or(limits::LONGEST_HEARTBEAT);
        let has_beaten = *is_greeted && said.beat(heartbeat, self.now, arrival);
        if state.has_urgent() || values.has_outgoing() || (has_beaten && self.heartbeats_carry_messages) {
            for mut message in state.take_outgoing() {
                // A real stream copies the payloads. The owner's own bytes keep values alive, wherever they are.
                if let FromOwner::Submit { tasks, .. } = &mut message {
                    tasks.iter_mut().for_each(|task| task.payload = Bytes::copy_from_slice(&task.payload));
                }
                if self.overtakes && matches!(message, FromOwner::Cancel { .. }) {
                    said.add_early(message.clone());
                }
                said.add([message]);
            }
            said.add(values.take_outgoing().into_iter().map(FromOwner::Values));
            said.send(arrival);
            state.check();
        }
    }
}
