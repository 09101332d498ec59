//! Agents and owners that say anything, in any order, about the ids that they have been told.

mod actors;
mod values;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;

use super::{NUMBERS, for_each_seed, mutate};
use crate::{
    model::{
        Bundle, ClusterId, Detail, DirectoryId, Failure, FailureKind, Gang, GroupId, GroupRequest, GroupSpec, JobId,
        JobSpec, LeaseId, NodeId, NodeSpec, OutcomeCounts, OwnerId, Parent, Recipient, Resources, Strategy, Task,
        TaskResult, Time,
        messages::*,
        records::{Key, Record, Write},
    },
    scheduler::{Config, Scheduler},
    store::{decode_all, encode},
    wire::{Decode, api, values::selection_from},
};

const CLUSTER: ClusterId = ClusterId(1);

struct Rogues {
    random: Rng,
    scheduler: Scheduler,
    now: Time,
    store: BTreeMap<Key, Record>,
    groups: Vec<GroupId>,
    /// What nodes have been sent, so that much of what they say is nearly right.
    sent: Vec<(NodeId, LeaseId, JobId, Vec<u64>)>,
    definitions: Vec<JobDefinition>,
    results: usize,
    actors: actors::Known,
}

impl Rogues {
    fn small(&mut self) -> u64 {
        self.random.u64(1..4)
    }

    fn resources(&mut self) -> Resources {
        self.random.choice(["CPU=1", "CPU=1", "CPU=2", "CPU=0", "GPU=0.5", "CPU=1,GPU=1"]).unwrap().parse().unwrap()
    }

    fn failure(&mut self) -> Failure {
        use FailureKind::*;
        self.random.choice([Failed, Crashed, TimedOut, Cancelled, NodeLost, CannotStart]).unwrap().because("")
    }

    fn spec(&mut self) -> Arc<JobSpec> {
        let group = self.random.choice(&self.groups).copied().filter(|_| self.random.bool());
        let gang = (self.random.u8(..4) == 0).then(|| Gang { size: self.small() as u32, strategy: Strategy::Pack });
        Arc::new(JobSpec {
            resources: if gang.is_some() { "CPU=1".parse().unwrap() } else { self.resources() },
            bundle_index: group.and(self.random.choice([None, None, Some(0), Some(5)]).flatten()),
            retries: self.random.u32(..3),
            max_failures: self.random.choice([None, None, Some(2)]).flatten(),
            group,
            gang,
            ..JobSpec::handler("work")
        })
    }

    /// A recent dispatch, with some of it wrong now and then.
    fn dispatch(&mut self) -> (NodeId, LeaseId, JobId, Vec<u64>) {
        let mut pick = || {
            let recent = &self.sent[self.sent.len().saturating_sub(8)..];
            self.random.choice(recent).cloned().unwrap_or((NodeId(1), LeaseId(1), JobId(1), vec![0]))
        };
        let (right, other) = (pick(), pick());
        match self.random.u8(..12) {
            0 => (other.0, right.1, right.2, right.3),
            1 => (right.0, other.1, right.2, right.3),
            2 => (right.0, right.1, other.2, right.3),
            3 => (right.0, right.1, right.2, [right.3, other.3].concat()),
            _ => right,
        }
    }

    fn node_message(&mut self) -> (NodeId, FromNode) {
        let (node, lease, job, indexes) = self.dispatch();
        let definition = self.definitions.iter().rfind(|definition| definition.job == job).cloned();
        let message = match self.random.u8(..20) {
            0..=1 => return self.node_hello(),
            2..=5 => return (NodeId(self.small()), self.holdings()),
            6 => FromNode::Knows(definition.unwrap_or(JobDefinition {
                job,
                recipient: Recipient::from_number(1),
                root_owner: None,
                spec: self.spec(),
            })),
            7..=12 => {
                let failure = (self.random.u8(..4) == 0).then(|| self.failure());
                let detail = failure.map(|failure| Arc::new(Detail { failure: Some(failure), ..Detail::default() }));
                let results = indexes.iter().map(|index| TaskResult {
                    index: *index,
                    value: Bytes::new(),
                    detail: detail.clone(),
                });
                let (body, sequence) = (ReportBody::Results(Arc::new(results.collect())), self.random.u64(..1000));
                let report = Report { job, node: Some(node), sequence, acknowledge_now: true, body };
                let recipient =
                    definition.filter(|_| self.random.u8(..10) > 0).map_or(Recipient::Store, |it| it.recipient);
                let busy = self.random.choice([Duration::ZERO, Duration::from_nanos(u64::MAX)]).unwrap();
                FromNode::Reported { recipient, lease, report, busy }
            }
            13..=14 => {
                let causes = [Cause::Requeue, Cause::Recalled, Cause::Retry, Cause::CannotStart(self.failure())];
                FromNode::GaveBack { lease, job, indexes, cause: self.random.choice(causes).unwrap() }
            }
            15 => FromNode::Blocked(lease),
            16 => FromNode::RankEnded {
                lease,
                failure: self.random.bool().then(|| self.failure()),
                has_started: self.random.bool(),
            },
            17..=18 => FromNode::Port { lease, port: 1 },
            _ => self.random.choice([FromNode::Draining, FromNode::Goodbye]).unwrap(),
        };
        (node, message)
    }

