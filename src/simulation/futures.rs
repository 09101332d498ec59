//! Futures and values: results are right through losses, and every value is freed in the end.

use std::{
    sync::Arc,
    task::{Poll, Waker},
};

use bytes::Bytes;
use itertools::Itertools;

use super::{
    World,
    faults::Trial,
    job, ms,
    owners::{Behaviour, Work},
};
use crate::{
    client::owner::graph::FutureId,
    fuzz::for_each_seed,
    model::{Failure, FailureKind, JobId, JobSpec, ValueRef},
};

/// A future, with the result that it must have.
#[derive(Clone, Copy)]
struct Expected {
    owner: usize,
    id: FutureId,
    number: u64,
}

/// What a task makes of its inputs. Their order matters.
pub fn combine(inputs: impl IntoIterator<Item = u64>) -> u64 {
    inputs.into_iter().fold(1, |sum: u64, input| sum.wrapping_mul(31).wrapping_add(input))
}

impl World {
    fn spawn(&mut self, owner: usize, job: JobId, is_large: bool, inputs: &[Expected]) -> Expected {
        self.has_values = true;
        let payload = Work { millis: self.random.u16(..4), behaviour: Behaviour::Combine(is_large.into()) }.payload();
        let id = self.owners[owner].state.spawn(job, payload, inputs.iter().map(|it| it.id).collect()).unwrap();
        Expected { owner, id, number: combine(inputs.iter().map(|it| it.number)) }
    }

    fn put(&mut self, owner: usize) -> Option<Expected> {
        self.has_values = true;
        let number = self.next_id();
        let reference = self.owners[owner].values.put(number, number)?;
        let state = &mut self.owners[owner].state;
        let id = state.promise(false);
        state.resolve(id, Ok(state.needs.add(reference)));
        Some(Expected { owner, id, number })
    }

    fn poll(&mut self, future: Expected) -> Option<Result<Bytes, Failure>> {
        match self.owners[future.owner].state.poll_future(future.id, Waker::noop()) {
            Poll::Ready(outcome) => Some(outcome.map_err(|(failure, _)| failure)),
            Poll::Pending => None,
        }
    }

    /// Does one step of what `Future::get` does, and checks the result.
    fn try_get(&mut self, future: Expected) -> Option<Result<(), Failure>> {
        let bytes = match self.poll(future)? {
            Ok(bytes) => bytes,
            Err(failure) => return Some(Err(failure)),
        };
        let owner = &mut self.owners[future.owner];
        match owner.values.open(&bytes)? {
            Ok(number) => assert_eq!(number, future.number, "a future has the wrong result"),
            Err(failure) => {
                owner.state.lose_value(ValueRef::decode(&bytes).unwrap().id, |_| failure);
                return None;
            }
        }
        Some(Ok(()))
    }

    fn get(&mut self, future: Expected) -> Result<(), Failure> {
        let mut outcome = None;
        self.run_until(ms(60_000), |world| {
            outcome = world.try_get(future);
            outcome.is_some()
        });
        outcome.unwrap()
    }

    /// Waits until the future's value has been made, and returns the position of its node.
    fn maker_of(&mut self, future: Expected) -> usize {
        self.run_until(ms(5000), |world| world.poll(future).is_some());
        let id = ValueRef::decode(&self.poll(future).unwrap().unwrap()).unwrap().id;
        self.nodes.iter().position(|node| node.values.held.contains_key(&id)).unwrap()
    }

    fn drop_future(&mut self, future: Expected) {
        self.owners[future.owner].state.remove_user(future.id);
    }

    fn has_no_values(&mut self) -> bool {
        self.leader().totals().values == 0 && self.stores().all(|store| store.held.is_empty())
    }
}

