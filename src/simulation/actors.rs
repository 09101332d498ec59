//! Actors beside other work under random faults. Each call must end once, start at most once and in order, and say
//! truly whether it may have started.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use itertools::Itertools;

use super::{World, faults::Trial, ms, owners::Work, resources};
use crate::{
    client::CallEvent,
    fuzz::for_each_seed,
    model::{
        ActorId, ActorRequest, ActorSpec, FailureKind, Form, Gang, HandleId, JobId, JobSpec, MethodCall, Payloads,
        Strategy, limits,
        records::{ActorPhase, Key, Record, StopMode},
    },
    scheduler::Commit,
    wire::api,
};

/// What a call does, which is its payload.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub handle: HandleId,
    pub number: u64,
    pub millis: u64,
    pub items: u64,
    /// Each item and the result get this many more bytes.
    pub padding: u64,
}

impl Default for Request {
    fn default() -> Self {
        Self { handle: JobId(0), number: 0, millis: 0, items: 0, padding: 0 }
    }
}

impl Request {
    fn payload(self) -> Bytes {
        [self.handle.0, self.number, self.millis, self.items, self.padding].map(u64::to_le_bytes).concat().into()
    }

    /// A pool's calls have the payloads of tasks instead.
    pub fn from_payload(payload: &[u8]) -> Option<Self> {
        let numbers = payload.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
        let [handle, number, millis, items, padding] = numbers.collect_array()?;
        Some(Self { handle: JobId(handle), number, millis, items, padding })
    }
}

/// A handle, as its caller sees it.
pub struct Caller {
    actor: ActorId,
    members: u32,
    calls: Vec<Call>,
}

struct Call {
    request: Request,
    ranks: BTreeSet<u32>,
    items: u64,
    /// Its failure or none, once it has ended.
    outcome: Option<Option<FailureKind>>,
}

impl Caller {
    /// Returns the stream and the bytes to consume, for an item.
    pub fn take(&mut self, event: CallEvent) -> Option<(u64, u64)> {
        match event {
            CallEvent::Item { call: number, value } => {
                let call = &mut self.calls[number as usize];
                assert_eq!(
                    (&value[..8], call.outcome),
                    (&call.items.to_le_bytes()[..], None),
                    "an item is out of order"
                );
                call.items += 1;
                return Some((number, value.len() as u64 + limits::ITEM_OVERHEAD_BYTES));
            }
            CallEvent::Finished(reply) => {
                let call = &mut self.calls[reply.call as usize];
                if reply.failure.is_none() {
                    let value = [&call.request.payload()[..], &vec![0; call.request.padding as usize]].concat();
                    assert!(
                        reply.values == vec![value; call.ranks.len()],
                        "a call got another's reply, or a part of its own"
                    );
                    assert_eq!(call.items, call.request.items, "a stream lost items");
                }
                assert!(call.outcome.replace(reply.failure.map(|it| it.kind)).is_none(), "a call ended twice");
            }
            CallEvent::Output { .. } | CallEvent::NotCancelled(_) | CallEvent::Waiting(_) | CallEvent::Ready => {}
        }
        None
    }
}

struct ActorTrial {
    trial: Trial,
    /// The actors whose creation is not durable yet, with the server and the commit.
    promised: Vec<(u64, Commit, ActorId, Form)>,
    actors: Vec<(ActorId, Form)>,
}

impl ActorTrial {
    fn create(&mut self) {
        let trial = &mut self.trial;
        let is_rough = !trial.is_gentle;
        let mut spec = ActorSpec::new("work", if is_rough && trial.world.random.u8(..12) == 0 { "fail" } else { "" });
        spec.job.group = trial.pick(&trial.groups.clone()).filter(|_| trial.world.random.u8(..3) == 0);
        // Outside a group an actor takes no CPU, or a task that needs a whole node could wait for ever.
        let need = if spec.job.group.is_some() { "CPU=0.25" } else { "seat=1" };
        spec.job.resources = resources(&format!("{need},GPU={}", trial.pick(&[0.0, 0.05]).unwrap()));
        spec.restarts = trial.pick(&[0, 2, 9]).unwrap();
        spec.idle_timeout = (is_rough && trial.world.random.u8(..8) == 0).then_some(ms(100));
        match trial.world.random.u8(..4) {
            0 => spec.pool_size = Some(3),
            1 => spec.job.gang = Some(Gang { size: 3, strategy: Strategy::Spread }),
            2 => spec.concurrency = 4,
            _ => {}
        }
        let owner = trial.some_owner();
        let owner = trial.world.random.bool().then_some(trial.world.owners[owner].id);
        let form = spec.form();
        if let Ok((_, actor)) = trial.world.scheduler().create_or_get_actor(ActorRequest { owner, ..spec.into() }) {
            let server = trial.world.servers.last().unwrap();
            self.promised.push((server.id, server.scheduler.effects.latest_commit(), actor.record.id, form));
        }
    }

