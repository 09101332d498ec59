//! Encoded messages that refer to their large fields and do not copy them.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes, buf::UninitSlice};
use prost::Message;

/// A smaller field costs less to copy than to send on its own.
const SHARED_BYTES: usize = 64 << 10;

/// Bytes to send, in order.
#[derive(Default)]
pub struct Pieces {
    closed: VecDeque<Bytes>,
    open: Vec<u8>,
}

impl Pieces {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.closed.iter().all(Bytes::is_empty)
    }

    /// Reserves space for a message of this length, up to `SHARED_BYTES`, since larger fields are not copied.
    pub fn reserve(&mut self, length: usize) {
        self.open.reserve(length.min(SHARED_BYTES));
    }

    pub fn append(&mut self, message: &impl Message) {
        message.encode(self).expect("pieces have room for anything");
    }

    /// Returns the next piece to send. The caller advances it by what it has sent.
    pub fn first(&mut self) -> Option<&mut Bytes> {
        self.close();
        self.closed.pop_front_if(|piece| piece.is_empty());
        self.closed.front_mut()
    }

    fn close(&mut self) {
        if !self.open.is_empty() {
            self.closed.push_back(std::mem::take(&mut self.open).into());
        }
    }
}

// SAFETY: `remaining_mut`, `advance_mut` and `chunk_mut` delegate to the vector, which keeps the trait's contract.
#[expect(unsafe_code, reason = "prost writes only to a `BufMut`")]
unsafe impl BufMut for Pieces {
    fn remaining_mut(&self) -> usize {
        self.open.remaining_mut()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has written this much to the vector's own chunk.
        unsafe { self.open.advance_mut(count) }
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.open.chunk_mut()
    }

    fn put_slice(&mut self, data: &[u8]) {
        self.open.extend_from_slice(data);
    }

    /// prost passes each `Bytes` field here. Taking a whole one only adds a reference to it, and copies nothing.
    fn put<T: Buf>(&mut self, mut field: T) {
        if field.remaining() < SHARED_BYTES {
            return self.open.put(field);
        }
        self.close();
        self.closed.push_back(field.copy_to_bytes(field.remaining()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::api;

    #[test]
    fn the_pieces_are_the_encoding_and_a_large_field_is_not_copied() {
        let large = Bytes::from(vec![7; SHARED_BYTES]);
        let payloads = vec!["small".into(), large.clone(), large.clone(), Bytes::new()];
        let message = api::TaskBatch { payloads, ..Default::default() };
        let mut pieces = Pieces::default();
        pieces.append(&message);
        let all: Vec<_> = std::iter::from_fn(|| pieces.first().map(std::mem::take)).collect();
        assert!(pieces.is_empty() && all.concat() == message.encode_to_vec());
        assert_eq!(all.iter().filter(|piece| piece.as_ptr() == large.as_ptr()).count(), 2);
    }
}
