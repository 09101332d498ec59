//! Packs a folder for an upload. The same files always give the same bytes.

use std::{
    cmp::Reverse,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use flate2::{Compression, write::GzEncoder};
use ignore::{DirEntry, WalkBuilder};
use itertools::Itertools;
use tar::{Header, HeaderMode};

use crate::model::limits;

/// This has the syntax of `.gitignore`, and overrides it.
const IGNORE_FILE: &str = ".billetignore";
const LARGEST_NAMED: usize = 5;

/// Returns a tar archive, compressed with gzip.
pub fn pack(folder: &Path) -> anyhow::Result<Vec<u8>> {
    let root = folder.canonicalize()?;
    ensure!(root.is_dir(), "it is not a folder");
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, _) in list(&root)? {
        append(&mut archive, &root, &name).with_context(|| format!("cannot read {}", name.display()))?;
    }
    let archive = archive.into_inner()?.finish()?;
    limits::check("bytes in its archive", archive.len(), limits::UPLOAD_BYTES)?;
    Ok(archive)
}

/// Whether it is of no use on another machine, such as a repository, a virtual environment or a socket.
fn stays_behind(entry: &DirEntry) -> bool {
    let is_environment = || ["pyvenv.cfg", "conda-meta"].iter().any(|mark| entry.path().join(mark).exists());
    [".git", "__pycache__"].iter().any(|name| entry.file_name() == *name)
        || entry
            .file_type()
            .is_none_or(|it| if it.is_dir() { is_environment() } else { !it.is_file() && !it.is_symlink() })
}

/// Returns the name and the size of all that travels. No file is read, so a folder past the limits is refused at once.
fn list(root: &Path) -> anyhow::Result<Vec<(PathBuf, u64)>> {
    let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
    let mut walk = WalkBuilder::new(root);
    walk.hidden(false).ignore(false).require_git(is_in_repository).parents(is_in_repository);
    walk.add_custom_ignore_filename(IGNORE_FILE).filter_entry(|entry| !stays_behind(entry)).sort_by_file_name(Ord::cmp);
    let mut files = Vec::new();
    for entry in walk.build().skip(1).take(limits::UPLOAD_FILES + 1) {
        let entry = entry?;
        let size = Some(entry.metadata()?).filter(fs::Metadata::is_file).map_or(0, |file| file.len());
        files.push((entry.path().strip_prefix(root)?.to_owned(), size));
    }
    let remedy = format!("name what the nodes do not need in .gitignore or {IGNORE_FILE}");
    ensure!(files.len() <= limits::UPLOAD_FILES, "it has over {} files and folders; {remedy}", limits::UPLOAD_FILES);
    let [total, limit] = [files.iter().map(|(_, size)| size).sum(), limits::UPLOAD_BYTES as u64].map(ByteSize);
    let largest = files.iter().k_smallest_by_key(LARGEST_NAMED, |(_, size)| Reverse(*size));
    let largest = largest.map(|(name, size)| format!("{} ({})", name.display(), ByteSize(*size))).join(", ");
    ensure!(total <= limit, "it has {total}, which is over the limit of {limit}; {remedy}. The largest are {largest}");
    Ok(files)
}

fn append(archive: &mut tar::Builder<impl io::Write>, root: &Path, name: &Path) -> io::Result<()> {
    let path = root.join(name);
    let metadata = path.symlink_metadata()?;
    let mut header = Header::new_gnu();
    header.set_metadata_in_mode(&metadata, HeaderMode::Deterministic);
    if metadata.is_symlink() {
        archive.append_link(&mut header, name, link_target(root, name)?)
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())
    } else {
        // The size is that of what was read, since the file may be changing.
        let mut data = Vec::new();
        File::open(path)?.take(metadata.len()).read_to_end(&mut data)?;
        header.set_size(data.len() as u64);
        archive.append_data(&mut header, name, data.as_slice())
    }
}

/// A link into the folder becomes relative. One that leads out becomes absolute, so that it works on a shared file
/// system and never leads into a node's other folders.
fn link_target(root: &Path, name: &Path) -> io::Result<PathBuf> {
    let link = root.join(name);
    let target =
        link.canonicalize().or_else(|_| link.read_link().map(|target| link.with_file_name("").join(target)))?;
    let to_root = PathBuf::from(format!("./{}", "../".repeat(name.components().count() - 1)));
    Ok(match target.strip_prefix(root) {
        Ok(inside) if !inside.iter().contains(&"..".as_ref()) => to_root.join(inside),
        _ => target,
    })
}
