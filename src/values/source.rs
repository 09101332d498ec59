//! A value that is being sent: from memory, from the disk, or while it is still arriving.

use std::{
    fs::File,
    io::{self, Read},
    net::TcpStream,
    os::unix::fs::FileExt,
    sync::Arc,
};

use rustix::{fs::sendfile, io::retry_on_intr, net::sockopt::set_tcp_cork};

use super::{arrival::Arrival, connection::Connection, disk::Extent, memory::PIECE_BYTES, reuse::InFlight};

pub enum Source {
    Memory(Arc<File>, u64),
    Disk(Arc<Extent>),
    Arriving(Arc<Arrival>),
}

/// Where some of a value's bytes are. It is valid for as long as its source lasts.
pub struct Piece {
    file: Arc<File>,
    offset: u64,
    length: usize,
}

impl Piece {
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut data = vec![0; self.length];
        self.file.read_exact_at(&mut data, self.offset).map(|()| data)
    }

    fn send_uncopied(&self, socket: &TcpStream) -> io::Result<()> {
        let (mut offset, end) = (self.offset, self.offset + self.length as u64);
        while offset < end {
            let left = (end - offset) as usize;
            if retry_on_intr(|| sendfile(socket, &self.file, Some(&mut offset), left))? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

impl Source {
    /// Sends the value from this offset on, and waits until the receiver has sent a byte or has hung up.
    pub fn send_on(&self, connection: &mut Connection, offset: u64) -> io::Result<()> {
        let mut in_flight = InFlight::default();
        // Corking fills every packet. It would hold back the end of what has come so far of an arriving value.
        let is_corked = matches!(self, Self::Memory(..)) && set_tcp_cork(&*connection, true).is_ok();
        self.send_from(offset, |piece| match connection {
            // A value's memory never changes, so without TLS the kernel can send its very pages.
            Connection::Plain(socket) if !matches!(self, Self::Disk(_)) => {
                in_flight.add(&piece.file);
                piece.send_uncopied(socket)
            }
            _ => connection.write(&piece.read()?),
        })?;
        if is_corked {
            set_tcp_cork(&*connection, false)?;
        }
        connection.read(&mut [0]).map(|_| in_flight.finish())
    }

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
            send(&Piece { file, offset, length })?;
        }
        Ok(())
    }
}
