//! A node's bookkeeping, free of I/O: its pipelines, the reports that it keeps until they are acknowledged, and what
//! it tells a server on each new stream.

mod handover;
mod leaving;
mod log;
mod pipeline;
mod running;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
pub use pipeline::{Assignment, Context, Outcome};

use self::{leaving::Phase, log::Logs, pipeline::Pipeline};
use crate::model::{
    Amount, JobId, LeaseId, NodeId, NodeSpec, OwnerId, Task, Time,
    messages::{Cause, ClusterEpoch, FromNode, HeldPipeline, JobDefinition, NodeHello, OutputRange, ToNode},
};

const TICK: Duration = Duration::from_millis(250);

/// What the ledger needs done.
#[derive(Debug)]
pub enum Order {
    /// Have the lease's worker look up: its running task must end, or its process must be asked to give tasks back.
    Interrupt(LeaseId),
    /// Have the tasks that wait to write try again.
    WakeWriters,
    FindPort(LeaseId),
    Read {
        read: u64,
        range: OutputRange,
    },
    DeleteOutput(JobId),
    /// Delete the output of an attempt that does not count.
    DeleteRun(JobId, u64),
    /// End the worker processes of this program, and say when they are gone.
    EndWorkers(OwnerId),
}

pub struct Ledger {
    node: NodeId,
    spec: Arc<NodeSpec>,
    epoch: Option<ClusterEpoch>,
    /// Set from the present stream's Welcome on.
    pub heartbeat: Option<Duration>,
    phase: Phase,
    drain_timeout: Duration,
    pub was_asked_to_leave: bool,
    has_said_goodbye: bool,
    jobs: BTreeMap<JobId, Arc<JobDefinition>>,
    pipelines: BTreeMap<LeaseId, Pipeline>,
    /// The live programs that have had worker processes of their own here.
    programs: BTreeSet<OwnerId>,
    /// Leases with a task to start and no worker on them.
    runnable: VecDeque<LeaseId>,
    /// Leases with results that are not yet in a log.
    with_results: Vec<LeaseId>,
    /// Whether any of those should not wait for more of its pipeline to run.
    has_due_results: bool,
    logs: Logs,
    outgoing: Vec<FromNode>,
    pub orders: Vec<Order>,
    /// Detached jobs with output in the data directory.
    pub kept_jobs: BTreeSet<JobId>,
    keeps_all_output: bool,
    last_run: u64,
    /// When `tick` is next due.
    pub next_tick: Time,
    next_stall_check: Time,
}

