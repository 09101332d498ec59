//! The processes of one command or worker: its process group, their descendants, and any other process that has its
//! [`Mark`] in the environment.

use std::{collections::BTreeSet, ffi::OsStr, io};

use procfs::{
    ProcError, ProcResult,
    process::{Process, Stat, all_processes},
};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::system::shortage;

/// A variable that every process of the tree inherits, with its value.
#[derive(Clone)]
pub struct Mark {
    pub name: &'static str,
    pub value: String,
}

pub struct Tree {
    group: Pid,
    mark: Mark,
    /// The id of each member found so far, with its start time in case the id is used again.
    members: BTreeSet<(i32, u64)>,
}

impl Tree {
    pub fn new(group: Pid, mark: Mark) -> Self {
        Self { group, mark, members: BTreeSet::new() }
    }

    /// Whether every member has ended, also any that were started since the last look.
    pub fn has_ended(&mut self) -> bool {
        self.known_members_ended() && self.find().is_empty() && self.known_members_ended()
    }

    /// Finds the members and signals them. Returns whether there were any.
    pub fn signal(&mut self, signal: Signal) -> bool {
        let strays = self.find();
        // The group is signalled as a whole, to catch a fork in progress. An error means that the target has ended.
        _ = kill_process_group(self.group, signal);
        strays.into_iter().filter_map(Pid::from_raw).for_each(|pid| _ = kill_process(pid, signal));
        !self.members.is_empty()
    }

    /// Whether every member found so far has ended.
    pub fn known_members_ended(&mut self) -> bool {
        self.members.retain(|(pid, started)| {
            let stat = shortage::wait_out(|| unless_gone(Process::new(*pid).and_then(|process| process.stat())));
            stat.ok().flatten().is_some_and(|stat| stat.starttime == *started && is_alive(&stat))
        });
        self.members.is_empty()
    }

    /// Updates the members, and returns those outside the group.
    fn find(&mut self) -> Vec<i32> {
        let (mut ours, mut others) = shortage::wait_out(|| self.scan()).unwrap_or_default();
        let mut next = 0;
        while let Some(parent) = ours.get(next).map(|stat| stat.pid) {
            ours.extend(others.extract_if(.., |stat| stat.ppid == parent));
            next += 1;
        }
        self.members = ours.iter().map(|stat| (stat.pid, stat.starttime)).collect();
        ours.iter().filter(|stat| stat.pgrp != self.group.as_raw_nonzero().get()).map(|stat| stat.pid).collect()
    }

    /// Lists the live processes that are younger than the agent. The first list has those in the group or with the
    /// mark, and the second the others.
    fn scan(&self) -> io::Result<(Vec<Stat>, Vec<Stat>)> {
        let earliest = unless_gone(Process::myself().and_then(|agent| agent.stat()))?.map_or(0, |stat| stat.starttime);
        let mut ours = Vec::new();
        let mut others = Vec::new();
        for process in unless_gone(all_processes())?.into_iter().flatten() {
            let Some(process) = unless_gone(process)? else { continue };
            let Some(stat) = unless_gone(process.stat())?.filter(|stat| is_alive(stat) && stat.starttime >= earliest)
            else {
                continue;
            };
            let is_ours = stat.pgrp == self.group.as_raw_nonzero().get()
                || self.members.contains(&(stat.pid, stat.starttime))
                || unless_gone(process.environ())?.is_some_and(|env| {
                    env.get(OsStr::new(self.mark.name)).is_some_and(|mark| *mark == *self.mark.value)
                });
            if is_ours { &mut ours } else { &mut others }.push(stat);
        }
        Ok((ours, others))
    }
}

/// A process whose main thread has ended shows as a zombie while its other threads run on.
fn is_alive(stat: &Stat) -> bool {
    stat.state != 'Z' || stat.num_threads > 1
}

/// Gives `None` if the process is gone or is another user's. A shortage stays an error, since it says nothing about the
/// process.
fn unless_gone<T>(outcome: ProcResult<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(ProcError::Io(error, _)) if shortage::of(&error).is_some() => Err(error),
        outcome => Ok(outcome.ok()),
    }
}
