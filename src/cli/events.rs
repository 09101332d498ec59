//! `billet events`.

use itertools::Itertools;

use super::{
    ExitCode, SUCCESS,
    output::{Output, cell, printable, word},
};
use crate::{client::Client, wire::api};

pub async fn run(client: &Client, output: Output) -> anyhow::Result<ExitCode> {
    output.print(&api::ListEventsResponse { events: client.events().await? }, |list| {
        let rows = list.events.iter().map(|event| {
            let (time, kind) = (event.time.unwrap_or_default(), word(event.kind().as_str_name()));
            format!("{time}\t{kind}\t{}\t{}\n", cell(&printable(&event.node_name)), printable(&event.message))
        });
        format!("TIME\tKIND\tNODE\tMESSAGE\n{}", rows.format(""))
    })?;
    Ok(SUCCESS)
}
