//! Folders that are each built once, shared by all who hold them, and removed within a budget when nobody does.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{anyhow, ensure};
use itertools::Itertools;
use parking_lot::Mutex;

use super::{POLL, Requester};
use crate::{
    model::{JobId, limits},
    system,
    wire::values::random_id,
};

/// On a disk that is nearly full, unused folders go until the next upload fits as an archive and as a copy.
const SPARE_BYTES: u64 = 2 * limits::UPLOAD_BYTES as u64;

/// Without this pause, each of a job's tasks would try a failed install again.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub struct Cache {
    root: PathBuf,
    budget_bytes: u64,
    entries: Mutex<BTreeMap<String, Entry>>,
}

struct Entry {
    folder: Arc<Folder>,
    last_used: Instant,
    bytes: u64,
    /// Tasks write into their folder, so it is measured again after it has been used.
    is_measured: bool,
}

/// The cache keeps a folder for as long as anybody else has a reference to this.
pub struct Folder {
    pub path: PathBuf,
    is_built: AtomicBool,
    /// Whoever builds the folder holds this lock. It has the latest failure.
    building: Mutex<Option<FailedBuild>>,
}

struct FailedBuild {
    time: Instant,
    job: JobId,
    cause: String,
}

impl FailedBuild {
    /// A failure counts for all who were waiting, and for a while for the rest of its job.
    fn counts_for(&self, job: JobId, asked: Instant) -> bool {
        self.time > asked || (self.job == job && self.time.elapsed() < RETRY_INTERVAL)
    }
}

impl Cache {
    /// Removes what an earlier agent has left, which may be half built or made for another Python.
    pub fn new(root: PathBuf, budget_bytes: u64) -> Self {
        _ = fs::remove_dir_all(&root);
        Self { root, budget_bytes, entries: Mutex::default() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn hold(&self, name: &str) -> Arc<Folder> {
        let mut entries = self.entries.lock();
        let entry = entries.entry(name.into()).or_insert_with(|| {
            let folder = Folder { path: self.path(name), is_built: false.into(), building: Mutex::default() };
            Entry { folder: folder.into(), last_used: Instant::now(), bytes: 0, is_measured: false }
        });
        (entry.last_used, entry.is_measured) = (Instant::now(), false);
        entry.folder.clone()
    }

    /// Builds the folder, or waits for whoever is doing that.
    pub fn build(
        &self,
        folder: &Folder,
        requester: &impl Requester,
        build: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let asked = Instant::now();
        let mut failure = loop {
            ensure!(!requester.is_cancelled(), "it was cancelled");
            if let Some(lock) = folder.building.try_lock_for(POLL) {
                break lock;
            }
        };
        if folder.is_built() {
            return Ok(());
        }
        if let Some(failed) = failure.as_ref().filter(|failed| failed.counts_for(requester.job(), asked)) {
            return Err(anyhow!(failed.cause.clone()));
        }
        self.trim();
        if let Err(error) = create(&folder.path).and_then(|()| build(&folder.path)) {
            _ = fs::remove_dir_all(&folder.path);
            // After a cancel, the next one who waits builds it.
            let failed = FailedBuild { time: Instant::now(), job: requester.job(), cause: format!("{error:#}") };
            *failure = (!requester.is_cancelled()).then_some(failed);
            return Err(error);
        }
        folder.is_built.store(true, Ordering::Release);
        self.trim();
        Ok(())
    }

    /// Removes the folders that nobody holds, the least recently used first, until the rest fit the budget and the disk.
    fn trim(&self) {
        let unmeasured =
            self.entries.lock().iter().filter(|(_, it)| !it.is_measured).map(|(name, _)| name.clone()).collect_vec();
        for name in unmeasured {
            let bytes = disk_usage(&self.path(&name));
            if let Some(entry) = self.entries.lock().get_mut(&name) {
                (entry.bytes, entry.is_measured) = (bytes, entry.is_idle());
            }
        }
        while let Some(removed) = self.take_oldest_over_budget() {
            _ = fs::remove_dir_all(removed);
        }
    }

    /// Moves a folder aside, so that its name can be used again while it is being deleted.
    fn take_oldest_over_budget(&self) -> Option<PathBuf> {
        let mut entries = self.entries.lock();
        let disk_is_short =
            fs::File::open(&self.root).is_ok_and(|root| system::check_free_space(&root, SPARE_BYTES).is_err());
        if !disk_is_short && entries.values().map(|entry| entry.bytes).sum::<u64>() <= self.budget_bytes {
            return None;
        }
        let name = entries.iter().filter(|(_, it)| it.is_idle()).min_by_key(|(_, it)| it.last_used)?.0.clone();
        entries.remove(&name);
        let aside = self.path(&format!("removed-{:016x}", random_id()));
        // This fails for a folder that was never built.
        _ = fs::rename(self.path(&name), &aside);
        Some(aside)
    }
}

impl Entry {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.folder) == 1
    }
}

impl Folder {
    pub fn is_built(&self) -> bool {
        self.is_built.load(Ordering::Acquire)
    }
}

fn create(path: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(path)?;
    system::check_free_space(&fs::File::open(path)?, 0)
}

fn disk_usage(path: &Path) -> u64 {
    let entries = ignore::WalkBuilder::new(path).standard_filters(false).build();
    entries.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.blocks() * 512)).sum()
}
