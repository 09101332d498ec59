//! What nodes and owners have in common when they connect.

use std::time::Duration;

use crate::{
    model::{
        ErrorKind, Result,
        messages::{ClusterEpoch, Welcome},
    },
    scheduler::{Config, Scheduler},
};

impl Scheduler {
    pub fn epoch(&self) -> ClusterEpoch {
        self.epoch
    }

    pub(super) fn welcome(&self, timeout: Duration) -> Welcome {
        Welcome { epoch: self.epoch, heartbeat: Config::heartbeat(timeout) }
    }

    /// Says why a peer cannot come back, if it cannot. `last_seen` is from its last welcome, so a new peer has none.
    pub(super) fn rejection_reason(&self, last_seen: Option<ClusterEpoch>, is_known: bool) -> Result<Option<String>> {
        let Some(theirs) = last_seen else { return Ok(None) };
        if theirs.cluster != self.epoch.cluster {
            return Ok(Some(format!("the server has {}, and no longer {}", self.epoch.cluster, theirs.cluster)));
        }
        if theirs.epoch > self.epoch.epoch {
            return Err(ErrorKind::Unavailable.because("this server has been succeeded by another leader"));
        }
        Ok((!is_known).then(|| "the server had declared it lost".into()))
    }
}

pub fn silent_for(timeout: Duration) -> String {
    format!("it was silent for {}", humantime::format_duration(timeout))
}