    fn call(&mut self, actor: ActorId, form: Form) {
        let at = self.trial.some_owner();
        let world = &mut self.trial.world;
        if let Form::Pool(_) = form {
            let spec = JobSpec { retries: world.random.choice([0, 3]).unwrap(), ..JobSpec::method(actor, "run") };
            let job = world.open(at, Arc::new(api::JobSpec::from(&spec).try_into().unwrap()));
            return world.submit(at, job, (0..40).map(|index| Work::lasting(if index % 13 == 12 { 60 } else { 0 })));
        }
        let new = JobId(world.next_id());
        let owner = &mut world.owners[at];
        let handle = owner.callers.iter().find(|(_, caller)| caller.actor == actor).map_or(new, |(id, _)| *id);
        if handle == new {
            owner.state.open_handle(new, actor);
        }
        owner.callers.entry(handle).or_insert(Caller { actor, members: form.size(), calls: Vec::new() });
        (0..world.random.usize(1..12)).for_each(|_| self.add_call(at, handle));
    }

    /// Has each handle without an unfinished call make one, as a caller does that waits for each reply.
    fn call_one_at_a_time(&mut self) {
        for at in 0..self.trial.world.owners.len() {
            let callers = self.trial.world.owners[at].callers.iter();
            let is_idle =
                |caller: &Caller| caller.members == 1 && caller.calls.iter().all(|call| call.outcome.is_some());
            for handle in callers.filter(|(_, caller)| is_idle(caller)).map(|(id, _)| *id).collect_vec() {
                self.add_call(at, handle);
            }
        }
    }

    fn add_call(&mut self, at: usize, handle: HandleId) {
        let World { owners, random, .. } = &mut self.trial.world;
        let caller = owners[at].callers.get_mut(&handle).unwrap();
        let is_stream = random.u8(..12) == 0;
        let request = Request {
            handle,
            number: caller.calls.len() as u64,
            millis: random.choice([0, 0, 0, 0, 1, 5, 40]).unwrap(),
            items: if is_stream { 20 } else { 0 },
            padding: if is_stream || random.u8(..20) == 0 { 70_000 } else { 0 },
        };
        let (rank, all) = (random.u32(..caller.members), (0..caller.members).collect());
        let (payloads, ranks) = match random.u8(..if is_stream { 1 } else { 4 }) {
            0 => (Payloads::Rank(rank, request.payload()), [rank].into()),
            1 => (Payloads::Each(vec![request.payload(); caller.members as usize]), all),
            _ => (Payloads::All(request.payload()), all),
        };
        caller.calls.push(Call { request, ranks, items: 0, outcome: None });
        self.trial.world.submit_call(at, handle, MethodCall { method: "run".into(), payloads, is_stream });
    }

    fn break_direct_connection(&mut self) {
        let world = &mut self.trial.world;
        match (world.random.choice(world.direct.keys().copied()), world.random.bool()) {
            (Some(handle), true) => world.silence_direct_connection(handle),
            (Some(handle), false) => world.close_direct_connection(handle),
            (None, _) => {}
        }
    }

    fn disturb(&mut self, actor: ActorId) {
        let at = self.trial.some_owner();
        let world = &mut self.trial.world;
        let owner = &mut world.owners[at];
        let handle = world.random.choice(owner.callers.keys().copied().collect_vec());
        match (world.random.u8(..10), handle) {
            (0..3, Some(handle)) => {
                for number in (0..owner.callers[&handle].calls.len() as u64).rev().step_by(2).take(4) {
                    owner.state.handles.change(handle, |it| it.cancel(number));
                }
            }
            (3, Some(handle)) => {
                owner.state.close_handle(handle);
                owner.callers.remove(&handle);
            }
            (stop @ (4 | 5), _) if !world.servers.is_empty() => {
                _ = world
                    .scheduler()
                    .remove_actor(&actor.into(), if stop == 4 { StopMode::Close } else { StopMode::Kill });
            }
            _ => {
                let members = world.nodes.iter_mut().flat_map(|node| &mut node.members);
                if let Some(process) = world.random.choice(members.filter(|it| it.actor == actor).collect_vec()) {
                    process.is_dead = true;
                }
            }
        }
    }

