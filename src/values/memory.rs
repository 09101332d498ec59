//! A value in memory. It is a memfd, which needs no `/dev/shm`, and is gone with the last process that has it.
#![expect(unsafe_code, reason = "mapping memory has no safe interface")]

use std::{
    cell::Cell,
    fs::File,
    io,
    os::unix::fs::FileExt,
    ptr::{null_mut, without_provenance_mut},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::reuse;

/// New memory is written three times as fast in huge pages, and is mapped with next to no page faults.
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Linux 6.1 makes a huge page on this request, whatever its settings for shared memory. Only glibc's headers name it.
const MADV_COLLAPSE: i32 = 25;
/// Values are copied in pieces of this size, which fit the processor's cache.
pub const PIECE_BYTES: usize = 256 << 10;
/// A thread that writes a new value gets at least this much of it.
const BYTES_PER_THREAD: usize = 8 << 20;
const MOST_THREADS: usize = 8;
/// Linux allows a process 65,530 mappings by default. Beyond this many, values are copied, and the copies merge.
const MOST_MAPPINGS: usize = 20_000;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static FREED_ADDRESS: Cell<usize> = const { Cell::new(0) };
}

/// A value's bytes in this process. They can be changed, and no other mapping sees that.
pub struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: the mapping owns its addresses as a `Box<[u8]>` would.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn private(file: &File, size: u64) -> io::Result<Self> {
        if MAPPINGS.load(Relaxed) < MOST_MAPPINGS {
            return Self::of_file(file, 0, size as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
        }
        let mut copy = Self::anonymous(size as usize, ProtFlags::READ | ProtFlags::WRITE)?;
        file.read_exact_at(copy.as_mut(), 0)?;
        Ok(copy)
    }

    /// Where it starts, for code in another language that reads and writes it.
    pub fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    fn anonymous(length: usize, access: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses addresses that are not in use.
        let start = unsafe { mmap_anonymous(null_mut(), length, access, MapFlags::PRIVATE) }?.cast();
        MAPPINGS.fetch_add(1, Relaxed);
        Ok(Self { start, length })
    }

    /// The file must reach to the end of the range, and nothing else may write to the range while it is mapped.
    fn of_file(file: &File, offset: u64, length: usize, flags: MapFlags) -> io::Result<Self> {
        if length >= HUGE_PAGE_BYTES
            && let Some(mapping) = Self::at_freed_address(file, offset, length, flags)
        {
            return Ok(mapping);
        }
        // Huge pages work only at aligned addresses, so more are reserved than needed, and the rest is given back.
        let slack = if length >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
        let mut mapping = Self::anonymous(length + slack, ProtFlags::empty())?;
        let before = mapping.start.align_offset(slack.max(1));
        let pages = length.next_multiple_of(rustix::param::page_size());
        // SAFETY: all three ranges lie in the reservation, to which nothing else refers.
        unsafe {
            let start = mapping.start.add(before);
            mmap(start.cast(), length, ProtFlags::READ | ProtFlags::WRITE, flags | MapFlags::FIXED, file, offset)?;
            for (unused, bytes) in [(mapping.start, before), (start.add(pages), slack - before)] {
                if bytes > 0 {
                    _ = munmap(unused.cast(), bytes);
                }
            }
            (mapping.start, mapping.length) = (start, length);
        }
        Ok(mapping)
    }

    /// This takes one system call in place of four, if the place of the last large mapping is still free.
    fn at_freed_address(file: &File, offset: u64, length: usize, flags: MapFlags) -> Option<Self> {
        let hint = Some(FREED_ADDRESS.replace(0)).filter(|address| *address != 0)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without `FIXED` the address is only a hint, and the kernel chooses another if it is in use.
        let start = unsafe { mmap(without_provenance_mut(hint), length, access, flags, file, offset) }.ok()?;
        MAPPINGS.fetch_add(1, Relaxed);
        let mapping = Self { start: start.cast(), length };
        start.addr().is_multiple_of(HUGE_PAGE_BYTES).then_some(mapping)
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is mapped until the drop, and a value is never written once it is whole.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

impl AsMut<[u8]> for Mapping {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `as_ref`, and the range is writable.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
        if self.start.addr().is_multiple_of(HUGE_PAGE_BYTES) {
            FREED_ADDRESS.set(self.start.addr());
        }
        // SAFETY: no reference into the mapping outlives it.
        _ = unsafe { munmap(self.start.cast(), self.length) };
    }
}

/// Makes the memory for a value, which a [`Writer`] then fills.
pub fn allocate(size: u64) -> io::Result<Arc<File>> {
    reuse::allocate(size).map(Arc::new)
}

/// Fills new memory in order.
pub struct Writer {
    file: Arc<File>,
    position: usize,
    end: usize,
    /// The huge page that the position is in, if it is in one.
    page: Option<Mapping>,
}

impl Writer {
    pub fn new(file: Arc<File>, size: u64) -> Self {
        Self { file, position: 0, end: size as usize, page: None }
    }

    /// Returns `None` if the kernel is too old, or has no huge page just now.
    fn new_huge_page(&self) -> Option<Mapping> {
        // The kernel turns only a range that is in use into a huge page.
        self.file.write_all_at(&[0], self.position as u64).ok()?;
        let page = Mapping::of_file(&self.file, self.position as u64, HUGE_PAGE_BYTES, MapFlags::SHARED).ok()?;
        // SAFETY: the advice changes how the page is backed, and not what is in it.
        (unsafe { libc::madvise(page.start.cast(), page.length, MADV_COLLAPSE) } == 0).then_some(page)
    }

    pub fn position(&self) -> usize {
        self.position
    }

    /// How many bytes the next step may have at most. It stays within one huge page.
    fn begin_step(&mut self) -> usize {
        let within = self.position % HUGE_PAGE_BYTES;
        if within == 0 {
            self.page = (self.position + HUGE_PAGE_BYTES <= self.end).then(|| self.new_huge_page()).flatten();
        }
        (HUGE_PAGE_BYTES - within).min(self.end - self.position)
    }

    fn write(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let step = data.split_off(..data.len().min(self.begin_step())).expect("the range is within the data");
            match &mut self.page {
                Some(page) => page.as_mut()[self.position % HUGE_PAGE_BYTES..][..step.len()].copy_from_slice(step),
                None => self.file.write_all_at(step, self.position as u64)?,
            }
            self.position += step.len();
        }
        Ok(())
    }

    /// Has `read` fill in the next piece. After an error, that piece can be tried again.
    pub fn fill_piece(&mut self, read: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
        let length = self.begin_step().min(PIECE_BYTES);
        match &mut self.page {
            Some(page) => read(&mut page.as_mut()[self.position % HUGE_PAGE_BYTES..][..length])?,
            None => {
                let mut piece = vec![0; length];
                read(&mut piece)?;
                self.file.write_all_at(&piece, self.position as u64)?;
            }
        }
        self.position += length;
        Ok(())
    }
}

