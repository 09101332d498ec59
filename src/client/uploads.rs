//! Calls about uploads.

use std::path::Path;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};

use super::{Client, archive};
use crate::{
    model::{Error, OwnerId, Result, UploadId},
    wire::{
        api::{self, upload_service_client::UploadServiceClient},
        values::id_text,
    },
};

impl Client {
    /// Stores a folder for jobs to run in, unless the server has it already. It is kept while the owner lives, and while
    /// a job or an actor uses it.
    pub async fn upload(&self, folder: &Path, owner: Option<OwnerId>) -> Result<UploadId> {
        let path = folder.to_owned();
        let packing = tokio::task::spawn_blocking(move || archive::pack(&path).map(|it| (UploadId::of(&it), it)));
        let packed = packing.await.unwrap_or_else(|error| Err(error.into()));
        let (id, archive) =
            packed.map_err(|error| Error::invalid(format!("cannot upload {}: {error:#}", folder.display())))?;

        let keep = &api::KeepUploadRequest { id: id.to_string(), owner_id: id_text(owner) };
        if !self
            .call(|service| async move { UploadServiceClient::new(service).keep_upload(keep.clone()).await })
            .await?
            .stored
        {
            let store = &api::StoreUploadRequest { archive: archive.into(), owner_id: id_text(owner) };
            self.call(|service| async move { UploadServiceClient::new(service).store_upload(store.clone()).await })
                .await?;
        }
        Ok(id)
    }

    pub(crate) fn read_upload(&self, id: UploadId) -> impl Stream<Item = Result<Bytes>> {
        let request = api::ReadUploadRequest { id: id.to_string(), skip: 0 };
        let open = |service, request| async move { UploadServiceClient::new(service).read_upload(request).await };
        let pieces = self.clone().resuming(request, open, |request, _: &api::ReadUploadResponse| request.skip += 1);
        pieces.map_ok(|piece| piece.data)
    }
}
