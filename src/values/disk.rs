//! Spilled values. Many share one unlinked file, so they take few descriptors and a crash leaves nothing behind.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::ensure;
use bytesize::ByteSize;
use rustix::fs::{FallocateFlags, fallocate};

use super::memory::{self, Writer};
use crate::system;

/// A file only grows, with holes where values were freed. A new one is begun at this size.
const FILE_BYTES: u64 = 4 << 30;
const BLOCK_BYTES: u64 = 4096;

pub struct Disk {
    folder: PathBuf,
    limit: u64,
    used: Arc<AtomicU64>,
    /// The file that is being added to, and where it ends.
    file: Weak<File>,
    end: u64,
}

/// One value on the disk. Its space is freed when this is dropped.
pub struct Extent {
    pub file: Arc<File>,
    pub offset: u64,
    pub size: u64,
    used: Arc<AtomicU64>,
}

impl Disk {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self { folder, limit, used: Arc::default(), file: Weak::new(), end: 0 }
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn write(&mut self, data: &[u8]) -> anyhow::Result<Extent> {
        let size = data.len() as u64;
        ensure!(self.used() + size <= self.limit, "its limit on disk is {}", ByteSize(self.limit));
        let file = match self.file.upgrade().filter(|_| self.end < FILE_BYTES) {
            Some(file) => file,
            None => {
                self.end = 0;
                Arc::new(tempfile::tempfile_in(&self.folder)?)
            }
        };
        self.file = Arc::downgrade(&file);
        system::check_free_space(&file, size)?;
        self.used.fetch_add(size, Relaxed);
        let extent = Extent { file, offset: self.end, size, used: self.used.clone() };
        self.end += size.next_multiple_of(BLOCK_BYTES);
        extent.file.write_all_at(data, extent.offset)?;
        Ok(extent)
    }
}

impl Extent {
    /// Reads the value into new memory. A mapping of the file would change when the value is freed.
    pub fn restore(&self) -> io::Result<Arc<File>> {
        let memory = memory::allocate(self.size)?;
        let mut writer = Writer::new(memory.clone(), self.size);
        while (writer.position() as u64) < self.size {
            let offset = self.offset + writer.position() as u64;
            writer.fill_piece(|piece| self.file.read_exact_at(piece, offset))?;
        }
        Ok(memory)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.used.fetch_sub(self.size, Relaxed);
        // On a file system without holes, the space is freed with the whole file.
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        _ = fallocate(&self.file, flags, self.offset, self.size.next_multiple_of(BLOCK_BYTES));
    }
}