impl Ledger {
    pub fn new(node: NodeId, spec: Arc<NodeSpec>, drain_timeout: Duration) -> Self {
        Self {
            node,
            spec,
            epoch: None,
            heartbeat: None,
            phase: Phase::Serving,
            drain_timeout,
            was_asked_to_leave: false,
            has_said_goodbye: false,
            jobs: BTreeMap::new(),
            pipelines: BTreeMap::new(),
            programs: BTreeSet::new(),
            runnable: VecDeque::new(),
            with_results: Vec::new(),
            has_due_results: false,
            logs: Logs::default(),
            outgoing: Vec::new(),
            orders: Vec::new(),
            kept_jobs: BTreeSet::new(),
            keeps_all_output: false,
            // Runs must differ from other nodes' too. Ids are random, and so far apart.
            last_run: node.0.rotate_left(32),
            next_tick: Time::ZERO,
            next_stall_check: Time::ZERO,
        }
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    pub fn epoch(&self) -> Option<ClusterEpoch> {
        self.epoch
    }

    pub fn is_running_tasks(&self) -> bool {
        self.pipelines.values().any(Pipeline::is_running)
    }

    pub fn has_lease(&self, lease: LeaseId) -> bool {
        self.pipelines.contains_key(&lease)
    }

    /// How much of the GPU the present leases have.
    pub fn leased_share(&self, device: u16) -> Amount {
        let holders = self.pipelines.values().filter(|pipeline| pipeline.grant.devices.contains(&device));
        Amount(holders.map(|pipeline| pipeline.share_of_each_gpu.0).sum())
    }

    pub fn has_program(&self, program: OwnerId) -> bool {
        self.programs.contains(&program)
    }

    /// Has the server say when the program ends.
    pub fn add_program(&mut self, program: OwnerId) {
        if self.programs.insert(program) {
            self.say(FromNode::HasWorkers(program));
        }
    }

    /// Whether the lease's running task must end.
    pub fn is_stopped(&self, lease: LeaseId) -> bool {
        self.pipelines.get(&lease).is_some_and(Pipeline::is_stopped)
    }

    /// Whether leaving now could lose a result. One that is sent and not acknowledged would go with the server.
    fn holds_results(&self) -> bool {
        self.has_unsent_results() || self.logs.has_unacknowledged()
    }

    fn has_unsent_results(&self) -> bool {
        self.pipelines.values().any(|pipeline| pipeline.held().next().is_some()) || self.logs.has_unsent()
    }

    #[cfg(test)]
    pub fn check(&self) {
        self.logs.check();
        for (lease, pipeline) in &self.pipelines {
            let is_in_line = self.runnable.contains(lease) || self.logs.is_parked(*lease);
            assert!(pipeline.waiting.is_empty() || pipeline.is_running() || is_in_line, "nobody will run {lease}");
            assert!(pipeline.finished.is_none() || self.with_results.contains(lease), "nobody will log {lease}");
            assert!(pipeline.waiting.iter().all(|batch| !batch.tasks.is_empty()));
            assert!(pipeline.handed <= pipeline.waiting.iter().map(|batch| batch.tasks.len()).sum());
            assert!(pipeline.timeout_at().is_none_or(|time| time >= self.next_tick), "a time-out has no tick");
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.pipelines.is_empty() && self.logs.is_empty()
    }

    /// Only a node that no server has welcomed can still change how it describes itself.
    pub fn advertise(&mut self, host: String) {
        if self.epoch.is_none() {
            Arc::make_mut(&mut self.spec).advertise = host;
        }
    }

    pub fn connect(&mut self) {
        self.disconnect();
        self.outgoing.push(FromNode::Hello(NodeHello { node: self.node, epoch: self.epoch, spec: self.spec.clone() }));
    }

    pub fn disconnect(&mut self) {
        (self.heartbeat, self.has_said_goodbye) = (None, false);
        self.outgoing.clear();
    }

    /// Without a stream nothing is queued, since the next report of holdings says all that still matters.
    pub fn say(&mut self, message: FromNode) {
        self.outgoing.extend(self.heartbeat.map(|_| message));
    }

    /// Whether `pull` has something.
    pub fn has_urgent(&self) -> bool {
        !self.outgoing.is_empty()
            || (self.heartbeat.is_some() && (self.has_due_results || self.logs.can_send() || self.is_drained()))
    }

    pub fn pull(&mut self) -> Vec<FromNode> {
        if self.heartbeat.is_some() {
            self.has_due_results = false;
            self.log_all_results();
            let unblocked = self.logs.send(self.node, &mut self.outgoing);
            self.runnable.extend(unblocked);
            if self.is_drained() {
                self.has_said_goodbye = true;
                self.outgoing.push(FromNode::Goodbye);
            }
        }
        std::mem::take(&mut self.outgoing)
    }

    pub fn hear(&mut self, message: ToNode, now: Time) {
        match message {
            ToNode::Welcome(welcome) => {
                (self.epoch, self.heartbeat) = (Some(welcome.epoch), Some(welcome.heartbeat));
                self.report_holdings();
            }
            ToNode::Define(definition) => {
                if !self.jobs.contains_key(&definition.job) {
                    self.logs.count_job(definition.recipient, 1);
                    self.jobs.insert(definition.job, Arc::new(definition));
                }
            }
            ToNode::ForgetJob(job) => {
                self.jobs.remove(&job).into_iter().for_each(|job| self.logs.count_job(job.recipient, -1))
            }
            ToNode::Grant(grant) => _ = self.pipelines.insert(grant.lease, Pipeline::new(grant)),
            ToNode::Run { lease, job, tasks, recall_after, rank } => {
                self.accept(lease, job, tasks, recall_after, rank, now)
            }
            ToNode::Stop { job, tasks, failure } => self.stop(job, &tasks.to_set(), &failure),
            ToNode::Return(lease) => {
                _ = self.pipelines.extract_if(lease..=lease, |_, pipeline| !pipeline.is_running()).count()
            }
            ToNode::Acknowledge { recipient, sequence, credit, keep_output } => {
                self.logs.acknowledge(recipient, sequence, credit);
                self.keeps_all_output = keep_output;
            }
            ToNode::Verdict(lease, verdict) => self.obey_verdict(lease, verdict),
            ToNode::FindPort(lease) => self.orders.push(Order::FindPort(lease)),
            ToNode::Read { read, range } => self.orders.push(Order::Read { read, range }),
            ToNode::DeleteOutput(job) => self.orders.extend(self.kept_jobs.take(&job).map(Order::DeleteOutput)),
            ToNode::EndWorkers(program) => {
                self.programs.remove(&program);
                self.orders.push(Order::EndWorkers(program));
            }
            ToNode::Recall(lease) => self.give_back_waiting(lease, Cause::Blameless),
            ToNode::Drain => self.drain(now),
            ToNode::Dismissed(reason) => self.abandon(reason),
        }
    }

    fn report_holdings(&mut self) {
        self.log_all_results();
        self.outgoing.extend(self.is_draining().then_some(FromNode::Draining));
        self.outgoing.extend(self.jobs.values().map(|job| FromNode::Knows(JobDefinition::clone(job))));
        self.outgoing.extend(self.programs.iter().copied().map(FromNode::HasWorkers));
        self.logs.send_again(&mut self.outgoing);

        let mut unsent = self.logs.unsent_results().into_group_map();
        let mut pipelines = Vec::new();
        self.pipelines.retain(|lease, pipeline| {
            let finished = unsent.remove(lease).into_iter().flatten().map(|(job, index)| (job, index, 1));
            let tasks = finished
                .chain(pipeline.held())
                .map(|(job, index, attempt)| (job, Task { attempt, ..Task::new(index, Default::default()) }));
            let tasks = tasks.collect_vec();
            let is_kept = !tasks.is_empty();
            pipelines.extend(is_kept.then(|| HeldPipeline { grant: pipeline.grant.as_ref().clone(), tasks }));
            is_kept
        });
        self.outgoing.push(FromNode::Holdings { pipelines, kept_jobs: self.kept_jobs.iter().copied().collect() });
        self.outgoing.extend(self.pipelines.values().filter_map(Pipeline::rank_ended));
    }

    /// Acts on time-outs, recalls, stalls and the end of a drain.
    pub fn tick(&mut self, now: Time) {
        self.next_tick = now + TICK;
        self.has_due_results = !self.with_results.is_empty();
        self.watch_drain(now);
        let mut overdue = Vec::new();
        for (lease, pipeline) in &mut self.pipelines {
            let is_due = |deadline: Option<Time>| deadline.is_some_and(|deadline| deadline <= now);
            if is_due(pipeline.timeout_at()) && pipeline.time_out() {
                self.orders.push(Order::Interrupt(*lease));
            }
            // Without a server, no other worker could take them.
            let recall_at = pipeline.recall_at().filter(|_| self.heartbeat.is_some());
            overdue.extend(is_due(recall_at).then_some(*lease));
            self.next_tick = [pipeline.timeout_at(), recall_at]
                .into_iter()
                .flatten()
                .filter(|time| *time > now)
                .fold(self.next_tick, Time::min);
        }
        for lease in overdue {
            self.give_back_waiting(lease, Cause::Recalled);
        }
        if now >= self.next_stall_check {
            self.next_stall_check = now + TICK;
            for (lease, is_full) in self.logs.stalled_leases() {
                // A task that is running waits only once the log is full.
                if is_full || self.pipelines.get(&lease).is_some_and(|pipeline| !pipeline.is_running()) {
                    self.say(FromNode::Blocked(lease));
                }
            }
        }
    }
}
