//! The tokio task that starts one member of an actor, talks to its host, and ends it.

use std::{io, os::unix::net::UnixStream, sync::Arc, thread};

use bytes::Bytes;
use tokio::{sync::Notify, task::spawn_blocking};

use super::{lease_thread::STACK_BYTES, node::Node};
use crate::{
    agent::{
        exec::{
            Handler,
            process::{Heard, Host},
        },
        state::{Assignment, NodeState, Patience},
        task::{Call, Interrupt, TaskControl},
    },
    model::{ActorId, Channel, Failure, FailureKind},
    system::shortage,
};

impl Node {
    /// `wake` is notified when the member may have new orders.
    pub(super) async fn run_member(self: Arc<Self>, assignment: Assignment, wake: Arc<Notify>) {
        let assignment = Arc::new(assignment);
        let lease = assignment.context.grant.lease;
        let start = {
            let (node, assignment) = (self.clone(), assignment.clone());
            move || shortage::wait_out(|| node.start_host(&assignment))
        };
        let exit = match spawn_blocking(start).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(Ok(mut host)) => {
                self.update(|state| state.member_started(lease, host.pid(), self.now()));
                let outcome = self.talk(&assignment, &mut host, &wake).await;
                let node = self.clone();
                let end = move || node.end_host(&assignment, host, outcome);
                spawn_blocking(end).await.unwrap_or_else(|error| FailureKind::Crashed.because(error.to_string()))
            }
            Ok(Err(failure)) => failure,
            Err(error) => FailureKind::CannotStart.because(format!("node {}: {error}", self.setup.spec.name)),
        };
        let locked = &mut *self.locked.lock();
        locked.member_wakes.remove(&lease);
        self.blame_kernel_if_due(lease, &exit, locked);
        locked.state.member_exited(lease, exit, self.now());
        self.follow_up(locked);
    }

    /// The inner error is that of preparing the environment.
    fn start_host(self: &Arc<Self>, assignment: &Arc<Assignment>) -> io::Result<Result<Host, Failure>> {
        let interrupt = Interrupt::new()?;
        let call = Call { assignment, node: &self.setup, interrupt: &interrupt, control: &**self, arguments: None };
        let environment = match call.prepare_environment() {
            Ok(held) => held,
            Err(failure) => return Ok(Err(failure)),
        };
        call.wait_for_gpus();
        let name = assignment.context.job.spec.program.handler().unwrap_or_default();
        match self.handlers.get(name) {
            Some(Handler::Process(launch)) => Host::start(&call, launch).map(Ok),
            Some(Handler::Actor(_)) => {
                let (ours, theirs) = UnixStream::pair()?;
                let host = Host::of_thread(ours, &self.setup)?;
                let (node, assignment) = (self.clone(), assignment.clone());
                let serve = move || {
                    node.serve_on_thread(&assignment, &interrupt, theirs);
                    drop(environment);
                };
                thread::Builder::new().name("actor".into()).stack_size(STACK_BYTES).spawn(serve)?;
                Ok(Ok(host))
            }
            Some(Handler::Function(_)) | None => Err(io::Error::other(format!("the handler {name:?} is not an actor"))),
        }
    }

    fn serve_on_thread(&self, assignment: &Assignment, interrupt: &Interrupt, socket: UnixStream) {
        let name = assignment.context.job.spec.program.handler().unwrap_or_default();
        if let Some(Handler::Actor(serve)) = self.handlers.get(name) {
            serve(&Call { assignment, node: &self.setup, interrupt, control: self, arguments: None }, socket);
        }
    }

    /// Returns once the host must be ended, or is gone.
    async fn talk(&self, assignment: &Assignment, host: &mut Host, wake: &Notify) -> io::Result<Patience> {
        let lease = assignment.context.grant.lease;
        let mut heard = Heard::default();
        let mut log = self.setup.logs.writer(assignment);
        loop {
            heard.output().for_each(|(channel, data)| log.write(channel, data));
            let now = self.now();
            let is_over = heard.is_gone || heard.problem.is_some();
            let orders = self.update(|state| {
                for (channel, data) in heard.printed {
                    print(state, assignment, channel, data);
                }
                for message in heard.messages {
                    state.member_said(lease, message, now);
                }
                (!is_over).then(|| state.member_orders(lease, now))
            });
            // A process that has closed its socket is likely to be exiting, and its own status says the most.
            let Some(orders) = orders else { return heard.problem.map_or(Ok(Patience::LetExit), Err) };
            self.direct.send(orders.direct_replies);
            if let Some(patience) = orders.end {
                return Ok(patience);
            }
            host.send(orders.messages)?;
            heard = tokio::select! {
                biased;
                heard = host.listen(orders.may_read) => heard?,
                () = wake.notified() => Heard::default(),
            };
        }
    }

    fn end_host(&self, assignment: &Assignment, host: Host, outcome: io::Result<Patience>) -> Failure {
        let lease = assignment.context.grant.lease;
        let (patience, problem) = outcome.map_or_else(|error| (Patience::KillNow, Some(error)), |it| (it, None));
        let mut log = self.setup.logs.writer(assignment);
        let print = |channel, data: &[u8]| {
            log.write(channel, data);
            self.update(|state| print(state, assignment, channel, data.to_vec().into()))
        };
        let had_problem = problem.is_some();
        let (last, exit) = host.end(patience, || self.grace(lease), problem, print);
        self.update(|state| {
            for message in last.messages {
                state.member_said(lease, message, self.now());
            }
            if had_problem || last.problem.is_some() {
                state.member_was_not_understood(lease);
            }
        });
        exit
    }
}

fn print(state: &mut NodeState, assignment: &Assignment, channel: Channel, data: Bytes) {
    if !state.member_printed(assignment.context.grant.lease, channel, data.clone()) {
        let actor = ActorId(assignment.context.job.job.0);
        tracing::info!(%actor, member = assignment.task.index, output = ?String::from_utf8_lossy(&data), "an actor printed");
    }
}
