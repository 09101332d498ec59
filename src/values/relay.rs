//! Transfers through the server. They share a connection of their own, so that they delay no task.

use std::{
    io::{self, Read},
    sync::Arc,
};

use bytes::{Buf, Bytes};
use tokio::{
    runtime::Handle,
    sync::{Mutex, mpsc, oneshot},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::connection::STALL_TIMEOUT;
use crate::{
    model::Result,
    transport::{Link, Settings},
    wire::api::{self, value_service_client::ValueServiceClient},
};

pub struct Relay {
    settings: Settings,
    link: Mutex<Option<Arc<Link>>>,
    runtime: Handle,
}

pub struct Download {
    pieces: mpsc::Receiver<Bytes>,
    piece: Bytes,
}

pub struct Upload(mpsc::Sender<Bytes>);

impl Relay {
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self { settings, link: Mutex::default(), runtime: Handle::current() })
    }

    async fn link(&self) -> Result<Arc<Link>> {
        let mut link = self.link.lock().await;
        match link.as_ref().filter(|link| link.connection.is_open()) {
            Some(link) => Ok(link.clone()),
            None => Ok(link.insert(self.settings.connect().await?.into()).clone()),
        }
    }

    /// Returns once the server waits for the upload. `on_start` gets the bytes if that begins before the returned handle
    /// is dropped.
    pub fn download(
        self: &Arc<Self>,
        transfer: u64,
        on_start: impl FnOnce(Download) + Send + 'static,
    ) -> io::Result<AbortOnDropHandle<Result<()>>> {
        let relay = self.clone();
        let (report, is_waiting) = oneshot::channel();
        let task = AbortOnDropHandle::new(self.runtime.spawn(async move {
            let link = relay.link().await?;
            let response = ValueServiceClient::new(link.service()).download(api::DownloadRequest { transfer }).await?;
            _ = report.send(());
            let mut stream = response.into_inner();
            let (sender, pieces) = mpsc::channel(2);
            on_start(Download { pieces, piece: stream.message().await?.unwrap_or_default().data });
            while let Ok(Ok(Some(piece))) = timeout(STALL_TIMEOUT, stream.message()).await
                && sender.send(piece.data).await.is_ok()
            {}
            Ok(())
        }));
        is_waiting.blocking_recv().map_err(|_| io::Error::other("the server does not relay it"))?;
        Ok(task)
    }

    pub fn upload(self: &Arc<Self>, transfer: u64) -> Upload {
        let relay = self.clone();
        let (sender, mut pieces) = mpsc::channel(2);
        let requests = async_stream::stream! {
            while let Some(data) = pieces.recv().await {
                yield api::UploadRequest { transfer, data };
            }
        };
        // The receiver learns of a failure by itself, and asks again.
        self.runtime.spawn(async move {
            let link = relay.link().await?;
            Result::<_>::Ok(ValueServiceClient::new(link.service()).upload(requests).await?)
        });
        Upload(sender)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() {
            self.piece = self.pieces.blocking_recv().unwrap_or_default();
        }
        (&mut self.piece).reader().read(buffer)
    }
}

impl Upload {
    pub fn send(&self, piece: Bytes) -> io::Result<()> {
        self.0.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
