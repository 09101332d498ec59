//! A node's state, with no I/O: its pipelines, and the reports that it keeps until they are acknowledged.
//!
//! The caller passes in the server's messages and the time. It sends what [`NodeState::take_outgoing`] returns, carries
//! out the [`Action`]s, and runs the tasks that [`NodeState::start`] gives it.

mod handover;
mod inspect;
mod leaving;
mod members;
mod memory;
mod pipeline;
mod reports;
mod running;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
pub use members::Patience;
pub use pipeline::{Assignment, Context, Outcome};

use self::{leaving::Phase, members::Member, memory::Memory, pipeline::Pipeline, reports::ReportBuffers};
use crate::model::{
    ActorId, Amount, FailureKind, JobId, LeaseId, NodeId, NodeSpec, OwnerId, Task, Time,
    inspection::Inspection,
    limits,
    messages::{Cause, ClusterEpoch, FromNode, HeldPipeline, JobDefinition, NodeHello, OutputRange, ToNode},
};

const TICK: Duration = Duration::from_millis(250);

/// What the caller must do.
#[derive(Debug)]
pub enum Action {
    /// Wake the lease's thread. Its running task must end, or its worker process must be asked to give tasks back.
    Interrupt(LeaseId),
    /// Wake the tasks that are waiting to write output.
    WakeWriters,
    FindPort(LeaseId),
    Read {
        read: u64,
        range: OutputRange,
    },
    Inspect(Inspection),
    DeleteOutput(JobId),
    /// Delete the output of an attempt that does not count.
    DeleteRun(JobId, u64),
    /// End the worker processes of this program, and say when they are gone.
    EndWorkers(OwnerId),
    /// Start a process for an actor's member, with the variables that this task would get.
    StartMember(Assignment),
    /// The member may have new orders.
    WakeMember(LeaseId),
}

pub struct NodeState {
    node: NodeId,
    spec: Arc<NodeSpec>,
    epoch: Option<ClusterEpoch>,
    /// This is set while the node has a stream on which it has been welcomed.
    heartbeat: Option<Duration>,
    phase: Phase,
    drain_timeout: Duration,
    was_asked_to_leave: bool,
    has_said_goodbye: bool,
    keeps_values: bool,
    jobs: BTreeMap<JobId, Arc<JobDefinition>>,
    pipelines: BTreeMap<LeaseId, Pipeline>,
    members: BTreeMap<LeaseId, Member>,
    members_by_actor: BTreeMap<ActorId, Vec<LeaseId>>,
    /// The members that wait for room in a report buffer.
    stalled_members: BTreeSet<LeaseId>,
    /// The live programs that have had worker processes of their own here.
    programs: BTreeSet<OwnerId>,
    /// Leases with a task to start and no thread on them.
    runnable: VecDeque<LeaseId>,
    /// Leases with results that are not yet in a report buffer.
    leases_with_held_results: Vec<LeaseId>,
    /// Whether some of those results should be sent now, and not wait for more tasks to finish.
    has_due_results: bool,
    reports: ReportBuffers,
    memory: Memory,
    outgoing: Vec<FromNode>,
    actions: Vec<Action>,
    /// Detached jobs with output in the data directory.
    kept_jobs: BTreeSet<JobId>,
    is_store_short_of_room: bool,
    last_run: u64,
    next_tick: Time,
    next_stall_check: Time,
}

impl NodeState {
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
            keeps_values: false,
            jobs: BTreeMap::new(),
            pipelines: BTreeMap::new(),
            members: BTreeMap::new(),
            members_by_actor: BTreeMap::new(),
            stalled_members: BTreeSet::new(),
            programs: BTreeSet::new(),
            runnable: VecDeque::new(),
            leases_with_held_results: Vec::new(),
            has_due_results: false,
            reports: ReportBuffers::default(),
            memory: Memory::default(),
            outgoing: Vec::new(),
            actions: Vec::new(),
            kept_jobs: BTreeSet::new(),
            is_store_short_of_room: false,
            // Run numbers must differ between nodes too. Node ids are random, so the nodes' ranges are far apart.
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

    pub fn heartbeat(&self) -> Option<Duration> {
        self.heartbeat
    }

