//! `UploadService`.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tonic::{Request, Response, Status};

use super::{context::Shared, streams::Replies};
use crate::{
    model::{Error, UploadId, limits},
    wire::{
        api::{self, upload_service_server::UploadService},
        values::optional_id,
    },
};

const GZIP_MARK: &[u8] = b"\x1f\x8b";

pub struct Uploads(pub Arc<Shared>);

#[tonic::async_trait]
impl UploadService for Uploads {
    type ReadUploadStream = Replies<api::ReadUploadResponse>;

    async fn keep_upload(
        &self,
        request: Request<api::KeepUploadRequest>,
    ) -> Result<Response<api::KeepUploadResponse>, Status> {
        let request = request.into_inner();
        let (id, owner) = (request.id.parse()?, optional_id(&request.owner_id)?);
        let stored = self.0.call(move |driver| Ok(driver.scheduler.keep_upload(id, owner))).await?;
        Ok(Response::new(api::KeepUploadResponse { stored }))
    }

    async fn store_upload(
        &self,
        request: Request<api::StoreUploadRequest>,
    ) -> Result<Response<api::StoreUploadResponse>, Status> {
        let api::StoreUploadRequest { archive, owner_id } = request.into_inner();
        let owner = optional_id(&owner_id)?;
        limits::check("bytes in an upload's archive", archive.len(), limits::UPLOAD_BYTES)?;
        if !archive.starts_with(GZIP_MARK) {
            return Err(Error::invalid("an upload is a tar archive that is compressed with gzip").into());
        }
        let hashing = tokio::task::spawn_blocking(|| (UploadId::of(&archive), archive));
        let (id, archive) = hashing.await.map_err(|error| Status::internal(error.to_string()))?;
        self.0.call(move |driver| driver.scheduler.store_upload(id, &archive, owner)).await?;
        Ok(Response::new(api::StoreUploadResponse { id: id.to_string() }))
    }

    async fn read_upload(
        &self,
        request: Request<api::ReadUploadRequest>,
    ) -> Result<Response<Self::ReadUploadStream>, Status> {
        let (id, skip) = (request.get_ref().id.parse()?, request.get_ref().skip as usize);
        let pieces = self.0.call(move |driver| driver.scheduler.upload(id)).await?.into_iter().skip(skip);
        Ok(Response::new(stream::iter(pieces.map(|data| Ok(api::ReadUploadResponse { data }))).boxed()))
    }
}
