//! A value that is being sent: from memory, from the disk, or while it is still arriving.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use super::{arrival::Arrival, disk::Extent, memory::PIECE_BYTES};

pub enum Source {
    Memory(Arc<File>, u64),
    Disk(Arc<Extent>),
    Arriving(Arc<Arrival>),
}

/// Where some of a value's bytes are. It is valid for as long as its source lasts.
pub struct Piece {
    pub file: Arc<File>,
    pub offset: u64,
    pub length: usize,
    pub is_in_memory: bool,
}

impl Piece {
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut data = vec![0; self.length];
        self.file.read_exact_at(&mut data, self.offset).map(|()| data)
    }
}

impl Source {
    /// Passes the value's pieces from this offset on to `send`.
    pub fn send_from(&self, offset: u64, mut send: impl FnMut(&Piece) -> io::Result<()>) -> io::Result<()> {
        let size = match self {
            Self::Memory(_, size) => *size,
            Self::Disk(extent) => extent.size,
            Self::Arriving(arrival) => arrival.size,
        };
        for offset in (offset..size).step_by(PIECE_BYTES) {
            let length = PIECE_BYTES.min((size - offset) as usize);
            let (file, offset) = match self {
                Self::Memory(memory, _) => (memory.clone(), offset),
                Self::Disk(extent) => (extent.file.clone(), extent.offset + offset),
                Self::Arriving(arrival) => (arrival.wait_for(offset + length as u64)?, offset),
            };
            send(&Piece { file, offset, length, is_in_memory: !matches!(self, Self::Disk(_)) })?;
        }
        Ok(())
    }
}
