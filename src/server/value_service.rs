//! `ValueService`, which joins an upload to the download that waits for it.

use std::sync::Arc;

use futures_util::StreamExt;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};

use super::streams::Replies;
use crate::{
    model::ErrorKind,
    wire::api::{self, value_service_server::ValueService},
};

type Waiting = Arc<Mutex<FxHashMap<u64, mpsc::Sender<api::DownloadResponse>>>>;

#[derive(Default)]
pub struct Relay(Waiting);

/// Forgets a transfer when its download ends.
struct Forget(Waiting, u64);

impl Drop for Forget {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

#[tonic::async_trait]
impl ValueService for Relay {
    type DownloadStream = Replies<api::DownloadResponse>;

    async fn download(&self, request: Request<api::DownloadRequest>) -> Result<Response<Self::DownloadStream>, Status> {
        let (sender, mut pieces) = mpsc::channel(1);
        let forget = Forget(self.0.clone(), request.get_ref().transfer);
        self.0.lock().insert(forget.1, sender);
        let pieces = async_stream::stream! {
            let _forget = forget;
            while let Some(piece) = pieces.recv().await {
                yield Ok(piece);
            }
        };
        Ok(Response::new(pieces.boxed()))
    }

    async fn upload(
        &self,
        request: Request<Streaming<api::UploadRequest>>,
    ) -> Result<Response<api::UploadResponse>, Status> {
        let unwanted = || ErrorKind::NotFound.because("no download waits for this transfer");
        let mut pieces = request.into_inner();
        let mut download = None;
        while let Some(api::UploadRequest { transfer, data }) = pieces.message().await? {
            download = download.or_else(|| self.0.lock().remove(&transfer));
            let sent = download.as_ref().ok_or_else(unwanted)?.send(api::DownloadResponse { data }).await;
            sent.map_err(|_| unwanted())?;
        }
        Ok(Response::new(api::UploadResponse {}))
    }
}
