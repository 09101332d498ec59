//! The agent's data directory: its identity, the token for tasks, and the long output of detached tasks.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::Context;
use bytes::Bytes;

use crate::{
    model::{Channel, ClusterId, DirectoryId, JobId, limits, messages::OutputRange},
    wire::{self, values::random_id},
};

const SCRATCH: &str = "scratch";

pub struct Directory {
    root: PathBuf,
    pub id: DirectoryId,
    cluster: AtomicU64,
    _lock: File,
}

/// A node's name as one harmless component of a path.
pub fn file_name(name: &str) -> String {
    let is_plain = !name.starts_with('.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain { name.into() } else { hex::encode(ring::digest::digest(&ring::digest::SHA256, name.as_bytes())) }
}

impl Directory {
    pub fn open(root: PathBuf) -> anyhow::Result<Self> {
        let root = std::path::absolute(root)?;
        let open = || {
            let lock = wire::lock_directory(&root, "agent", "give this one another --name or --data-dir")?;
            wire::write_private(&root.join("id"), &DirectoryId(random_id()).to_string(), false)?;
            // An agent that was killed has left its workers' folders.
            _ = fs::remove_dir_all(root.join(SCRATCH));
            anyhow::Ok((fs::read_to_string(root.join("id"))?.trim().parse()?, lock))
        };
        let (id, lock) = open().with_context(|| format!("cannot use the data directory {}", root.display()))?;
        Ok(Self { root, id, cluster: AtomicU64::new(0), _lock: lock })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn scratch_folder(&self) -> PathBuf {
        self.path(SCRATCH)
    }

    pub fn token_file(&self) -> PathBuf {
        self.path("task-token")
    }

    /// Turns to a cluster's output, and returns the jobs that have some. Each cluster has a folder of its own, since a
    /// server has the output of jobs that it does not know deleted.
    pub fn enter(&self, cluster: ClusterId) -> BTreeSet<JobId> {
        self.cluster.store(cluster.0, Relaxed);
        // A folder that cannot be listed only keeps its files for longer.
        let entries = fs::read_dir(self.cluster_folder()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    fn cluster_folder(&self) -> PathBuf {
        self.path("output").join(ClusterId(self.cluster.load(Relaxed)).to_string())
    }

    fn job_folder(&self, job: JobId) -> PathBuf {
        self.cluster_folder().join(job.to_string())
    }

    /// The run is part of the name, so that no attempt can overwrite the one whose result counts.
    fn output_file(&self, job: JobId, run: u64, channel: Channel) -> PathBuf {
        self.job_folder(job).join(format!("{run:016x}.{channel:?}").to_lowercase())
    }

    pub fn create_output(&self, job: JobId, run: u64, channel: Channel) -> io::Result<File> {
        fs::create_dir_all(self.job_folder(job))?;
        File::create(self.output_file(job, run, channel))
    }

    /// The next piece, which is empty at the end.
    pub fn read_output(&self, range: OutputRange) -> io::Result<Bytes> {
        let (mut file, mut data) = (File::open(self.output_file(range.job, range.run, range.channel))?, Vec::new());
        file.seek(SeekFrom::Start(range.offset))?;
        file.take(3 * limits::BATCH_BYTES as u64).read_to_end(&mut data)?;
        Ok(data.into())
    }

    pub fn delete_run(&self, job: JobId, run: u64) -> io::Result<()> {
        Channel::ALL.into_iter().try_for_each(|channel| fs::remove_file(self.output_file(job, run, channel)))
    }

    pub fn delete_output(&self, job: JobId) -> io::Result<()> {
        fs::remove_dir_all(self.job_folder(job))
    }
}
