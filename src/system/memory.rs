//! How much memory this process may use.

use std::{fs, path::Path};

use procfs::process::Process;

/// The machine's memory, or the lowest limit of this process's cgroup and those above it.
pub fn usable_memory() -> u64 {
    // An error is ignored, since some sandboxes have no list of cgroups.
    let cgroups = Process::myself().and_then(|process| process.cgroups());
    let limits = cgroups.into_iter().flatten().flat_map(|cgroup| {
        let (root, file) = match cgroup.hierarchy {
            0 => ("/sys/fs/cgroup", "memory.max"),
            _ if cgroup.controllers.iter().any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return Vec::new(),
        };
        Path::new(cgroup.pathname.trim_start_matches('/'))
            .ancestors()
            .map(|path| Path::new(root).join(path).join(file))
            .collect()
    });
    // A cgroup with no limit has "max" there, or no such file.
    let limits = limits.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    let machine = rustix::system::sysinfo();
    limits.fold(machine.totalram * u64::from(machine.mem_unit), u64::min)
}
