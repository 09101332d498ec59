//! The long output of detached tasks, kept in the data directory within limits.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use bytesize::ByteSize;

use crate::{
    model::{Channel, ClusterId, JobId, limits, messages::OutputRange},
    system::{self, shortage},
};

/// When a task goes past a limit, this much of each channel is kept. The rest is freed for other tasks.
const EXCERPT_BYTES: u64 = 1 << 20;

pub struct KeptOutput {
    root: PathBuf,
    cluster: AtomicU64,
    bytes: AtomicU64,
    task_limit: u64,
    limit: u64,
}

/// The files of one run of a task.
pub struct RunFiles {
    files: Vec<File>,
    folder: PathBuf,
    bytes: u64,
}

fn bytes_in(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_in(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.len()),
    }
}

impl KeptOutput {
    pub fn open(root: PathBuf, task_limit: u64, limit: u64) -> Self {
        Self { bytes: AtomicU64::new(bytes_in(&root)), root, cluster: AtomicU64::new(0), task_limit, limit }
    }

    /// Selects a cluster's folder, and returns the jobs that have output there. Clusters are kept apart because a
    /// server deletes the output of jobs that it does not know.
    pub fn enter(&self, cluster: ClusterId) -> BTreeSet<JobId> {
        self.cluster.store(cluster.0, Relaxed);
        // If the folder cannot be listed, the only harm is that its files stay longer.
        let entries = fs::read_dir(self.cluster_folder()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    fn cluster_folder(&self) -> PathBuf {
        self.root.join(ClusterId(self.cluster.load(Relaxed)).to_string())
    }

    fn job_folder(&self, job: JobId) -> PathBuf {
        self.cluster_folder().join(job.to_string())
    }

    /// The run is part of the name, so that no attempt can overwrite the one whose result counts.
    fn file(&self, job: JobId, run: u64, channel: Channel) -> PathBuf {
        let extension = match channel {
            Channel::Stdout => "stdout",
            Channel::Stderr => "stderr",
            Channel::Value => "value",
        };
        self.job_folder(job).join(format!("{run:016x}.{extension}"))
    }

    /// Creates a file for every channel, even an empty one, so that a missing file always means lost output.
    pub fn create(&self, job: JobId, run: u64) -> io::Result<RunFiles> {
        fs::create_dir_all(self.job_folder(job))?;
        let create = || Channel::ALL.into_iter().map(|channel| File::create(self.file(job, run, channel))).collect();
        Ok(RunFiles { files: shortage::wait_out(create)?, folder: self.job_folder(job), bytes: 0 })
    }

    /// Appends to a channel's file. After an error, each of the run's files is cut to `EXCERPT_BYTES`.
    pub fn append(&self, run: &mut RunFiles, channel: Channel, data: &[u8]) -> anyhow::Result<()> {
        run.bytes += data.len() as u64;
        self.bytes.fetch_add(data.len() as u64, Relaxed);
        let written = self.check_limits(run).and_then(|()| Ok(run.files[channel as usize].write_all(data)?));
        written.map_err(|error| {
            let left = run.files.iter().map(|file| truncate(file, EXCERPT_BYTES).unwrap_or(0)).sum();
            self.release(std::mem::replace(&mut run.bytes, left).saturating_sub(left));
            anyhow!("{error}; only the first {} is kept", ByteSize(EXCERPT_BYTES))
        })
    }

    fn check_limits(&self, run: &RunFiles) -> anyhow::Result<()> {
        ensure!(
            run.bytes <= self.task_limit,
            "it is over {}, the agent's --max-task-output",
            ByteSize(self.task_limit)
        );
        let remedy = "make room with `billet job delete`";
        ensure!(
            self.bytes.load(Relaxed) <= self.limit,
            "the node keeps {} already, the agent's --max-kept-output; {remedy}",
            ByteSize(self.limit)
        );
        system::check_free_space(&run.files[0], 0).map_err(|error| anyhow!("{error}; {remedy}"))
    }

    fn release(&self, bytes: u64) {
        // The count stops at 0, since files that were added by hand were never counted.
        self.bytes.update(Relaxed, Relaxed, |kept| kept.saturating_sub(bytes));
    }

    /// Reads a piece of output from the range's offset. The piece is empty at the end of the file.
    pub fn read(&self, range: OutputRange) -> io::Result<Bytes> {
        let mut file = shortage::wait_out(|| File::open(self.file(range.job, range.run, range.channel)))?;
        file.seek(SeekFrom::Start(range.offset))?;
        let mut data = Vec::new();
        file.take(3 * limits::BATCH_BYTES as u64).read_to_end(&mut data)?;
        Ok(data.into())
    }

    pub fn delete_run(&self, job: JobId, run: u64) -> io::Result<()> {
        for file in Channel::ALL.map(|channel| self.file(job, run, channel)) {
            let bytes = bytes_in(&file);
            fs::remove_file(file)?;
            self.release(bytes);
        }
        Ok(())
    }

    pub fn delete_job(&self, job: JobId) -> io::Result<()> {
        let bytes = bytes_in(&self.job_folder(job));
        shortage::wait_out(|| fs::remove_dir_all(self.job_folder(job)))?;
        self.release(bytes);
        Ok(())
    }
}

impl RunFiles {
    /// Syncs the files, and the four folders above them: the job's, the cluster's, `output` and the data directory.
    pub fn sync(&self) -> io::Result<()> {
        self.files.iter().try_for_each(File::sync_data)?;
        self.folder.ancestors().take(4).try_for_each(|folder| shortage::wait_out(|| File::open(folder))?.sync_all())
    }
}

/// Returns the new length.
fn truncate(file: &File, longest: u64) -> io::Result<u64> {
    let length = file.metadata()?.len().min(longest);
    file.set_len(length).map(|()| length)
}