    fn step(&mut self) {
        let actor = self.trial.pick(&self.actors);
        match (self.trial.world.random.u8(..100), actor) {
            (0..4, _) if self.actors.len() < 8 && !self.trial.world.servers.is_empty() => self.create(),
            (4..20, Some((actor, form))) => self.call(actor, form),
            (20..24, Some((actor, _))) if !self.trial.is_gentle => self.disturb(actor),
            (24, _) => self.break_direct_connection(),
            (50.., _) => self.call_one_at_a_time(),
            _ => {}
        }
        self.trial.storm_step();
        let world = &self.trial.world;
        // A real leader stops before its successor starts, so none can be asked about an actor that is newer than it.
        let is_known = |server, commit| world.is_durable(server, commit) && world.servers[0].id == server;
        let durable = self.promised.extract_if(.., |(server, commit, ..)| is_known(*server, *commit));
        self.actors.extend(durable.map(|(.., actor, form)| (actor, form)));
    }

    fn heal(&mut self) {
        self.trial.stop_faults();
        self.trial.run_until("a call has no end", |trial| trial.world.have_calls_ended() && trial.is_finished());
        let world = &mut self.trial.world;
        world.check_calls(self.trial.is_gentle);
        for actor in world.leader().actors(None, 0, 0).items {
            assert!(
                !self.trial.is_gentle || actor.record.restarts == 0,
                "an actor lost its state to a server or a stream"
            );
            world.scheduler().remove_actor(&actor.record.id.into(), StopMode::Close).unwrap();
        }
        self.trial.heal();
        self.trial.run_until("an actor stays stored", |trial| {
            trial.world.store.iter().all(|(key, record)| match record {
                Record::Actor(actor) => actor.phase == ActorPhase::Ended,
                _ => !matches!(key, Key::ActorContext(..)),
            })
        });
    }
}

impl World {
    /// Calls one object from the first owner.
    pub(super) fn call(&mut self, actor: ActorId, padding: u64) {
        let (owner, handle) = (&mut self.owners[0], JobId(actor.0));
        if !owner.callers.contains_key(&handle) {
            owner.state.open_handle(handle, actor);
        }
        let calls = &mut owner.callers.entry(handle).or_insert(Caller { actor, members: 1, calls: Vec::new() }).calls;
        let request = Request { handle, number: calls.len() as u64, padding, ..Request::default() };
        calls.push(Call { request, ranks: [0].into(), items: 0, outcome: None });
        self.submit_call(0, handle, MethodCall::new("run", request.payload()));
    }

    pub(super) fn have_calls_ended(&self) -> bool {
        let callers = self.owners.iter().filter(|it| !it.has_ended()).flat_map(|it| it.callers.values());
        callers.flat_map(|caller| &caller.calls).all(|call| call.outcome.is_some())
    }

    pub(super) fn check_calls(&self, must_succeed: bool) {
        let callers: BTreeMap<_, _> = self.owners.iter().flat_map(|owner| &owner.callers).collect();
        for Call { request, ranks, outcome, .. } in callers.values().flat_map(|caller| &caller.calls) {
            let started = self.call_starts.get(&(request.handle, request.number)).cloned().unwrap_or_default();
            let is_right = match outcome {
                Some(None) => started == *ranks,
                None => started.is_subset(ranks),
                Some(Some(_)) if must_succeed => false,
                Some(Some(FailureKind::Crashed | FailureKind::NodeLost | FailureKind::Preempted)) => {
                    started.is_subset(ranks)
                }
                Some(Some(FailureKind::Cancelled)) => started.is_empty() || request.items > 0,
                Some(Some(FailureKind::ActorEnded)) => started.is_empty(),
                Some(Some(_)) => false,
            };
            assert!(is_right, "{request:?} ended as {outcome:?}, and started on {started:?} of {ranks:?}");
        }
    }
}

#[test]
fn every_call_ends_once_and_starts_at_most_once_whatever_fails() {
    for_each_seed(400, |seed| {
        let mut trial = ActorTrial { trial: Trial::new(seed), promised: Vec::new(), actors: Vec::new() };
        (0..400).for_each(|_| trial.step());
        trial.heal();
    });
}
