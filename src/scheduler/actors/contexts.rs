//! Actors' contexts in the store. Each is cut into pieces.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{
    model::{
        ActorId, ErrorKind, Result, limits,
        records::{Key, Record},
    },
    scheduler::effects::Effects,
};

#[derive(Default)]
pub struct Contexts {
    bytes: usize,
    /// The pieces that have been loaded, until their actor's record is.
    restored: BTreeMap<ActorId, Vec<Bytes>>,
}

impl Contexts {
    pub fn store(&mut self, actor: ActorId, context: &Bytes, effects: &mut Effects) -> Result<()> {
        let limit = limits::ALL_ACTOR_CONTEXTS_BYTES;
        if self.bytes + context.len() > limit {
            let message = format!("the arguments and code of all actors may take {limit} bytes; remove some actors");
            return Err(ErrorKind::Exhausted.because(message));
        }
        self.bytes += context.len();
        for (offset, piece) in (0..).step_by(limits::STORED_PIECE_BYTES).zip(context.chunks(limits::STORED_PIECE_BYTES))
        {
            effects.put(Record::ActorContext { actor, offset, data: context.slice_ref(piece) });
        }
        Ok(())
    }

    pub fn delete(&mut self, actor: ActorId, bytes: usize, effects: &mut Effects) {
        self.bytes -= bytes;
        // The last piece goes first. What a crash leaves is then the start of a context, as after one in `store`.
        for offset in (0..bytes).step_by(limits::STORED_PIECE_BYTES).rev() {
            effects.delete(Key::ActorContext(actor, offset));
        }
    }

    pub fn restore_piece(&mut self, actor: ActorId, piece: Bytes) {
        self.bytes += piece.len();
        self.restored.entry(actor).or_default().push(piece);
    }

    pub fn take_restored(&mut self, actor: ActorId) -> Bytes {
        self.restored.remove(&actor).unwrap_or_default().concat().into()
    }

    pub fn delete_unclaimed(&mut self, effects: &mut Effects) {
        for (actor, pieces) in std::mem::take(&mut self.restored) {
            self.delete(actor, pieces.iter().map(Bytes::len).sum(), effects);
        }
    }

    #[cfg(test)]
    pub fn check(&self, bytes: usize) {
        assert_eq!(self.bytes, bytes);
    }
}
