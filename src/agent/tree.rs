//! The processes of one command or worker: its process group, their descendants, and any that left both but carry its mark.

use std::{collections::BTreeSet, ffi::OsStr};

use procfs::process::{Process, all_processes};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// A variable that every process of the tree inherits, with its value.
#[derive(Clone)]
pub struct Mark {
    pub name: &'static str,
    pub value: String,
}

pub struct Tree {
    group: Pid,
    mark: Mark,
    /// Each one found so far, with its start time in case its id is used again.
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
        // An error means that it has ended meanwhile. The group is signalled as one, which catches a fork in progress.
        _ = kill_process_group(self.group, signal);
        strays.into_iter().filter_map(Pid::from_raw).for_each(|pid| _ = kill_process(pid, signal));
        !self.members.is_empty()
    }

    /// Whether every member found so far has ended.
    pub fn known_members_ended(&mut self) -> bool {
        let lives = |(pid, started): &(i32, u64)| {
            Process::new(*pid)
                .and_then(|process| process.stat())
                .is_ok_and(|stat| stat.starttime == *started && stat.state != 'Z')
        };
        self.members.retain(lives);
        self.members.is_empty()
    }

    /// Updates the members, and returns those outside the group.
    fn find(&mut self) -> Vec<i32> {
        let (group, agent) = (self.group.as_raw_nonzero().get(), Process::myself().and_then(|process| process.stat()));
        let earliest = agent.map_or(0, |stat| stat.starttime);
        let processes = all_processes().into_iter().flatten().flatten();
        let stats = processes.filter_map(|process| {
            let stat = process.stat().ok().filter(|stat| stat.state != 'Z' && stat.starttime >= earliest)?;
            let is_marked = || {
                process
                    .environ()
                    .is_ok_and(|env| env.get(OsStr::new(self.mark.name)).is_some_and(|mark| *mark == *self.mark.value))
            };
            let is_ours = stat.pgrp == group || self.members.contains(&(stat.pid, stat.starttime)) || is_marked();
            Some((is_ours, stat))
        });
        let (mut ours, mut others): (Vec<_>, Vec<_>) = stats.partition(|(is_ours, _)| *is_ours);
        let mut next = 0;
        while let Some(parent) = ours.get(next).map(|(_, stat)| stat.pid) {
            ours.extend(others.extract_if(.., |(_, stat)| stat.ppid == parent));
            next += 1;
        }
        self.members = ours.iter().map(|(_, stat)| (stat.pid, stat.starttime)).collect();
        ours.iter().filter(|(_, stat)| stat.pgrp != group).map(|(_, stat)| stat.pid).collect()
    }
}
