//! What a run says at its end: which items failed and why, and which did not finish.

use std::io::{self, BufWriter, Write};

use bytes::Bytes;
use tempfile::NamedTempFile;

use crate::{
    cli::output::note,
    model::{Failure, TaskResult, shorten},
};

/// How many items of each kind are named on the terminal. All of them go to a file if there are more.
const NAMED: usize = 50;

/// A task's item, or if it has none the noun and its index.
pub fn task_name(noun: &str, index: u64, item: &[u8]) -> String {
    if item.is_empty() { format!("{noun} {index}") } else { shorten(&String::from_utf8_lossy(item), 300) }
}

pub fn describe_failure(task: &str, node_name: &str, why: &str) -> String {
    let place = if node_name.is_empty() || why.contains(&format!("node {node_name}")) {
        String::new()
    } else {
        format!(" (on node {node_name})")
    };
    format!("{task}: {why}{place}")
}

/// A list of items that keeps the first `NAMED` in memory, and writes all of them to a file if there are more.
#[derive(Default)]
struct List {
    count: u64,
    named: Vec<(String, Bytes)>,
    all: Option<BufWriter<NamedTempFile>>,
}

impl List {
    fn add(&mut self, item: Bytes, line: impl FnOnce(&[u8]) -> String) -> io::Result<()> {
        self.count += 1;
        if self.named.len() < NAMED {
            self.named.push((line(&item), item));
            return Ok(());
        }
        let file = match &mut self.all {
            Some(file) => file,
            None => {
                let file = self.all.insert(BufWriter::new(NamedTempFile::with_prefix("billet-items-")?));
                self.named.iter().try_for_each(|(_, item)| file.write_all(&[item, &b"\n"[..]].concat()))?;
                file
            }
        };
        file.write_all(&[&item, &b"\n"[..]].concat())
    }

    fn print(self) -> io::Result<()> {
        self.named.iter().for_each(|(line, _)| note(format_args!("  {line}")));
        if let Some(file) = self.all {
            let (_, path) = file.into_inner()?.keep()?;
            note(format_args!(
                "  and {} more; all {} are in {}",
                self.count - NAMED as u64,
                self.count,
                path.display()
            ));
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Summary {
    noun: &'static str,
    succeeded: u64,
    failed: List,
    unfinished: List,
    /// The failure of the first task that was cancelled or refused.
    pub interruption: Option<Failure>,
    pub last_failure: Option<(Failure, String)>,
    pub avoided_nodes: Vec<String>,
}

impl Summary {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, ..Self::default() }
    }

    pub fn add(&mut self, result: &TaskResult, item: Bytes) -> io::Result<()> {
        let Some((failure, detail)) = result.failure().zip(result.detail.as_ref()) else {
            self.succeeded += 1;
            return Ok(());
        };
        self.last_failure = Some((failure.clone(), detail.node_name.clone()));
        if failure.kind.is_interruption() {
            self.interruption.get_or_insert_with(|| failure.clone());
            return self.add_unfinished(result.index, item);
        }
        self.failed.add(item, |item| {
            describe_failure(&task_name(self.noun, result.index, item), &detail.node_name, &failure.message)
        })
    }

    pub fn add_unfinished(&mut self, index: u64, item: Bytes) -> io::Result<()> {
        self.unfinished.add(item, |item| task_name(self.noun, index, item))
    }

    pub fn failures(&self) -> u64 {
        self.failed.count
    }

    pub fn is_success(&self) -> bool {
        self.failed.count + self.unfinished.count == 0
    }

    pub fn print(self) -> io::Result<()> {
        let noun = self.noun;
        let total = self.succeeded + self.failed.count + self.unfinished.count;
        for node in &self.avoided_nodes {
            note(format_args!("node {node} got no more of this job, since it failed tasks where other nodes did not"));
        }
        if self.unfinished.count > 0 {
            let why = self.interruption.map_or(String::new(), |failure| format!(" ({failure})"));
            note(format_args!("{} of {total} {noun}s did not finish{why}:", self.unfinished.count));
            self.unfinished.print()?;
        }
        // The failures are printed last, so that they stay on the screen.
        if self.failed.count > 0 {
            note(format_args!("{} of {total} {noun}s failed:", self.failed.count));
            self.failed.print()?;
        }
        Ok(())
    }
}