/// Makes a value of these parts, one after another.
pub fn create(parts: &[&[u8]]) -> io::Result<Arc<File>> {
    let size: usize = parts.iter().map(|part| part.len()).sum();
    let file = allocate(size as u64)?;
    let threads = match size / BYTES_PER_THREAD {
        ..2 => 1,
        wanted => wanted.min(MOST_THREADS).min(thread::available_parallelism()?.get()),
    };
    let share = size.div_ceil(threads).next_multiple_of(HUGE_PAGE_BYTES);
    let next = AtomicUsize::new(0);
    let work = || loop {
        let position = next.fetch_add(share, Relaxed);
        if position >= size {
            return io::Result::Ok(());
        }
        let mut writer = Writer { file: file.clone(), position, end: size.min(position + share), page: None };
        let mut start = 0;
        for part in parts {
            let [from, to] = [position, writer.end].map(|limit| limit.saturating_sub(start).min(part.len()));
            writer.write(&part[from..to])?;
            start += part.len();
        }
    };
    thread::scope(|scope| {
        // The share of a thread that cannot be started is left to the others.
        let helpers: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        work()?;
        helpers.into_iter().try_for_each(|helper| helper.join().expect("copying does not panic"))
    })?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_any_size_come_back_whole_and_a_write_stays_in_its_mapping() {
        let data: Vec<u8> = (0..17u32 << 20).map(|at| (at % 251) as u8).collect();
        for size in [1, 4097, HUGE_PAGE_BYTES - 1, HUGE_PAGE_BYTES, HUGE_PAGE_BYTES + 1, data.len()] {
            let (first, second) = data[..size].split_at(size / 3);
            let file = create(&[first, &[], second]).unwrap();
            Mapping::private(&file, size as u64).unwrap().as_mut().fill(255);
            assert!(Mapping::private(&file, size as u64).unwrap().as_ref() == &data[..size], "{size} bytes");
        }
    }
}