    /// When `tick` is next due.
    pub fn next_tick(&self) -> Time {
        self.next_tick
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        // A pool's lease has no thread. Its member acts in the thread's place.
        for action in &mut self.actions {
            if let Action::Interrupt(lease) = action
                && let Some(member) = self.pipelines.get(lease).and_then(|pipeline| pipeline.member)
            {
                *action = Action::WakeMember(member);
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// Records which detached jobs have output that an earlier agent or node left in the data directory.
    pub fn set_kept_jobs(&mut self, jobs: BTreeSet<JobId>) {
        self.kept_jobs = jobs;
    }

    /// Whether any task or any member of an actor is running.
    pub fn is_running_tasks(&self) -> bool {
        self.pipelines.values().any(Pipeline::is_running) || self.has_live_members()
    }

    pub fn has_lease(&self, lease: LeaseId) -> bool {
        self.pipelines.contains_key(&lease)
    }

    /// How much of the GPU the present leases and members have.
    pub fn leased_share(&self, device: u16) -> Amount {
        let holders = self.pipelines.values().filter(|pipeline| pipeline.grant.devices.contains(&device));
        let members = self.members.values().filter(|member| member.grant.devices.contains(&device));
        let shares = holders.map(|pipeline| pipeline.share_of_each_gpu).chain(members.map(Member::share_of_each_gpu));
        Amount(shares.map(|share| share.0).sum())
    }

    pub fn has_program(&self, program: OwnerId) -> bool {
        self.programs.contains(&program)
    }

    /// Asks the server to tell this node when the program ends.
    pub fn add_program(&mut self, program: OwnerId) {
        if self.programs.insert(program) {
            self.send(FromNode::HasWorkers(program));
        }
    }

    /// Whether the lease's running task must end.
    pub fn is_stopped(&self, lease: LeaseId) -> bool {
        self.pipelines.get(&lease).is_some_and(Pipeline::is_stopped)
    }

    pub fn has_timed_out(&self, lease: LeaseId) -> bool {
        let stop = self.pipelines.get(&lease).and_then(|pipeline| pipeline.running.as_ref()?.stop.as_ref());
        stop.is_some_and(|failure| failure.kind == FailureKind::TimedOut)
    }

    /// The time between TERM and KILL for the lease's task or member.
    pub fn grace(&self, lease: LeaseId) -> Duration {
        let of_task = || Some(self.pipelines.get(&lease)?.running.as_ref()?.grace);
        self.members.get(&lease).map(|member| member.grace).or_else(of_task).unwrap_or(limits::STOP_GRACE)
    }

    /// Whether leaving now could lose a result. One that is sent but not acknowledged is lost if the server crashes.
    fn holds_results(&self) -> bool {
        self.has_unsent_results() || self.reports.has_unacknowledged()
    }

    fn has_unsent_results(&self) -> bool {
        self.pipelines.values().any(|pipeline| pipeline.held().next().is_some())
            || self.reports.has_unsent()
            || self.has_live_members()
    }

    #[cfg(test)]
    pub fn check(&self) {
        self.reports.check();
        for (lease, pipeline) in &self.pipelines {
            let is_queued =
                self.runnable.contains(lease) || self.reports.is_parked(*lease) || self.is_queued_for_member(*lease);
            assert!(pipeline.waiting.is_empty() || pipeline.is_running() || is_queued, "nobody will run {lease}");
            assert!(
                pipeline.finished.is_none() || self.leases_with_held_results.contains(lease),
                "nobody will buffer the results of {lease}"
            );
            assert!(pipeline.waiting.iter().all(|batch| !batch.tasks.is_empty()));
            assert!(pipeline.handed <= pipeline.waiting.iter().map(|batch| batch.tasks.len()).sum());
            assert!(pipeline.timeout_at().is_none_or(|time| time >= self.next_tick), "a time-out has no tick");
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.pipelines.is_empty() && self.members.is_empty() && self.reports.is_empty()
    }

    /// Sets the host at which other nodes reach this one. This does nothing once a server has welcomed the node.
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
        self.heartbeat = None;
        self.has_said_goodbye = false;
        self.outgoing.clear();
    }

    /// Drops the message if there is no stream. After the next Welcome, the node reports everything that it holds.
    pub fn send(&mut self, message: FromNode) {
        if self.heartbeat.is_some() {
            self.outgoing.push(message);
        }
    }

    /// Whether `take_outgoing` has something that should not wait for the next heartbeat.
    pub fn has_urgent(&self) -> bool {
        !self.outgoing.is_empty()
            || (self.heartbeat.is_some()
                && (self.has_due_results || self.reports.can_send() || self.should_say_goodbye()))
    }

    pub fn take_outgoing(&mut self) -> Vec<FromNode> {
        if self.heartbeat.is_some() {
            self.has_due_results = false;
            self.move_all_results_to_reports();
            self.send_reports();
            if self.should_say_goodbye() {
                self.has_said_goodbye = true;
                self.outgoing.push(FromNode::Goodbye);
            }
        }
        std::mem::take(&mut self.outgoing)
    }

    /// Sends the reports that have credit, and lets the work that has waited for room go on.
    fn send_reports(&mut self) {
        if self.heartbeat.is_some() && self.reports.can_send() {
            for lease in self.reports.send(self.node, &mut self.outgoing) {
                self.make_runnable(lease);
            }
            self.wake_stalled_members();
        }
    }

    pub fn receive(&mut self, message: ToNode, now: Time) {
        match message {
            ToNode::Welcome(welcome) => {
                self.epoch = Some(welcome.epoch);
                self.heartbeat = Some(welcome.heartbeat);
                self.report_holdings();
            }
            ToNode::Define(definition) => {
                if !self.jobs.contains_key(&definition.job) {
                    self.reports.count_job(definition.recipient, 1);
                    self.jobs.insert(definition.job, Arc::new(definition));
                }
            }
            ToNode::ForgetJob(job) => {
                if let Some(job) = self.jobs.remove(&job) {
                    self.reports.count_job(job.recipient, -1);
                }
            }
            ToNode::Grant(grant) => _ = self.pipelines.insert(grant.lease, Pipeline::new(grant)),
            ToNode::Run { lease, job, tasks, recall_after, rank } => {
                self.accept(lease, job, tasks, recall_after, rank, now)
            }
            ToNode::Stop { job, tasks, failure } => self.stop(job, &tasks.to_set(), &failure),
            ToNode::Return(lease) => {
                if self.pipelines.get(&lease).is_some_and(|pipeline| !pipeline.is_running()) {
                    self.pipelines.remove(&lease);
                }
            }
            ToNode::Acknowledge { recipient, sequence, credit, is_store_short_of_room } => {
                self.reports.acknowledge(recipient, sequence, credit);
                self.is_store_short_of_room = is_store_short_of_room;
            }
            ToNode::Verdict(lease, verdict) => self.apply_verdict(lease, verdict),
            ToNode::FindPort(lease) => self.actions.push(Action::FindPort(lease)),
            ToNode::Read { read, range } => self.actions.push(Action::Read { read, range }),
            ToNode::Inspect(inspection) => self.actions.push(Action::Inspect(inspection)),
            ToNode::DeleteOutput(job) => self.actions.extend(self.kept_jobs.take(&job).map(Action::DeleteOutput)),
            ToNode::EndWorkers(program) => {
                self.programs.remove(&program);
                self.actions.push(Action::EndWorkers(program));
            }
            ToNode::Recall(lease) => self.give_back_waiting(lease, Cause::Requeue),
            ToNode::Evict(lease, eviction) => self.evict(lease, eviction),
            ToNode::Actor(actor, message) => self.receive_for_actor(actor, message, now),
            // The caller passes these to the value store.
            ToNode::Values(_) => {}
            ToNode::Drain => self.drain(now),
            ToNode::Dismissed(reason) => self.dismiss(reason),
        }
    }

    /// Tells the server, on a new stream, everything that the node holds.
    fn report_holdings(&mut self) {
        self.move_all_results_to_reports();
        if self.is_draining() {
            self.outgoing.push(FromNode::Draining);
        }
        self.outgoing.extend(self.jobs.values().map(|job| FromNode::Knows(JobDefinition::clone(job))));
        self.outgoing.extend(self.programs.iter().copied().map(FromNode::HasWorkers));
        self.reports.send_again(&mut self.outgoing);

        if self.members.values().any(Member::has_ended) {
            self.send_results_of_ended_members();
        }
        let mut unsent = self.reports.unsent_results().into_group_map();
        let mut pipelines = Vec::new();
        self.pipelines.retain(|lease, pipeline| {
            let finished = unsent.remove(lease).into_iter().flatten().map(|(job, index)| (job, index, 1));
            let tasks = finished
                .chain(pipeline.held())
                .map(|(job, index, attempt)| (job, Task { attempt, ..Task::new(index, Default::default()) }));
            let tasks = tasks.collect_vec();
            // An empty lease is dropped, since the server may have returned it meanwhile.
            if tasks.is_empty() {
                return false;
            }
            pipelines.push(HeldPipeline { grant: pipeline.grant.as_ref().clone(), tasks });
            true
        });
        self.outgoing.push(FromNode::Holdings {
            pipelines,
            kept_jobs: self.kept_jobs.iter().copied().collect(),
            actors: self.held_actors(),
        });
        self.outgoing.extend(self.pipelines.values().filter_map(Pipeline::rank_ended));
    }

    /// Acts on time-outs, recalls, stalls and the end of a drain.
    pub fn tick(&mut self, now: Time) {
        self.next_tick = now + TICK;
        self.has_due_results = !self.leases_with_held_results.is_empty();
        self.watch_drain(now);
        let mut overdue = Vec::new();
        for (lease, pipeline) in &mut self.pipelines {
            let is_due = |deadline: Option<Time>| deadline.is_some_and(|deadline| deadline <= now);
            if is_due(pipeline.timeout_at()) && pipeline.time_out() {
                self.actions.push(Action::Interrupt(*lease));
            }
            // Without a server, nothing is recalled, since no other lease could be given the tasks.
            let recall_at = pipeline.recall_at().filter(|_| self.heartbeat.is_some());
            if is_due(recall_at) {
                overdue.push(*lease);
            }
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
            self.watch_members(now);
            for (lease, is_full) in self.reports.stalled_leases() {
                // A running task is blocked only once the buffer is full.
                if is_full || self.pipelines.get(&lease).is_some_and(|pipeline| !pipeline.is_running()) {
                    self.send(FromNode::Blocked(lease));
                }
            }
        }
    }
}
