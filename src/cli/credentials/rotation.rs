//! Replaces a folder of credentials in three steps. The result of each works beside that of the step before, so machines
//! can get it in any order.

use std::{fs, path::Path};

use anyhow::ensure;
use clap::ValueEnum;

use super::ROLES;
use crate::{
    cli::{Usage, output::hint},
    client::credential_files::{AUTHORITY, IDENTITY, SERVER_CERTIFICATE, SERVER_KEY, TOKEN},
    system::{read_file, write_private},
};

/// The folder that has the new credentials until the last step.
const NEXT: &str = "next";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Step {
    /// Make new credentials, and trust them beside the old
    Begin,
    /// Use the new ones, and still trust the old
    Switch,
    /// Stop trusting the old
    Finish,
}

fn text_of(path: &Path) -> anyhow::Result<String> {
    Ok(String::from_utf8(read_file("file", path)?)?.trim().into())
}

/// A step can be repeated, in case it was interrupted.
pub fn take_step(
    step: Step,
    directory: &Path,
    generate: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let next = directory.join(NEXT);
    if !next.exists() {
        ensure!(step == Step::Begin, Usage("start with --rotate begin".into()));
        let unfinished = tempfile::tempdir_in(directory)?;
        generate(unfinished.path())?;
        fs::rename(unfinished.keep(), &next)?;
    }
    let key_in = |folder: &Path| text_of(&folder.join("server").join(SERVER_KEY));
    let has_switched = key_in(directory)? == key_in(&next)?;
    ensure!(step != Step::Begin || !has_switched, Usage("a rotation is under way; end it with --rotate finish".into()));
    ensure!(step != Step::Finish || has_switched, Usage("take the step --rotate switch first".into()));

    for role in ROLES.into_iter().rev() {
        for name in [TOKEN, AUTHORITY, IDENTITY, SERVER_CERTIFICATE, SERVER_KEY] {
            let [path, new_path] = [directory, &next].map(|folder| folder.join(role).join(name));
            if !new_path.exists() {
                continue;
            }
            let (present, new) = (text_of(&path)?, text_of(&new_path)?);
            let old = present.replace(&new, "");
            let is_list = [TOKEN, AUTHORITY].contains(&name);
            let text = match step {
                Step::Begin if is_list => format!("{}\n{new}", old.trim()),
                Step::Begin => continue,
                Step::Switch if is_list => format!("{new}\n{}", old.trim()),
                Step::Switch | Step::Finish => new,
            };
            write_private(&path, text.trim(), true)?;
        }
    }
    let then = match step {
        Step::Begin => "When all have it, go on with --rotate switch.",
        Step::Switch => "When all have it, go on with --rotate finish.",
        Step::Finish => {
            fs::remove_dir_all(next)?;
            "The old credentials then open nothing."
        }
    };
    hint(&format!("Copy the folders `server` and `client` over those that the machines use. {then}\n"));
    Ok(())
}
