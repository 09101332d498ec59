//! Uploads are stored, and kept for as long as a job, an actor or an owner uses them.

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::{
    model::{ActorId, JobId, OwnerId, Result, UploadId, records::UploadRecord},
    scheduler::Scheduler,
};

impl Scheduler {
    /// Returns false if the upload is not stored.
    pub fn keep_upload(&mut self, id: UploadId, owner: Option<OwnerId>) -> bool {
        self.uploads.keep(id, owner, |owner| self.owners.contains(owner), self.now, &mut self.effects)
    }

    pub fn store_upload(&mut self, id: UploadId, archive: &Bytes, owner: Option<OwnerId>) -> Result<()> {
        if self.keep_upload(id, owner) {
            return Ok(());
        }
        let record = UploadRecord { id, bytes: archive.len(), owners: owner.into_iter().collect(), used: self.now };
        let is_in_use = self.upload_users();
        self.uploads.add(record, archive, is_in_use, &mut self.effects)
    }

    pub fn upload(&self, id: UploadId) -> Result<Vec<Bytes>> {
        self.uploads.pieces(id).map(<[Bytes]>::to_vec)
    }

    pub(super) fn expire_uploads(&mut self) {
        if self.uploads.is_review_due(self.now) {
            let is_in_use = self.upload_users();
            self.uploads.expire(self.now, is_in_use, &mut self.effects);
        }
    }

    /// Returns a function that says whether an upload is in use.
    fn upload_users(&self) -> impl Fn(&UploadRecord) -> bool + use<> {
        let open = self.jobs.iter().map(|(_, job)| &*job.spec);
        let stored = self.detached.starting_at(JobId(0)).map(|job| &job.record);
        let unfinished = stored.filter(|record| record.finished.is_none()).map(|record| &*record.spec);
        let actors = self.actors.starting_at(ActorId(0)).map(|actor| &actor.record.spec.job);
        let named: BTreeSet<_> = open.chain(unfinished).chain(actors).filter_map(|it| it.environment.upload).collect();
        let owners: BTreeSet<_> = self.owners.ids().collect();
        move |upload| named.contains(&upload.id) || upload.owners.iter().any(|owner| owners.contains(owner))
    }
}