    fn node_hello(&mut self) -> (NodeId, FromNode) {
        let spec = NodeSpec {
            name: "n".into(),
            resources: "CPU=3,GPU=1".parse().unwrap(),
            labels: BTreeMap::new(),
            gpus: vec!["0".into()],
            handlers: ["work".into()].into(),
            advertise: String::new(),
            directory: DirectoryId(self.random.u64(..8)),
        };
        let node = NodeId(self.small());
        (node, FromNode::Hello(NodeHello { node, epoch: None, spec: Arc::new(spec) }))
    }

    fn holdings(&mut self) -> FromNode {
        let pipelines = (0..self.random.u8(..4)).map(|_| {
            let ((_, lease, job, indexes), (_, lender, ..)) = (self.dispatch(), self.dispatch());
            let devices = (0..self.random.u16(..3)).collect();
            let lender = self.random.bool().then_some(lender);
            let grant = Grant {
                lease,
                bundle_index: self.random.choice([None, Some(0), Some(9)]).flatten(),
                devices,
                lender,
                memory_bytes: 0,
            };
            HeldPipeline {
                grant,
                tasks: indexes.into_iter().map(|index| (job, Task::new(index, Bytes::new()))).collect(),
            }
        });
        FromNode::Holdings {
            pipelines: pipelines.collect(),
            actors: self.held_actors(),
            kept_jobs: vec![JobId(self.small())],
        }
    }

    fn owner_message(&mut self) -> (OwnerId, FromOwner) {
        let owner = OwnerId(self.small());
        let job = JobId(if self.random.u8(..50) == 0 { 1 } else { owner.0 } * 10 + self.small());
        let first = self.random.choice([0, 0, self.now.as_millis() as u64 % 100_000, u64::MAX - 9]).unwrap();
        let indexes: Vec<_> = (first..first + self.random.u64(..9)).collect();
        let message = match self.random.u8(..30) {
            0..=3 => {
                let (node, lease, job, indexes) = self.dispatch();
                let parent =
                    Parent { cluster: CLUSTER, node, lease, job, index: indexes.first().copied().unwrap_or(0) };
                FromOwner::Hello(OwnerHello { owner, epoch: None, parent: self.random.bool().then_some(parent) })
            }
            4..=10 => {
                let [succeeded, failed, interrupted] =
                    [(); 3].map(|()| self.random.choice([0, 0, 0, 1, 1 << 60]).unwrap());
                FromOwner::Open { job, spec: Ok(self.spec()), ended: OutcomeCounts { succeeded, failed, interrupted } }
            }
            11..=20 => {
                FromOwner::Submit { job, tasks: indexes.iter().map(|index| Task::new(*index, Bytes::new())).collect() }
            }
            21 => FromOwner::Cancel { job, tasks: selection_from(indexes) },
            22 => FromOwner::CancelUnstarted { job, indexes },
            23 => FromOwner::Close(job),
            24..=26 => FromOwner::Resumed,
            27..=28 => FromOwner::Acknowledge(first),
            _ => FromOwner::Goodbye,
        };
        (owner, message)
    }

    /// Through the wire's validation, and damaged on the way now and then.
    fn transmit<W: Message + Default + From<M> + Decode<M>, M>(&mut self, message: M) -> Option<M> {
        let mut bytes = W::from(message).encode_to_vec();
        if self.random.u8(..10) == 0 {
            bytes = mutate(&mut self.random, &bytes, &NUMBERS);
        }
        Decode::decode(<W as Message>::decode(&bytes[..]).ok()?).ok()?
    }

