//! What nodes prepare before they run a job: an uploaded folder, and Python packages.

use std::{fmt, str::FromStr};

use itertools::Itertools;
use ring::digest::{SHA256, digest};

use super::{Error, Result, limits};

/// Names an upload by its content. It is the SHA-256 of the archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UploadId([u8; 32]);

impl UploadId {
    pub fn of(archive: &[u8]) -> Self {
        Self(digest(&SHA256, archive).as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl fmt::Display for UploadId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for UploadId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| Error::invalid("an upload's id has 64 hexadecimal digits"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Environment {
    /// A folder from [`Client::upload`](crate::Client::upload). Commands and Python functions run in a copy of it.
    pub upload: Option<UploadId>,
    /// Requirements such as `numpy>=2`, which uv installs on top of the node's Python.
    pub packages: Vec<String>,
}

impl Environment {
    /// Checks the requirements, and sorts them so that their order causes no second install.
    pub fn new(upload: Option<UploadId>, packages: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let packages = packages.into_iter().map(|it| it.as_ref().trim().to_owned()).sorted().dedup().collect_vec();
        let bytes = packages.iter().map(|requirement| requirement.len() + 1).sum();
        limits::check("bytes in the requirements", bytes, limits::REQUIREMENTS_BYTES)?;
        let is_wrong = |it: &&String| {
            it.is_empty() || it.starts_with(['-', '.']) || it.ends_with(".txt") || it.contains(char::is_control)
        };
        match packages.iter().find(is_wrong) {
            Some(wrong) => Err(Error::invalid(format!(
                "{wrong:?} is not a requirement, such as \"numpy>=2\"; of a file, give each line"
            ))),
            None => Ok(Self { upload, packages }),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.upload.is_none() && self.packages.is_empty()
    }

    /// Takes what this one lacks from the other.
    pub fn or(self, other: &Self) -> Self {
        let packages = if self.packages.is_empty() { other.packages.clone() } else { self.packages };
        Self { upload: self.upload.or(other.upload), packages }
    }
}
