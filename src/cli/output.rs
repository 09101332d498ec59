//! Printing: results on standard output as tables or JSON, and everything else on standard error.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use itertools::Itertools;
use prost::Name;
use prost_reflect::DynamicMessage;
use tabwriter::TabWriter;

use super::log_queue::LogQueue;
use crate::{model::Resource, wire};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints the reply as JSON, or else the text, in which tabs separate columns.
    pub fn print<M: Name>(self, reply: &M, text: impl FnOnce(&M) -> String) -> io::Result<()> {
        let mut stdout = io::BufWriter::new(io::stdout().lock());
        if self.json {
            write_json(&mut stdout, reply)?;
        } else {
            let mut table = TabWriter::new(&mut stdout).padding(2);
            writeln!(table, "{}", text(reply).trim_end())?;
            table.flush()?;
        }
        stdout.flush()
    }
}

/// Writes one line of protobuf's JSON form.
pub fn write_json<M: Name>(mut writer: impl Write, message: &M) -> io::Result<()> {
    let mut dynamic =
        DynamicMessage::new(wire::API.get_message_by_name(&M::full_name()).expect("it is a message of the API"));
    dynamic.transcode_from(message)?;
    serde_json::to_writer(&mut writer, &dynamic)?;
    writeln!(writer)
}

/// Prints a line on standard error. A failed write is ignored, since there is nowhere to report it.
pub fn note(message: impl Display) {
    let line = format!("billet: {}\n", printable(&message.to_string()));
    match LogQueue::running() {
        Some(logs) => logs.push(line.into()),
        None => _ = io::stderr().write_all(line.as_bytes()),
    }
}

/// Prints advice on standard output. If that is closed, the command has done its work all the same.
pub fn hint(text: &str) {
    _ = io::stdout().write_all(text.as_bytes());
}

/// Users' text, with nothing in it that a terminal would act on or that would start another line.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}

/// Users' text of several lines, each made printable and set off from ours.
pub fn indented(text: &str) -> String {
    text.lines().map(|line| format!("    {}", printable(line))).join("\n")
}

pub fn note_silent(nodes: &[String]) {
    const NAMED: usize = 10;
    if !nodes.is_empty() {
        let more = if nodes.len() > NAMED { format!(" and {} more", nodes.len() - NAMED) } else { String::new() };
        note(format_args!(
            "no answer from node {}{more}, whose work is missing here",
            nodes.iter().take(NAMED).format(", ")
        ));
    }
}

pub fn amount(resource: &str, amount: f64) -> String {
    resource.parse().map_or(amount.to_string(), |resource: Resource| resource.show(amount))
}

pub fn resources(resources: &BTreeMap<String, f64>) -> String {
    resources.iter().map(|(resource, value)| format!("{resource}={}", amount(resource, *value))).join(",")
}

/// An enum's value without its prefix, such as READY for STATE_READY.
pub fn word(name: &'static str) -> &'static str {
    name.split_once('_').map_or(name, |(_, word)| word)
}

/// A dash for an empty cell.
pub fn cell(text: &str) -> &str {
    if text.is_empty() { "-" } else { text }
}

/// A command that waits for a group or an actor asks this often why it is not ready.
pub const REASON_INTERVAL: Duration = Duration::from_secs(1);

/// Says why something waits, unless that is what it said last.
#[derive(Default)]
pub struct Reasons(String);

impl Reasons {
    pub fn tell(&mut self, reason: Option<&wire::api::WaitingReason>) {
        if let Some(reason) = reason.filter(|reason| reason.message != self.0) {
            note(&reason.message);
            self.0.clone_from(&reason.message);
        }
    }
}
