//! How much memory this process and its neighbours may use, and how much they do. The file cache never counts as used.

use std::{
    fs,
    path::{Path, PathBuf},
};

use procfs::process::Process;

/// Use and limit, both from the machine or both from one cgroup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryUse {
    pub used: u64,
    pub limit: u64,
}

impl MemoryUse {
    pub fn free(self) -> u64 {
        self.limit.saturating_sub(self.used)
    }
}

/// The names that differ between the two versions of cgroups.
struct Layout {
    mount: &'static str,
    limit: &'static str,
    /// These are fields of `memory.stat`.
    anonymous_and_shared: [&'static str; 2],
    events: &'static str,
}

const VERSION_1: Layout = Layout {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    anonymous_and_shared: ["total_rss", "total_shmem"],
    events: "memory.oom_control",
};
const VERSION_2: Layout = Layout {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    anonymous_and_shared: ["anon", "shmem"],
    events: "memory.events",
};

/// All that limits this process: the machine, its cgroup and the cgroups above that.
pub struct MemoryScopes {
    root: PathBuf,
    /// The innermost comes first.
    cgroups: Vec<(PathBuf, &'static Layout)>,
}

/// Reads a number from a file whose lines each have a name and a value.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

/// A file that cannot be read counts as empty. A cgroup with no limit may have no such file.
fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

impl MemoryScopes {
    pub fn of_this_process() -> Self {
        // An error is ignored, since some sandboxes have no list of cgroups.
        let cgroups = Process::myself().and_then(|process| process.cgroups()).into_iter().flatten();
        let with_memory = cgroups.filter_map(|cgroup| match cgroup.hierarchy {
            0 => Some((cgroup.pathname, &VERSION_2)),
            _ => cgroup.controllers.iter().any(|name| name == "memory").then_some((cgroup.pathname, &VERSION_1)),
        });
        Self::under(Path::new("/"), with_memory)
    }

    fn under(root: &Path, own: impl IntoIterator<Item = (String, &'static Layout)>) -> Self {
        let cgroups = own.into_iter().flat_map(|(path, layout)| {
            let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
            ancestors.map(|path| (root.join(layout.mount).join(path), layout)).collect::<Vec<_>>()
        });
        let cgroups = cgroups.filter(|(folder, layout)| folder.join(layout.limit).exists()).collect();
        Self { root: root.into(), cgroups }
    }

    /// Lists the cgroups whose limit is below the machine's memory.
    fn limited(&self) -> impl Iterator<Item = (&Path, &Layout, u64)> {
        self.cgroups.iter().filter_map(|(folder, layout)| {
            let limit =
                read(folder.join(layout.limit)).trim().parse().ok().filter(|limit| *limit < machine_memory())?;
            Some((folder.as_path(), *layout, limit))
        })
    }

    /// Returns the scope that has least room. That is `None` if nothing can be read just now.
    pub fn tightest(&self) -> Option<MemoryUse> {
        let cgroups = self.limited().filter_map(|(folder, layout, limit)| {
            let stat = read(folder.join("memory.stat"));
            let [anonymous, shared] = layout.anonymous_and_shared.map(|name| field(&stat, name));
            Some(MemoryUse { used: anonymous? + shared.unwrap_or(0), limit })
        });
        cgroups.chain(self.machine()).min_by_key(|scope| scope.free())
    }

    /// Swap counts as memory, since a machine that has some left ends nothing.
    fn machine(&self) -> Option<MemoryUse> {
        let text = read(self.root.join("proc/meminfo"));
        let bytes = |name| Some(field(&text, name)? << 10);
        let limit = bytes("MemTotal:")? + bytes("SwapTotal:")?;
        Some(MemoryUse { used: limit.saturating_sub(bytes("MemAvailable:")? + bytes("SwapFree:")?), limit })
    }

    /// How many processes the kernel has ended for lack of memory, in this process's cgroup or else on the machine.
    pub fn oom_kills(&self) -> Option<u64> {
        let own = self.cgroups.first().map(|(folder, layout)| folder.join(layout.events));
        field(&read(own.unwrap_or_else(|| self.root.join("proc/vmstat"))), "oom_kill")
    }
}

fn machine_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit)
}

/// The machine's memory, or the lowest limit of this process's cgroup and those above it.
pub fn usable_memory() -> u64 {
    MemoryScopes::of_this_process().limited().map(|(.., limit)| limit).fold(machine_memory(), u64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: &str =
        "MemTotal:  1000 kB\nMemFree:  10 kB\nMemAvailable:  900 kB\nSwapTotal:  0 kB\nSwapFree:  0 kB\n";

    fn tightest(layout: &'static Layout, files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let in_cgroups = files.iter().map(|(path, text)| (root.path().join(layout.mount).join(path), *text));
        for (path, text) in in_cgroups.chain([(root.path().join("proc/meminfo"), MEMINFO)]) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let scope = MemoryScopes::under(root.path(), [("/pod/agent".into(), layout)]).tightest().unwrap();
        (scope.used, scope.limit)
    }

    #[test]
    fn use_and_limit_come_from_the_same_scope() {
        let own_stat = ("pod/agent/memory.stat", "anon 100\nanon_thp 7\nfile 5000\nshmem 20\nshmem_thp 7\n");
        assert_eq!(tightest(&VERSION_2, &[("pod/agent/memory.max", "max\n"), own_stat]), (102_400, 1_024_000));
        let own = [("pod/agent/memory.max", "8000\n"), own_stat];
        assert_eq!(tightest(&VERSION_2, &own), (120, 8000));
        let above = [("pod/memory.max", "9000\n"), ("pod/memory.stat", "anon 6000\nshmem 20\n")];
        assert_eq!(tightest(&VERSION_2, &[own, above].concat()), (6020, 9000));

        let stat =
            ("pod/agent/memory.stat", "rss 1\ntotal_cache 5000\ntotal_rss 100\ntotal_rss_huge 7\ntotal_shmem 20\n");
        assert_eq!(tightest(&VERSION_1, &[("pod/agent/memory.limit_in_bytes", "8000\n"), stat]), (120, 8000));
        let unlimited = ("pod/agent/memory.limit_in_bytes", "9223372036854771712\n");
        assert_eq!(tightest(&VERSION_1, &[unlimited, stat]), (102_400, 1_024_000));
    }
}
