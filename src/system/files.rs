//! The few files that servers, agents and clients all keep or read.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use etcetera::BaseStrategy;

use crate::model::{Error, Result};

/// The directory that holds the token, and by default the files of servers and agents.
pub fn state_directory() -> Result<PathBuf> {
    let directory = etcetera::base_strategy::Xdg::new().ok().and_then(|xdg| xdg.state_dir());
    Ok(directory
        .ok_or_else(|| Error::invalid("there is no home directory; set HOME or XDG_STATE_HOME"))?
        .join("billet"))
}

/// Reads a text file as UTF-8, whichever byte order mark an editor has given it.
pub fn read_file(what: &str, path: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let read = File::open(path).and_then(|file| without_byte_order_mark(file).read_to_end(&mut text));
    read.map(|_| text).map_err(|error| Error::invalid(format!("cannot read the {what} {}: {error}", path.display())))
}

pub fn without_byte_order_mark(source: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// Atomically writes a file that only this user can read. An existing file is kept unless `replace` is set.
pub fn write_private(path: &Path, text: &str, replace: bool) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    create_private(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    writeln!(file, "{text}")?;
    file.as_file().sync_all()?;
    match if replace { file.persist(&path) } else { file.persist_noclobber(&path) } {
        Err(refusal) if refusal.error.kind() != io::ErrorKind::AlreadyExists => Err(refusal.error),
        _ => Ok(()),
    }
}

fn create_private(directory: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Creates a data directory if needed, and locks out other processes of this `role` while the returned file is open.
pub fn lock_directory(directory: &Path, role: &str, remedy: &str) -> io::Result<File> {
    create_private(directory)?;
    let file = File::create(directory.join(format!("{role}.lock")))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(io::Error::other(format!("another {role} is using it; {remedy}"))),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Fails if writing this much more would leave under 1 GiB of the file's disk free, or a tenth of a small disk. That
/// space is for the agent and for tasks' own files.
pub fn check_free_space(file: &File, bytes: u64) -> anyhow::Result<()> {
    let disk = rustix::fs::fstatvfs(file)?;
    let wanted = (disk.f_blocks * disk.f_frsize / 10).min(1 << 30).saturating_add(bytes);
    anyhow::ensure!(disk.f_bavail * disk.f_frsize >= wanted, "its disk has under {} free", bytesize::ByteSize(wanted));
    Ok(())
}
