//! The pass, which does all that events and the time have made due.

use crate::{
    model::Time,
    scheduler::{
        Commit, Scheduler,
        capacity::{Served, Waiter},
        nodes::NodeEvent,
    },
};

/// One pass searches for about ten milliseconds at most, and leaves the rest for the next.
const PASS_STEPS: u64 = 800_000;

impl Scheduler {
    /// Sets the time for the events that follow.
    pub fn advance(&mut self, now: Time) {
        self.now = now;
    }

    pub fn pass(&mut self) {
        let is_tick_due = self.now >= self.next_tick;
        if is_tick_due {
            self.next_tick = self.now + self.config.tick();
            self.tick();
        }
        while let Some(node) = self.nodes.next_to_resume(self.now) {
            self.change_node(node, NodeEvent::Resumed);
        }
        self.end_pause_when_all_are_back();
        self.pools.wake(self.now);
        self.allocate();
        self.review_values();
        // This comes last, so that only the jobs that still wait are explained.
        if is_tick_due {
            self.send_waiting_reasons();
            self.send_reasons_to_handles();
        }
    }

    /// When the next pass is due, if no event comes first.
    pub fn deadline(&self) -> Time {
        [self.pools.deadline(), self.nodes.deadline(), self.restart_pause.deadline()]
            .into_iter()
            .flatten()
            .fold(self.next_tick, Time::min)
    }

    /// Tells the scheduler that the writes up to and including this commit are durable.
    pub fn committed(&mut self, commit: Commit) {
        self.effects.committed(commit);
        self.acknowledge_stored_reports();
    }

    fn tick(&mut self) {
        self.lose_silent_nodes();
        self.owners.update_credit(&mut self.effects);
        self.lose_silent_owners();
        self.remove_idle_groups();
        self.close_idle_actors();
        self.review_dependents();
        self.expire_jobs();
        self.expire_uploads();
        self.retry_loans();
        self.watch_evictions();
        self.untangle_repairs();
        self.values.tick(self.now);
        self.counters.sample(self.now, self.pools.cluster().hosts());
        self.clean_up();
        self.store_history();
    }

    /// Actors go first, since the ready members of a pool are where its calls can go.
    fn review_due(&mut self) {
        loop {
            if let Some(actor) = self.actors.next_due() {
                self.review_actor(actor);
            } else if let Some(key) = self.leases.next_due() {
                self.schedule_key(key);
            } else {
                return;
            }
            self.clean_up();
        }
    }

    /// Fills pipelines and serves the pools' queues, until nothing is left to do or the steps are spent.
    pub(super) fn allocate(&mut self) {
        let mut steps = 0;
        loop {
            self.review_due();
            let mut has_served = false;
            while let Some((pool, served)) = self.pools.serve(self.now, &mut steps, PASS_STEPS) {
                has_served = true;
                match served {
                    Served::Booked(Waiter::Group(group), booking) => self.reserve_bundles(group, booking),
                    Served::Booked(Waiter::Actor(actor), booking) => self.place_members(actor, pool, booking),
                    Served::Booked(Waiter::Key(key), booking) => self.start_leases(key, pool, booking),
                    Served::MayEvict(waiter) => self.preempt_for(pool, waiter, &mut steps),
                }
                self.clean_up();
            }
            // A key borrows CPU only after its pool has failed to serve it.
            if !has_served && !self.arrange_loans() {
                return;
            }
        }
    }
}
