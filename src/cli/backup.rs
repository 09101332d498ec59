//! `billet backup`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;

use super::{ExitCode, SUCCESS, Usage};
use crate::{client::Client, store};

#[derive(Args)]
#[command(after_help = "\
Example:
  billet backup monday.redb
  cp monday.redb DATA-DIR/store.redb      to restore it, while the server is stopped")]
pub struct Backup {
    /// The file to make
    file: PathBuf,
}

impl Backup {
    pub async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let name = self.file.display();
        ensure!(!self.file.exists(), Usage(format!("{name} exists; choose another file")));
        store::write_backup(&self.file, client.backup().await?).with_context(|| format!("cannot write {name}"))?;
        Ok(SUCCESS)
    }
}
