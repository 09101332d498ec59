//! The loop that drives the scheduler: it applies events, runs a pass, sends what is ready and starts the next commit.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    committer::{Committer, StoreReader},
    loop_monitor::LoopMonitor,
    peers::{Peers, Watchers, stepped_down},
    questions::{Answers, Questions},
};
use crate::{
    model::{
        ActorId, ClusterId, ErrorKind, GroupId, JobId, NodeId, OwnerId, Result, Time,
        history::EventKind,
        limits,
        messages::{ClusterEpoch, ToNode, ToOwner},
        records::Record,
    },
    scheduler::{Commit, Config, Scheduler},
    store::Store,
    wire::values::random_id,
};

/// This many events may wait for the loop. A stream whose frame finds no room is not read meanwhile.
const QUEUED_EVENTS: usize = 1024;
/// How long one turn applies events before it schedules.
const TURN: Duration = Duration::from_millis(2);

type Event = Box<dyn FnOnce(&mut Driver) + Send>;

/// Sends work to the loop from other tasks.
#[derive(Clone)]
pub struct Handle {
    pub cluster: ClusterId,
    pub store: StoreReader,
    events: mpsc::Sender<Event>,
    calls: Arc<Semaphore>,
}

impl Handle {
    pub async fn tell(&self, work: impl FnOnce(&mut Driver) + Send + 'static) -> Result<()> {
        self.events.send(Box::new(work)).await.map_err(|_| stepped_down())
    }

    /// Runs `work` in the loop, and returns its answer once everything that it could have seen is durable. The work is
    /// done whole or not at all, even if the caller goes away.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Driver) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _permit = self
            .calls
            .try_acquire()
            .map_err(|_| ErrorKind::Exhausted.because("the server has too many calls in progress; try again"))?;
        let (reply, answer) = oneshot::channel();
        self.tell(|driver| {
            let outcome = work(driver);
            driver.replies.push_back((driver.scheduler.effects.latest_commit(), Box::new(|| _ = reply.send(outcome))));
        })
        .await?;
        answer.await.map_err(|_| stepped_down())?
    }
}

pub struct Driver {
    pub scheduler: Scheduler,
    pub nodes: Peers<NodeId, ToNode>,
    pub owners: Peers<OwnerId, ToOwner>,
    pub group_watchers: Watchers<GroupId>,
    pub actor_watchers: Watchers<ActorId>,
    pub job_watchers: Watchers<JobId>,
    pub questions: Questions,
    replies: VecDeque<(Commit, Box<dyn FnOnce() + Send>)>,
}

/// Gives the time as the wall clock at the start, plus the time since then on the monotonic clock.
struct Clock {
    started: Instant,
    at_start: Time,
}

impl Clock {
    fn new() -> Self {
        Self { started: Instant::now(), at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
    }

    fn time_at(&self, instant: Instant) -> Time {
        self.at_start + (instant - self.started)
    }

    fn instant_at(&self, time: Time) -> Instant {
        self.started + time.saturating_sub(self.at_start)
    }
}

impl Driver {
    /// Leads until `shutdown` is cancelled or the store fails, and closes the store.
    ///
    /// `set_handle` gets the handle once the loop takes calls, and `None` once it no longer does.
    pub async fn lead(
        config: Config,
        monitor: Arc<LoopMonitor>,
        mut store: Store,
        records: Vec<Record>,
        shutdown: &CancellationToken,
        set_handle: impl Fn(Option<Handle>),
    ) -> anyhow::Result<()> {
        let clock = Clock::new();
        let load = move || Scheduler::load(config, records, ClusterId(random_id()), clock.at_start);
        let mut scheduler = tokio::task::spawn_blocking(load).await?;
        // The new epoch must be durable before any peer hears of it.
        if let Some((commit, writes)) = scheduler.effects.take_writes() {
            store.commit(writes).await?;
            scheduler.committed(commit);
        }

        let (committer, storing) = Committer::start(store, monitor.commit_seconds.clone());

        let (events, inbox) = mpsc::channel(QUEUED_EVENTS);
        let ClusterEpoch { cluster, epoch } = scheduler.epoch();
        set_handle(Some(Handle {
            cluster,
            store: committer.reader(),
            events,
            calls: Arc::new(Semaphore::new(limits::CALLS)),
        }));
        tracing::info!(%cluster, epoch, "ready");
        let driver = Self {
            scheduler,
            nodes: Peers::default(),
            owners: Peers::default(),
            group_watchers: Watchers::default(),
            actor_watchers: Watchers::default(),
            job_watchers: Watchers::default(),
            questions: Questions::default(),
            replies: VecDeque::new(),
        };
        let outcome = tokio::spawn(driver.run(monitor, clock, inbox, committer, shutdown.clone())).await;
        set_handle(None);
        outcome?.and(storing.await?)
    }

