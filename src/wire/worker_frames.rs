//! The framing between an agent and a worker process: each message follows its length.

use std::{io, os::fd::AsFd};

use bytes::{Buf, BufMut, BytesMut};
use prost::Message;
use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};

use super::pieces::Pieces;
use crate::model::limits;

const LENGTH_BYTES: usize = 4;
/// A read that gives less than this has emptied the socket.
pub const READ_BYTES: usize = 256 << 10;
/// Leaves room beside the largest payload for an error's text.
const LARGEST_MESSAGE_BYTES: usize = limits::PAYLOAD_BYTES + limits::FRAME_BYTES;

pub fn encode(message: &impl Message, frames: &mut Pieces) {
    let length = message.encoded_len();
    frames.reserve(LENGTH_BYTES + length);
    frames.put_u32(length as u32);
    frames.append(message);
}

/// What has been read from a socket and not yet decoded.
pub struct Reader {
    unread: BytesMut,
    scratch: Box<[u8]>,
}

impl Default for Reader {
    fn default() -> Self {
        Self { unread: BytesMut::new(), scratch: vec![0; READ_BYTES].into() }
    }
}

impl Reader {
    /// Reads once, without waiting. Returns how much there was, or `None` if the other end has closed the socket.
    pub fn receive(&mut self, socket: impl AsFd) -> io::Result<Option<usize>> {
        match recv(socket, &mut self.scratch[..], RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => Ok(None),
            Ok((count, _)) => {
                self.unread.extend_from_slice(&self.scratch[..count]);
                Ok(Some(count))
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(Some(0)),
            Err(error) => Err(error.into()),
        }
    }

    /// The next message, if all of it has come.
    pub fn next<M: Message + Default>(&mut self) -> io::Result<Option<M>> {
        let Some(length) = self.unread.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) else {
            return Ok(None);
        };
        limits::check("bytes in a message", length, LARGEST_MESSAGE_BYTES).map_err(io::Error::other)?;
        if self.unread.len() < LENGTH_BYTES + length {
            // The buffer also gets room for the start of the next message, since growing it later would copy this one.
            if length > READ_BYTES && self.unread.capacity() < LENGTH_BYTES + length {
                self.unread.reserve(length + READ_BYTES);
            }
            return Ok(None);
        }
        self.unread.advance(LENGTH_BYTES);
        let frame = self.unread.split_to(length).freeze();
        if length > READ_BYTES {
            // The few bytes that are left are copied, so that an idle worker does not keep the large buffer.
            self.unread = self.unread[..].into();
        }
        Ok(Some(M::decode(frame)?))
    }
}
