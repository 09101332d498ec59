//! Fetches an upload's archive from the server, and unpacks it.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
};

use anyhow::{Context, bail};
use flate2::read::GzDecoder;
use futures_util::TryStreamExt;
use tokio::runtime::Handle;

use super::{POLL, Requester};
use crate::{
    client::Client,
    model::{ErrorKind, UploadId, limits},
};

const ARCHIVE: &str = "upload.tar.gz";
/// Each file has a header and padding, and perhaps a long name. An archive that unpacks to more is cut off.
const UNPACKED_BYTES: usize = limits::UPLOAD_BYTES + limits::UPLOAD_FILES * 2048;

/// Waits for a server that is away, since a task must not fail for a restart.
pub fn fetch(
    client: &Client,
    runtime: &Handle,
    id: UploadId,
    folder: &Path,
    requester: &impl Requester,
) -> anyhow::Result<()> {
    let download = async {
        loop {
            match client.read_upload(id).try_collect::<Vec<_>>().await {
                Err(error) if error.kind == ErrorKind::Unavailable => tokio::time::sleep(POLL * 10).await,
                outcome => return anyhow::Ok(outcome?),
            }
        }
    };
    let cancel = async {
        while !requester.is_cancelled() {
            tokio::time::sleep(POLL).await;
        }
        bail!("it was cancelled")
    };
    let pieces = runtime.block_on(async {
        tokio::select! { it = download => it, it = cancel => it }
    });
    Ok(fs::write(folder.join(ARCHIVE), pieces.context("cannot fetch the upload")?.concat())?)
}

/// `tar` writes nothing outside the target, whatever paths and links the archive has.
pub fn unpack(fetched: &Path, target: &Path) -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(GzDecoder::new(File::open(fetched.join(ARCHIVE))?).take(UNPACKED_BYTES as u64));
    archive.set_preserve_mtime(false);
    archive.unpack(target).context("cannot unpack the upload")
}
