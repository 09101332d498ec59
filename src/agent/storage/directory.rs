//! The agent's data directory: its identity, its lock and the places of its files.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use anyhow::Context;

use crate::{model::DirectoryId, system, wire::values::random_id};

const SCRATCH: &str = "scratch";
const STACKS: &str = "stacks";

pub struct Directory {
    root: PathBuf,
    pub id: DirectoryId,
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
            let lock = system::lock_directory(&root, "agent", "give this one another --name or --data-dir")?;
            // The file is written only if it is missing, so that the agent can still start on a full disk.
            if !root.join("id").exists() {
                system::write_private(&root.join("id"), &DirectoryId(random_id()).to_string(), false)?;
            }
            // This removes the workers' files that a killed agent may have left.
            for folder in [SCRATCH, STACKS] {
                _ = fs::remove_dir_all(root.join(folder));
            }
            // On a full disk, workers go without stacks.
            _ = fs::create_dir(root.join(STACKS));
            anyhow::Ok((fs::read_to_string(root.join("id"))?.trim().parse()?, lock))
        };
        let (id, lock) = open().with_context(|| format!("cannot use the data directory {}", root.display()))?;
        Ok(Self { root, id, _lock: lock })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn scratch_folder(&self) -> PathBuf {
        self.path(SCRATCH)
    }

    pub fn stacks_folder(&self) -> PathBuf {
        self.path(STACKS)
    }

    pub fn token_file(&self) -> PathBuf {
        self.path("task-token")
    }
}
