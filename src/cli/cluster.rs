//! `billet status` and `billet node`.

use clap::{Args, Subcommand};
use itertools::Itertools;

use super::{
    ExitCode, SUCCESS,
    hints::page_link,
    output::{Output, amount, cell, hint, printable},
};
use crate::{client::Client, model::Amount, wire::api};

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes, with what is booked on each
    List,
    /// Take a node out of service: its tasks finish or move, its bundles move, and its agent exits
    Drain {
        #[arg(value_name = "NAME-OR-ID")]
        node: String,
    },
}

impl NodeCommand {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::List => {
                let nodes = client.nodes().await?.into_iter().sorted_by(|a, b| a.name.cmp(&b.name)).collect();
                output
                    .print(&api::ListNodesResponse { nodes, ..Default::default() }, |list| node_table(&list.nodes))?;
            }
            Self::Drain { node } => {
                output.print(&client.drain_node(&node).await?, |reply| node_table(reply.node.as_slice()))?
            }
        }
        Ok(SUCCESS)
    }
}

fn node_table(nodes: &[api::Node]) -> String {
    let rows = nodes.iter().map(|node| {
        let state = if node.draining {
            "draining"
        } else if node.connected {
            "alive"
        } else {
            "away"
        };
        let usage = node.total_resources.iter().map(|(resource, total)| {
            let booked = Amount::rounded(total - node.free_resources.get(resource).unwrap_or(&0.0));
            format!("{resource} {}/{}", amount(resource, booked), amount(resource, *total))
        });
        let labels = node.labels.iter().map(|(key, value)| format!("{key}={value}")).join(",");
        format!("{}\t{state}\t{}\t{}\t{}\t{}\n", node.name, usage.format(", "), node.leases, cell(&labels), node.id)
    });
    format!("NAME\tSTATE\tBOOKED/TOTAL\tLEASES\tLABELS\tID\n{}", rows.format(""))
}

#[derive(Args)]
#[command(after_help = "Examples:\n  billet status\n  xdg-open \"$(billet status --page)\"")]
pub struct Status {
    /// Print a link to the status page. Its key lets whoever has it look, and nothing else
    #[arg(long)]
    page: bool,
}

impl Status {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        if !self.page {
            return print_status(client, output).await;
        }
        let settings = client.settings();
        let link = client.settings().connect().await?;
        let address = link.connection.address();
        hint(&format!("{}\n", page_link(address, settings.security.uses_tls(address), &link.token)));
        Ok(SUCCESS)
    }
}

fn describe_nodes(status: &api::GetClusterStatusResponse) -> String {
    let troubles = [(status.away_nodes, "away"), (status.draining_nodes, "draining")];
    let troubles =
        troubles.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} of them {state}"));
    let losses = status.losses.iter().map(|loss| {
        format!(
            "\nlost\t{} at {}: {}",
            printable(&loss.node_name),
            loss.time.unwrap_or_default(),
            printable(&loss.reason)
        )
    });
    format!("{}{}", status.nodes, troubles.chain(losses).format(""))
}

async fn print_status(client: &Client, output: Output) -> anyhow::Result<ExitCode> {
    let status = client.status().await?;
    let metadata = client.metadata().await?;
    output.print(&status, |status| {
        let resources = status.total_resources.iter().map(|(resource, total)| {
            let free = status.free_resources.get(resource).copied().unwrap_or(0.0);
            format!("{resource}\t{} free of {}", amount(resource, free), amount(resource, *total))
        });
        let waiting = status.waiting.iter().map(|waiting| {
            let name = if waiting.name.is_empty() { String::new() } else { format!(" ({})", printable(&waiting.name)) };
            format!(
                "\n{}{name}\n  {}",
                waiting.id,
                printable(waiting.reason.as_ref().map_or("", |reason| &reason.message))
            )
        });
        let head = [
            format!(
                "cluster\t{} (Billet {} on {}, led by {})",
                metadata.cluster_id, metadata.version, metadata.store, metadata.leader
            ),
            format!("nodes\t{}", describe_nodes(status)),
        ];
        let tail = [
            format!("groups\t{} ready, {} waiting", status.ready_groups, status.waiting_groups),
            format!("actors\t{}", status.actors),
            format!("values\t{}, of {}", status.values, bytesize::ByteSize(status.value_bytes)),
            format!("jobs\t{}\nowners\t{}", status.jobs, status.owners),
            format!(
                "tasks\t{} queued, {} in flight on {} leases",
                status.queued_tasks, status.tasks_in_flight, status.leases
            ),
        ];
        head.into_iter().chain(resources).chain(tail).chain(waiting).join("\n")
    })?;
    Ok(SUCCESS)
}
