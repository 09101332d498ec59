//! Prepares a job's environment on this node: a copy of its upload, and a virtual environment with its packages.

mod cache;
mod packages;
mod upload;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ring::digest::{SHA256, digest};
use tokio::runtime::Handle;

use self::{
    cache::{Cache, Folder},
    packages::Installer,
};
use super::os::guardian::Guardian;
use crate::{
    client::{Client, Settings},
    model::{JobId, UploadId, messages::JobDefinition},
};

/// How often a wait checks whether its task has been cancelled.
const POLL: Duration = Duration::from_millis(20);

/// The task or the member that waits for an environment.
pub trait Requester {
    fn job(&self) -> JobId;

    fn is_cancelled(&self) -> bool;

    /// Says what it waits for, or with `None` that the wait is over.
    fn announce(&self, activity: Option<String>);
}

pub struct Environments {
    cache: Cache,
    /// The interpreters that the node offers, by their handlers.
    pythons: BTreeMap<String, PathBuf>,
    settings: Settings,
    runtime: Handle,
}

/// Keeps a job's folders from being removed.
#[derive(Default)]
pub struct Held {
    upload: Option<Arc<Folder>>,
    packages: Option<Arc<Folder>>,
}

fn short_hash(text: &str) -> String {
    hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..12])
}

impl Environments {
    pub fn new(root: PathBuf, budget_bytes: u64, pythons: BTreeMap<String, PathBuf>, settings: Settings) -> Self {
        Self { cache: Cache::new(root, budget_bytes), pythons, settings, runtime: Handle::current() }
    }

    /// Each program or detached job has a copy of its own, so that none sees what another has written there.
    fn upload_name(job: &JobDefinition) -> Option<String> {
        let user = job.program().map_or(job.job.0, |owner| owner.0);
        Some(format!("upload-{:.16}-{user:016x}", job.spec.environment.upload?.to_string()))
    }

    fn packages_name(&self, job: &JobDefinition) -> Option<String> {
        let packages = Some(&job.spec.environment.packages).filter(|packages| !packages.is_empty())?;
        Some(format!("packages-{}", short_hash(&format!("{:?} {packages:?}", self.python_for(job)))))
    }

    fn python_for(&self, job: &JobDefinition) -> &Path {
        let own = job.spec.program.handler().and_then(|handler| self.pythons.get(handler));
        own.or(self.pythons.values().next()).map_or(Path::new("python3"), PathBuf::as_path)
    }

    pub fn upload_folder(&self, job: &JobDefinition) -> Option<PathBuf> {
        Self::upload_name(job).map(|name| self.cache.path(&name))
    }

    pub fn virtual_environment(&self, job: &JobDefinition) -> Option<PathBuf> {
        self.packages_name(job).map(|name| self.cache.path(&name))
    }

    pub fn hold(&self, job: &JobDefinition) -> Held {
        let hold = |name: String| self.cache.hold(&name);
        Held { upload: Self::upload_name(job).map(hold), packages: self.packages_name(job).map(hold) }
    }

    /// Blocks until the job's folders are ready.
    pub fn prepare(
        &self,
        job: &JobDefinition,
        guardian: &Guardian,
        requester: &impl Requester,
    ) -> anyhow::Result<Held> {
        let held = self.hold(job);
        let environment = &job.spec.environment;
        if let Some((folder, id)) = held.upload.as_ref().filter(|it| !it.is_built()).zip(environment.upload) {
            requester.announce(Some("fetching the uploaded folder".into()));
            let outcome = self.cache.build(folder, requester, |path| self.unpack(id, path, requester));
            requester.announce(None);
            outcome?;
        }
        if let Some(folder) = held.packages.as_ref().filter(|it| !it.is_built()) {
            requester.announce(Some(format!("installing {}", environment.packages.join(", "))));
            let installer = Installer { python: self.python_for(job), guardian, requester };
            let outcome = self.cache.build(folder, requester, |path| installer.install(&environment.packages, path));
            requester.announce(None);
            outcome?;
        }
        Ok(held)
    }

    fn unpack(&self, id: UploadId, target: &Path, requester: &impl Requester) -> anyhow::Result<()> {
        let fetched = self.cache.hold(&format!("archive-{id}"));
        let client = Client::new(self.settings.clone());
        self.cache.build(&fetched, requester, |path| upload::fetch(&client, &self.runtime, id, path, requester))?;
        upload::unpack(&fetched.path, target)
    }
}
