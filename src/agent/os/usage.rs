//! How much memory process trees use.

use procfs::process::{Process, all_processes};
use rustc_hash::FxHashMap;

/// A process that is nested deeper than this below its tree's leader, and has left its group, is not counted.
const DEPTH: usize = 64;

/// Returns the anonymous memory of each leader's tree: its process group and all that descends from that.
///
/// Values are shared memory, and so count for no tree.
pub fn memory_of_trees(leaders: impl IntoIterator<Item = u32>) -> FxHashMap<u32, u64> {
    let mut trees: FxHashMap<i32, Vec<i32>> = leaders.into_iter().map(|pid| (pid as i32, Vec::new())).collect();
    let stats = all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    let parent_and_group: FxHashMap<_, _> = stats.map(|stat| (stat.pid, (stat.ppid, stat.pgrp))).collect();
    for (pid, first) in &parent_and_group {
        let line = std::iter::successors(Some(first), |(parent, _)| parent_and_group.get(parent));
        if let Some((_, leader)) = line.take(DEPTH).find(|(_, group)| trees.contains_key(group)) {
            trees.entry(*leader).or_default().push(*pid);
        }
    }
    let memory = |pids: &[i32]| pids.iter().filter_map(|pid| anonymous_memory(*pid, pids.len() > 1)).sum();
    trees.into_iter().map(|(leader, pids)| (leader as u32, memory(&pids))).collect()
}

/// Forked processes share pages. Dividing those among them is slow, so that is done only if `may_share`.
fn anonymous_memory(pid: i32, may_share: bool) -> Option<u64> {
    let process = Process::new(pid).ok()?;
    let divided = || process.smaps_rollup().ok()?.memory_map_rollup.0.first()?.extension.map.get("Pss_Anon").copied();
    may_share.then(divided).flatten().or_else(|| Some(process.status().ok()?.rssanon? << 10))
}