    async fn run(
        mut self,
        monitor: Arc<LoopMonitor>,
        clock: Clock,
        mut inbox: mpsc::Receiver<Event>,
        mut committer: Committer,
        shutdown: CancellationToken,
    ) -> anyhow::Result<()> {
        let mut alarm = Box::pin(tokio::time::sleep(Duration::ZERO));
        let mut stop = Box::pin(shutdown.cancelled());
        let mut is_due = true;
        loop {
            let mut event = None;
            let mut committed = None;
            tokio::select! {
                biased;
                () = &mut stop => return self.finish(committer).await,
                Some(outcome) = committer.outcome() => committed = Some(outcome?),
                next = inbox.recv() => event = next,
                () = std::future::ready(()), if is_due => {}
                () = &mut alarm, if !is_due => {}
            }
            let started = Instant::now();
            committer.check_lease(started)?;
            monitor.count_turn();
            self.scheduler.advance(clock.time_at(started));
            if let Some(commit) = committed {
                self.scheduler.committed(commit);
            }
            while let Some(work) = event.take().or_else(|| (started.elapsed() < TURN).then(|| inbox.try_recv().ok())?) {
                work(&mut self);
            }
            self.scheduler.pass();
            committer.begin(&mut self.scheduler.effects);
            self.flush();

            let deadline = clock.instant_at(self.scheduler.deadline());
            let turn = started.elapsed();
            monitor.turn_seconds.observe(turn.as_secs_f64());
            is_due = deadline <= started + turn;
            // The alarm is set only for a future deadline. One in the past would wake this task at once, and tokio then
            // reads no socket for dozens of turns.
            if !is_due && (alarm.deadline() != deadline.into() || alarm.is_elapsed()) {
                alarm.as_mut().reset(deadline.into());
            }
            if is_due || turn >= TURN {
                // Yielding runs the tokio tasks that this turn woke on this thread, before the next turn starts.
                tokio::task::yield_now().await;
            }
        }
    }

    /// Commits what is left, so that calls in progress get their answers.
    async fn finish(mut self, mut committer: Committer) -> anyhow::Result<()> {
        self.scheduler.store_history();
        committer.begin(&mut self.scheduler.effects);
        while let Some(outcome) = committer.outcome().await {
            self.scheduler.committed(outcome?);
            committer.begin(&mut self.scheduler.effects);
        }
        self.flush();
        Ok(())
    }

    /// See [`Questions::ask`].
    pub fn ask(&mut self, nodes: impl IntoIterator<Item = NodeId>, message: impl Fn(u64, NodeId) -> ToNode) -> Answers {
        self.questions.ask(&mut self.nodes, nodes, message)
    }

    /// Sends the messages and replies that wait for no commit.
    pub fn flush(&mut self) {
        let effects = &mut self.scheduler.effects;
        for (node, message, urgency) in effects.nodes.ready.drain(..) {
            if let ToNode::Dismissed(reason) = &message {
                tracing::info!(%node, reason, "node is gone");
            }
            let is_last = matches!(message, ToNode::Dismissed(_));
            self.nodes.send(node, message, urgency, is_last);
        }
        for event in effects.events.drain(..) {
            let (kind, node) = (event.kind.describe(), event.node.map(|(_, name)| name));
            match event.kind {
                EventKind::Evicted | EventKind::GroupRepaired => tracing::info!(details = event.message, "{kind}"),
                _ => tracing::warn!(node, details = event.message, "{kind}"),
            }
        }
        for (owner, message, urgency) in effects.owners.ready.drain(..) {
            let is_last = matches!(message, ToOwner::Dismissed(_));
            self.owners.send(owner, message, urgency, is_last);
        }
        effects.changed_groups.drain(..).for_each(|group| self.group_watchers.wake(group));
        effects.changed_actors.drain(..).for_each(|actor| self.actor_watchers.wake(actor));
        effects.changed_jobs.drain(..).for_each(|job| self.job_watchers.wake(job));
        while let Some((_, reply)) = self.replies.pop_front_if(|(commit, _)| *commit <= effects.durable_commit()) {
            reply();
        }
    }
}