fn add_future(trial: &mut Trial, futures: &mut Vec<Expected>, jobs: &mut Vec<(usize, JobId)>) {
    let owner = trial.some_owner();
    let own = futures.iter().copied().filter(|it| it.owner == owner).collect_vec();
    let inputs = (0..trial.world.random.u8(..4)).filter_map(|_| trial.pick(&own)).collect_vec();
    let is_open = |(of, job): &&(usize, JobId)| *of == owner && trial.world.owners[owner].jobs.contains_key(job);
    let open = jobs.iter().filter(is_open).map(|(_, job)| *job).collect_vec();
    let world = &mut trial.world;
    let job = world.random.choice(open).filter(|_| world.random.u8(..10) > 0).unwrap_or_else(|| {
        let retries = world.random.choice([0, 3, 3, 3]).unwrap();
        jobs.push((owner, world.open(owner, Arc::new(JobSpec { retries, ..job("CPU=1") }))));
        jobs.last().unwrap().1
    });
    match world.random.u8(..8) {
        0 => futures.extend(world.put(owner)),
        kind => futures.push(world.spawn(owner, job, kind > 2, &inputs)),
    }
}

#[test]
fn every_future_has_the_right_result_and_every_value_is_freed_whatever_fails() {
    for_each_seed(300, |seed| {
        let mut trial = Trial::new(seed);
        let (mut futures, mut jobs) = (Vec::new(), Vec::new());
        for _ in 0..400 {
            trial.storm_step();
            let position = trial.world.random.usize(..futures.len().max(1));
            match trial.world.random.u8(..20) {
                0..4 => add_future(&mut trial, &mut futures, &mut jobs),
                4 | 5 if !futures.is_empty() => trial.world.drop_future(futures.remove(position)),
                6 if !futures.is_empty() => _ = trial.world.try_get(futures[position]),
                _ => {}
            }
        }
        trial.stop_faults();
        for future in futures {
            let outcome = std::cell::RefCell::new(None);
            trial.run_until("a future has no end", |trial| {
                outcome.replace(trial.world.try_get(future));
                outcome.borrow().is_some() || trial.world.owners[future.owner].has_ended()
            });
            if let Some(Err(failure)) = outcome.take() {
                assert!(!trial.is_gentle, "a future failed though only servers and streams did: {failure}");
            }
            trial.world.drop_future(future);
        }
        trial.world.heartbeats_carry_messages = true;
        trial.run_until("a value is not freed", |trial| {
            let is_clear = trial.world.owners.iter().all(|owner| owner.has_ended() || !owner.state.has_futures());
            is_clear && trial.world.has_no_values()
        });
        trial.heal();
    });
}

#[test]
fn a_lost_value_is_made_again_from_inputs_that_had_been_freed() {
    let mut world = World::with_nodes(&["CPU=1", "CPU=1"]);
    let job = world.open(0, Arc::new(job("CPU=1")));
    let mut last = world.put(0).unwrap();
    for _ in 0..5 {
        let next = world.spawn(0, job, true, &[last]);
        world.drop_future(std::mem::replace(&mut last, next));
    }
    let maker = world.maker_of(last);
    world.run_until(ms(100), |world| world.leader().totals().values == 2);
    world.owners[0].state.close(job);
    world.kill_node(maker);
    assert_eq!((world.get(last), world.starts.len()), (Ok(()), 10));
    world.drop_future(last);
    world.run_until(ms(3000), World::has_no_values);
}

#[test]
fn a_task_that_finds_its_input_lost_gives_up_its_cpu_and_is_charged_nothing() {
    let mut world = World::with_nodes(&["CPU=1,seat=1"]);
    let producer = world.open(0, Arc::new(job("CPU=1")));
    let made = world.spawn(0, producer, true, &[]);
    world.maker_of(made);
    world.kill_node(0);
    world.add_node("CPU=1,GPU=1");
    let consumer = world.open(0, Arc::new(JobSpec { retries: 0, ..job("CPU=1,GPU=1") }));
    let used = world.spawn(0, consumer, false, &[made]);
    assert_eq!(world.get(used), Ok(()));
}

