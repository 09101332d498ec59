//! Holds output that cannot be printed yet: in memory up to a budget, and past that in one temporary file.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
};

use bytes::Bytes;
use rustix::fs::{FallocateFlags, fallocate};

const MEMORY_BYTES: usize = 16 << 20;

pub enum Piece {
    Memory(Vec<u8>),
    Disk { offset: u64, len: u64 },
}

#[derive(Default)]
pub struct Spool {
    in_memory: usize,
    file: Option<File>,
    end: u64,
}

impl Spool {
    pub fn hold(&mut self, data: Bytes) -> io::Result<Piece> {
        if self.in_memory + data.len() <= MEMORY_BYTES {
            self.in_memory += data.len();
            // The data is copied, since the original would keep the whole of its frame in memory.
            return Ok(Piece::Memory(data.to_vec()));
        }
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok);
        let written = file.and_then(|file| self.file.insert(file).write_all_at(&data, self.end));
        written.map_err(|error| {
            io::Error::other(format!("cannot hold output in {}: {error}; set TMPDIR", std::env::temp_dir().display()))
        })?;
        let offset = self.end;
        let len = data.len() as u64;
        self.end += len;
        Ok(Piece::Disk { offset, len })
    }

    /// Writes the piece out and frees its room.
    pub fn release(&mut self, piece: Piece, mut writer: impl Write) -> io::Result<()> {
        match piece {
            Piece::Memory(data) => {
                self.in_memory -= data.len();
                writer.write_all(&data)
            }
            Piece::Disk { offset, len } => {
                let mut file = self.file.as_ref().expect("a piece on disk has its file");
                file.seek(SeekFrom::Start(offset))?;
                io::copy(&mut file.take(len), &mut writer)?;
                // Where the file system cannot do this, the room comes back when the run ends.
                _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
                Ok(())
            }
        }
    }
}
