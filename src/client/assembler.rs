//! Keeps what unfinished tasks have sent. A task may run more than once, and only the run that its result names counts.

use std::collections::BTreeMap;

use itertools::{Either, Itertools};

use crate::model::TaskResult;

/// Holds each task's pieces in the order in which they came, each with its run.
pub struct OutputAssembler<Piece>(BTreeMap<u64, Vec<(u64, Piece)>>);

pub struct Assembled<Piece> {
    pub counted: Vec<Piece>,
    /// The pieces of runs other than the one that the result names.
    pub discarded: Vec<Piece>,
}

impl<Piece> Default for OutputAssembler<Piece> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Piece> OutputAssembler<Piece> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, index: u64, run: u64, piece: Piece) {
        self.0.entry(index).or_default().push((run, piece));
    }

    /// Returns the run's first piece, for a caller that keeps only one and appends to it.
    pub fn piece_mut(&mut self, index: u64, run: u64) -> &mut Piece
    where
        Piece: Default,
    {
        let pieces = self.0.entry(index).or_default();
        let position = pieces.iter().position(|(of, _)| *of == run).unwrap_or(pieces.len());
        if position == pieces.len() {
            pieces.push((run, Piece::default()));
        }
        &mut pieces[position].1
    }

    pub fn finish(&mut self, result: &TaskResult) -> Assembled<Piece> {
        let last_run = result.detail.as_ref().map(|detail| detail.run);
        let pieces = self.0.remove(&result.index).into_iter().flatten();
        let (counted, discarded) =
            pieces.partition_map(
                |(run, piece)| if Some(run) == last_run { Either::Left(piece) } else { Either::Right(piece) },
            );
        Assembled { counted, discarded }
    }

    #[cfg(test)]
    pub fn indexes(&self) -> impl Iterator<Item = &u64> {
        self.0.keys()
    }
}