    fn act(&mut self) {
        if self.random.u8(..4) == 0 {
            self.talk_of_values();
        }
        match self.random.u8(..100) {
            0..50 => {
                let (node, message) = self.node_message();
                match self.transmit::<api::FromNode, _>(message) {
                    Some(FromNode::Hello(hello)) => _ = self.scheduler.node_hello(hello),
                    Some(message) => self.scheduler.node_message(node, message),
                    None => self.scheduler.node_disconnected(node),
                }
            }
            50..92 => {
                let (owner, message) = self.owner_message();
                match self.transmit::<api::FromOwner, _>(message) {
                    Some(FromOwner::Hello(hello)) => _ = self.scheduler.owner_hello(hello),
                    message => message.into_iter().for_each(|message| self.scheduler.owner_message(owner, message)),
                }
            }
            92..95 => {
                let spec = GroupSpec {
                    bundles: vec![Bundle::from("CPU=1".parse::<Resources>().unwrap()); 2],
                    ..GroupSpec::default()
                };
                let request =
                    GroupRequest { spec, owner: OwnerId::new(self.random.u64(..4)), ..GroupRequest::default() };
                self.groups.extend(self.scheduler.create_or_get(request).map(|(_, group)| group.record.id));
            }
            95..97 => _ = self.random.choice(&self.groups).map(|group| self.scheduler.remove_group(&(*group).into())),
            97..99 => {
                let spec = self.spec();
                let payloads = vec![Bytes::new(); spec.gang.map_or(5, |gang| gang.size as usize)];
                _ = self.scheduler.submit(spec, payloads, None);
            }
            _ => self.restart(),
        }
    }

    /// Whatever peers have said, the store must still open.
    fn restart(&mut self) {
        let values = self.store.values().filter_map(|record| encode(Write::Put(record.clone())).1).map(Bytes::from);
        self.scheduler = Scheduler::load(config(), decode_all(values.collect()).unwrap(), CLUSTER, self.now);
    }

    fn pass(&mut self) {
        self.now += Duration::from_millis(self.random.u64(..60));
        self.scheduler.advance(self.now);
        self.scheduler.pass();
        if let Some((commit, writes)) = self.scheduler.effects.take_writes() {
            for write in writes {
                match write {
                    Write::Put(record) => self.store.insert(record.key(), record),
                    Write::Delete(key) => self.store.remove(&key),
                };
            }
            self.scheduler.committed(commit);
        }
        for (node, message, _) in self.scheduler.effects.nodes.ready.drain(..) {
            match message {
                ToNode::Actor(actor, message) => self.actors.hear(node, actor, message),
                ToNode::Define(definition) => self.definitions.push(definition),
                ToNode::FindPort(lease) => self.sent.push((node, lease, JobId(1), Vec::new())),
                ToNode::Run { lease, job, tasks, .. } => {
                    self.sent.push((node, lease, job, tasks.iter().map(|task| task.index).collect()));
                }
                _ => {}
            }
        }
        let told =
            self.scheduler.effects.owners.ready.drain(..).inspect(|(_, message, _)| self.actors.hear_route(message));
        self.results +=
            told.filter(|(_, message, _)| matches!(message, ToOwner::Report(Report { node: Some(_), .. }))).count();
    }
}

fn config() -> Config {
    Config { node_timeout: Duration::from_secs(3), owner_timeout: Duration::from_secs(4), ..Config::default() }
}

#[test]
fn no_sequence_of_messages_panics_the_server_or_spoils_its_store() {
    let (mut results, mut requests) = (0, 0);
    for_each_seed(1500, |seed| {
        let now = Duration::from_secs(1_000_000);
        let (scheduler, (store, groups, sent, definitions)) =
            (Scheduler::load(config(), Vec::new(), CLUSTER, now), Default::default());
        let mut rogues = Rogues {
            random: Rng::with_seed(seed),
            scheduler,
            now,
            store,
            groups,
            sent,
            definitions,
            results: 0,
            actors: Default::default(),
        };
        for _ in 0..300 {
            (0..rogues.random.u8(1..4)).for_each(|_| rogues.act());
            if seed % 2 == 1 {
                rogues.act_on_actor();
            }
            rogues.pass();
        }
        requests += rogues.actors.requests;
        rogues.scheduler.actors(None, 0, 0);
        rogues.scheduler.overview(crate::model::overview::Filter::Search("a".into()), 10);
        rogues.restart();
        results += rogues.results;
    });
    assert!(requests > 0, "no request has got through to a node");
    assert!(results > 0, "the peers never got as far as a result");
}
