//! Uses the memory of a freed value again. The kernel clears new memory first, which takes longer than filling it.
//!
//! The process that makes a large value opens its memfd twice. It keeps one file for a moment, and the other is the
//! value. That one has a shared lock, which the kernel releases only when no process has it open or mapped any more.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::fd::AsRawFd,
    sync::{Arc, LazyLock},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::fs::{
    MemfdFlags, SealFlags, XattrFlags, fcntl_add_seals, fcntl_get_seals, flistxattr, fremovexattr, fsetxattr,
    memfd_create,
};

use crate::{
    system::{self, shortage},
    wire::values::random_id,
};

/// Smaller values are cleared in about a millisecond.
const LEAST_BYTES: u64 = 8 << 20;
/// Memory is kept this long from when its value was made. A forked child keeps it until its next large value.
const KEPT_TIME: Duration = Duration::from_millis(500);
static KEPT_BYTES: LazyLock<u64> = LazyLock::new(|| (system::usable_memory() / 16).min(1 << 30));

/// Each transfer appends a number to this, for the name of its extended attribute.
const MARK: &str = "user.billet.sent.";

static RECENT: Mutex<Recent> = Mutex::new(Recent { memories: VecDeque::new(), expiring_in: None });

struct Recent {
    /// The oldest comes first.
    memories: VecDeque<Memory>,
    /// The process whose thread closes them in time. A forked child has inherited the list, and not the thread.
    expiring_in: Option<u32>,
}

struct Memory {
    file: File,
    size: u64,
    made: Instant,
}

/// Returns a memfd of this size. Its contents are undefined.
pub fn allocate(size: u64) -> io::Result<File> {
    // A forked child may have inherited the lock in a locked state, so nobody waits for it.
    let recent = (size >= LEAST_BYTES && size <= *KEPT_BYTES).then(|| RECENT.try_lock()).flatten();
    let mut recent = recent.and_then(|mut recent| recent.start_expiring().is_ok().then_some(recent));
    let file = match recent.as_mut().and_then(|recent| recent.take_unused(size)) {
        Some(file) => file,
        None => {
            shortage::wait_out(|| Ok(memfd_create("billet-value", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?))?
                .into()
        }
    };
    file.set_len(size)?;
    match recent.and_then(|recent| Some((recent, open_locked(&file).ok()?))) {
        Some((mut recent, value)) => {
            recent.add(Memory { file, size, made: Instant::now() });
            Ok(value)
        }
        None => Ok(file),
    }
}

/// The memory that one transfer has passed to `sendfile`. A socket goes on reading those pages after every file has been
/// closed, so they get a mark that outlasts even this process. Only `finish` takes it away, and a drop leaves it.
pub struct InFlight {
    mark: String,
    memories: Vec<Arc<File>>,
}

impl Default for InFlight {
    fn default() -> Self {
        Self { mark: format!("{MARK}{}", random_id()), memories: Vec::new() }
    }
}

impl InFlight {
    pub fn add(&mut self, memory: &Arc<File>) {
        if self.memories.iter().any(|marked| Arc::ptr_eq(marked, memory)) {
            return;
        }
        // Older kernels have no attributes for shared memory. A seal marks it for good, and fails only if it is there.
        if fsetxattr(memory, &self.mark, &[], XattrFlags::empty()).is_err() {
            _ = fcntl_add_seals(memory, SealFlags::SEAL);
        }
        self.memories.push(memory.clone());
    }

    /// The receiver has read all that it will.
    pub fn finish(self) {
        for memory in self.memories {
            _ = fremovexattr(&memory, &self.mark);
        }
    }
}

fn open_locked(file: &File) -> io::Result<File> {
    let value = File::options().read(true).write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    value.try_lock_shared()?;
    Ok(value)
}

impl Memory {
    fn is_unused(&self) -> bool {
        // The mark is read last, since whoever has the value may still set it.
        self.file.try_lock().is_ok() && self.file.unlock().is_ok() && matches!(self.is_in_flight(), Ok(false))
    }

    fn is_in_flight(&self) -> io::Result<bool> {
        let mut names = [0; 1024];
        let length = flistxattr(&self.file, &mut names)?;
        // A security module may have added attributes of its own.
        let is_marked = names[..length].split(|byte| *byte == 0).any(|name| name.starts_with(MARK.as_bytes()));
        Ok(is_marked || fcntl_get_seals(&self.file)?.contains(SealFlags::SEAL))
    }
}

impl Recent {
    fn take_unused(&mut self, size: u64) -> Option<File> {
        let position =
            self.memories.iter().rposition(|it| (size / 2..=size * 2).contains(&it.size) && it.is_unused())?;
        self.memories.remove(position).map(|memory| memory.file)
    }

    fn add(&mut self, memory: Memory) {
        self.memories.push_back(memory);
        while self.memories.iter().map(|it| it.size).sum::<u64>() > *KEPT_BYTES {
            self.memories.pop_front();
        }
    }

    fn start_expiring(&mut self) -> io::Result<()> {
        if self.expiring_in != Some(std::process::id()) {
            self.memories.clear();
            thread::Builder::new().name("expiry".into()).spawn(expire)?;
            self.expiring_in = Some(std::process::id());
        }
        Ok(())
    }
}

/// Closes each memory when its time is up, and returns when none is left.
fn expire() {
    loop {
        let mut recent = RECENT.lock();
        while recent.memories.pop_front_if(|it| it.made.elapsed() >= KEPT_TIME).is_some() {}
        let Some(oldest) = recent.memories.front().map(|it| it.made) else {
            recent.expiring_in = None;
            return;
        };
        drop(recent);
        thread::sleep(KEPT_TIME.saturating_sub(oldest.elapsed()));
    }
}

#[cfg(test)]
mod tests {
    use super::{super::memory::Mapping, *};

    fn made() -> (Memory, File) {
        let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(4096).unwrap();
        let value = open_locked(&file).unwrap();
        (Memory { file, size: 4096, made: Instant::now() }, value)
    }

    /// Another test's child has this process's files between its fork and its exec.
    fn wait_until_unlocked(memory: &Memory) {
        memory.file.lock().unwrap();
    }

    #[test]
    fn memory_is_unused_only_when_it_is_neither_open_nor_mapped() {
        let (memory, value) = made();
        assert!(!memory.is_unused());
        let mapping = Mapping::private(&value, 4096).unwrap();
        drop(value);
        assert!(!memory.is_unused());
        drop(mapping);
        wait_until_unlocked(&memory);
        assert!(memory.is_unused());
    }

    #[test]
    fn sent_memory_is_unused_only_if_every_receiver_has_read_it() {
        for is_second_read in [true, false] {
            let (memory, value) = made();
            let (value, mut first, mut second) = (Arc::new(value), InFlight::default(), InFlight::default());
            let has_attributes = fsetxattr(&value, "user.other", &[], XattrFlags::empty()).is_ok();
            first.add(&value);
            second.add(&value);
            first.finish();
            if is_second_read {
                second.finish()
            } else {
                drop(second)
            }
            drop(value);
            wait_until_unlocked(&memory);
            assert_eq!(memory.is_unused(), is_second_read && has_attributes);
        }
    }
}
