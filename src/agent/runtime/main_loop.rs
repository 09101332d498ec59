//! The node's main loop. It ticks the state and keeps the stream going, until the agent has been drained.

use std::sync::Arc;

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::node::{Locked, Node};
use crate::{
    agent::exec::{Handler, process::Launch},
    model::messages::ToNode,
};

/// Ends the tasks and their threads when it is dropped. It is dropped too if the agent's future is cancelled.
struct StopGuard<'a>(&'a Node);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.receive(ToNode::Dismissed("the agent has stopped".into()), self.0.now()));
        self.0.locked.lock().threads.close();
        self.0.setup.values.close();
    }
}

impl Node {
    /// Cancelling `drain` starts a drain, and cancelling `hurry` cuts it short.
    pub async fn run(self: Arc<Self>, drain: CancellationToken, hurry: CancellationToken) -> anyhow::Result<()> {
        let _guard = StopGuard(&self);
        let _memory_watch = self.watch_memory()?;
        let _direct = AbortOnDropHandle::new(tokio::spawn(self.clone().serve_direct_callers()));
        self.launches().for_each(|launch| launch.prepare(&self.setup));
        let outcome = tokio::select! {
            outcome = self.stay_connected() => outcome,
            never = self.watch_token() => never,
            () = self.tick_until_drained(&drain, &hurry) => Ok(()),
        };
        // A Rust handler may be waiting for a value, and no server is left to say where that is.
        self.setup.values.close();
        self.wait_for_running_tasks().await;
        let node = self.clone();
        tokio::task::spawn_blocking(move || node.end_all_processes()).await?;
        self.setup.guardian.dismiss();
        tracing::info!("stopped");
        Ok(outcome?)
    }

    /// Ticks the state, and returns only if a drain is over and no server has answered a goodbye. Normally the server
    /// dismisses the node first, and `stay_connected` returns.
    async fn tick_until_drained(&self, drain: &CancellationToken, hurry: &CancellationToken) {
        let mut is_draining = false;
        let mut is_hurrying = false;
        let mut has_logged_wait = false;
        loop {
            let alarm = {
                let locked = &mut *self.locked.lock();
                self.tick(locked);
                let state = &locked.state;
                let is_connected = state.heartbeat().is_some();
                let is_idle = !state.is_running_tasks();
                if (!is_connected && state.may_leave()) || (is_idle && state.is_overdue(self.now())) {
                    return;
                }
                if state.is_draining() && !is_connected && is_idle && !has_logged_wait {
                    has_logged_wait = true;
                    tracing::info!("waiting until the drain's end for a server to take the last results");
                }
                locked.alarm = state.next_tick();
                self.follow_up(locked);
                locked.alarm
            };
            tokio::select! {
                () = tokio::time::sleep_until((self.started + alarm).into()) => {}
                () = self.wake_timer.notified() => {}
                () = drain.cancelled(), if !is_draining => is_draining = true,
                () = hurry.cancelled(), if !is_hurrying => is_hurrying = true,
            }
            // This is repeated, since a dismissed node starts over with a new state.
            if is_hurrying {
                self.update(|state| state.hurry(self.now()));
            } else if is_draining {
                self.update(|state| state.drain(self.now()));
            }
        }
    }

    fn tick(&self, locked: &mut Locked) {
        let now = self.now();
        locked.state.set_keeps_values(self.setup.values.keeps_any());
        locked.state.tick(now);
        locked.processes.retire_unwanted(&locked.state, now);
    }

    fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.handlers
            .values()
            .filter_map(|handler| if let Handler::Process(launch) = handler { Some(launch) } else { None })
    }

    fn end_all_processes(&self) {
        let mut guard = self.locked.lock();
        let locked = &mut *guard;
        locked.processes.close(&locked.state, self.now());
        self.follow_up(locked);
        self.process_exited.wait_while(&mut guard, |locked| !locked.processes.is_empty());
        drop(guard);
        self.launches().for_each(Launch::close);
    }
}
