//! The uploaded folders, as archives in pieces.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use itertools::Itertools;

use super::effects::Effects;
use crate::model::{
    ErrorKind, OwnerId, Result, Time, UploadId, limits,
    records::{Key, Record, UploadRecord},
};

/// Finding out which uploads are in use reads every job and actor, so it is done seldom.
const REVIEW_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Uploads {
    records: BTreeMap<UploadId, UploadRecord>,
    pieces: BTreeMap<UploadId, Vec<Bytes>>,
    next_review: Time,
}

impl Uploads {
    pub fn pieces(&self, id: UploadId) -> Result<&[Bytes]> {
        let missing = || ErrorKind::NotFound.because(format!("the upload {id} is not stored; upload it again"));
        self.pieces.get(&id).map(Vec::as_slice).ok_or_else(missing)
    }

    pub fn restore_piece(&mut self, id: UploadId, piece: Bytes) {
        self.pieces.entry(id).or_default().push(piece);
    }

    pub fn restore(&mut self, record: UploadRecord) {
        self.records.insert(record.id, record);
    }

    /// Deletes the pieces that a crash has left without a record.
    pub fn finish_restoring(&mut self, effects: &mut Effects) {
        for id in self.pieces.keys().copied().filter(|id| !self.records.contains_key(id)).collect_vec() {
            self.remove(id, effects);
        }
    }

    /// Records a use, and forgets the owners that have ended. Returns false if the upload is not stored.
    pub fn keep(
        &mut self,
        id: UploadId,
        owner: Option<OwnerId>,
        lives: impl Fn(OwnerId) -> bool,
        now: Time,
        effects: &mut Effects,
    ) -> bool {
        let Some(record) = self.records.get_mut(&id) else { return false };
        record.owners = record.owners.iter().copied().chain(owner).filter(|it| lives(*it)).unique().collect();
        record.used = now;
        effects.put(Record::Upload(record.clone()));
        true
    }

    /// Stores an archive. To make room it removes those that are not in use, the least recently used first.
    pub fn add(
        &mut self,
        record: UploadRecord,
        archive: &Bytes,
        is_in_use: impl Fn(&UploadRecord) -> bool,
        effects: &mut Effects,
    ) -> Result<()> {
        let mut bytes = archive.len() + self.records.values().map(|it| it.bytes).sum::<usize>();
        let mut unused = self.unused_for(limits::UPLOAD_GRACE, record.used, is_in_use).into_iter();
        let mut to_remove = Vec::new();
        while bytes > limits::ALL_UPLOADS_BYTES {
            let id = unused.next().ok_or_else(|| {
                let limit = bytesize::ByteSize(limits::ALL_UPLOADS_BYTES as u64);
                ErrorKind::Exhausted.because(format!(
                    "all uploads may take {limit}, and those that are in use or under a minute old leave no room"
                ))
            })?;
            bytes -= self.records[&id].bytes;
            to_remove.push(id);
        }
        to_remove.into_iter().for_each(|id| self.remove(id, effects));
        for (position, piece) in archive.chunks(limits::STORED_PIECE_BYTES).enumerate() {
            let data = archive.slice_ref(piece);
            effects.put(Record::UploadPiece { upload: record.id, position, data: data.clone() });
            self.restore_piece(record.id, data);
        }
        effects.put(Record::Upload(record.clone()));
        self.restore(record);
        Ok(())
    }

    pub fn is_review_due(&self, now: Time) -> bool {
        !self.records.is_empty() && now >= self.next_review
    }

    pub fn expire(&mut self, now: Time, is_in_use: impl Fn(&UploadRecord) -> bool, effects: &mut Effects) {
        self.next_review = now + REVIEW_INTERVAL;
        for record in self.records.values_mut().filter(|record| is_in_use(record)) {
            record.used = now;
        }
        for id in self.unused_for(limits::UPLOAD_RETENTION, now, is_in_use) {
            self.remove(id, effects);
        }
    }

    #[cfg(test)]
    pub fn check(&self) {
        let sizes = self.pieces.iter().map(|(id, pieces)| (*id, pieces.iter().map(Bytes::len).sum()));
        assert!(sizes.eq(self.records.values().map(|record| (record.id, record.bytes))));
    }

    fn unused_for(&self, age: Duration, now: Time, is_in_use: impl Fn(&UploadRecord) -> bool) -> Vec<UploadId> {
        let unused = self.records.values().filter(|it| now.saturating_sub(it.used) >= age && !is_in_use(it));
        unused.sorted_by_key(|it| it.used).map(|it| it.id).collect()
    }

    fn remove(&mut self, id: UploadId, effects: &mut Effects) {
        self.records.remove(&id);
        effects.delete(Key::Upload(id));
        // The last piece goes first. What a crash leaves is then the start of an archive, as after one in `add`.
        for position in (0..self.pieces.remove(&id).map_or(0, |pieces| pieces.len())).rev() {
            effects.delete(Key::UploadPiece(id, position));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_uploads_that_are_unused_and_old_enough_make_room_or_expire() {
        let (mut uploads, mut effects) = (Uploads::default(), Effects::default());
        let archive = Bytes::from(vec![0; limits::ALL_UPLOADS_BYTES / 3]);
        let id = |number: u8| UploadId::of(&[number]);
        let is_in_use = |record: &UploadRecord| record.id == id(0);
        let mut add = |number, used| {
            let record = UploadRecord { id: id(number), bytes: archive.len(), owners: Vec::new(), used };
            uploads.add(record, &archive, is_in_use, &mut effects).is_ok()
        };
        assert!((0..3).all(|number| add(number, Time::from_secs(number.into()))));
        assert!(!add(3, limits::UPLOAD_GRACE));
        assert!(add(3, limits::UPLOAD_GRACE * 2));
        let stored = |uploads: &Uploads| (0..4).filter(|number| uploads.pieces(id(*number)).is_ok()).collect_vec();
        assert_eq!(stored(&uploads), [0, 2, 3]);
        uploads.expire(limits::UPLOAD_RETENTION + limits::UPLOAD_GRACE, is_in_use, &mut effects);
        assert_eq!(stored(&uploads), [0, 3]);
        uploads.check();
    }
}