#[test]
fn a_value_that_cannot_be_made_again_names_its_node() {
    let mut world = World::with_nodes(&["CPU=1", "CPU=1"]);
    let job = world.open(0, Arc::new(JobSpec { retries: 0, ..job("CPU=1") }));
    let made = world.spawn(0, job, true, &[]);
    let maker = world.maker_of(made);
    world.kill_node(maker);
    let consumer = world.open(0, Arc::new(super::job("CPU=1")));
    let used = world.spawn(0, consumer, false, &[made]);
    let Failure { kind, message, .. } = world.get(used).unwrap_err();
    assert!(kind == FailureKind::ValueLost && message.contains(&format!("node n{maker} was lost")), "{message}");
}

#[test]
fn a_drain_hands_values_to_another_node_or_else_to_their_owner() {
    for nodes in [&["CPU=1", "CPU=1"][..], &["CPU=1"]] {
        let mut world = World::with_nodes(nodes);
        let job = world.open(0, Arc::new(JobSpec { retries: 0, ..job("CPU=1") }));
        let made = world.spawn(0, job, true, &[]);
        let maker = world.maker_of(made);
        world.drain_node(maker);
        world.run_until(ms(90), |world| !world.left.is_empty());
        assert_eq!(world.owners[0].values.held.len(), 2 - nodes.len());
        assert_eq!(world.get(made), Ok(()));
    }
}

#[test]
fn a_restart_of_the_server_loses_no_value() {
    let mut world = World::with_nodes(&["CPU=1", "CPU=1"]);
    let job = world.open(0, Arc::new(job("CPU=1")));
    let made = world.spawn(0, job, true, &[]);
    let maker = world.maker_of(made);
    world.run_for(ms(5000));
    world.crash();
    world.start_server();
    world.nodes[maker].cut_off_until = world.now + ms(3000);
    assert_eq!((world.get(made), world.starts.len()), (Ok(()), 1));
}

#[test]
fn tasks_go_to_their_data() {
    let mut world = World::with_nodes(&["CPU=1"; 8]);
    let job = world.open(0, Arc::new(job("CPU=1")));
    let made = (0..8).map(|_| world.spawn(0, job, true, &[])).collect_vec();
    let makers = made.iter().map(|future| world.maker_of(*future)).collect_vec();
    let order = [5, 2, 7, 0].into_iter().unique_by(|at| makers[*at]).collect_vec();
    assert!(order.len() > 2);
    world.run_for(ms(100));
    let used = order.iter().map(|at| world.spawn(0, job, true, &[made[*at]])).collect_vec();
    let nodes = used.into_iter().map(|future| world.maker_of(future)).collect_vec();
    assert_eq!(nodes, order.iter().map(|at| makers[*at]).collect_vec());
}

#[test]
fn a_failure_runs_down_a_chain_of_100_000_futures() {
    let mut world = World::with_nodes(&[]);
    let job = world.open(0, Arc::new(job("CPU=1")));
    let mut last = world.spawn(0, job, true, &[]);
    for _ in 0..100_000 {
        let next = world.spawn(0, job, true, &[last]);
        world.drop_future(std::mem::replace(&mut last, next));
    }
    world.owners[0].state.cancel(job, 0);
    assert_eq!(world.get(last), Err(Failure::cancelled()));
    world.drop_future(last);
    assert!(!world.owners[0].state.has_futures());
}

#[test]
fn an_argument_counts_toward_the_backlog_only_while_a_task_needs_it() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let job = world.open(0, Arc::new(job("CPU=1")));
    let (reference, state) = (world.owners[0].values.put(7, 7).unwrap(), &mut world.owners[0].state);
    let id = state.promise(true);
    state.resolve(id, Ok(state.needs.add(reference)));
    assert_eq!(state.argument_bytes(), 0);
    let used = world.spawn(0, job, false, &[Expected { owner: 0, id, number: 7 }]);
    assert!(world.owners[0].state.argument_bytes() > 0);
    assert_eq!((world.get(used), world.owners[0].state.argument_bytes()), (Ok(()), 0));
}
