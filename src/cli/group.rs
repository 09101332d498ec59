//! `billet group`.

use std::time::Duration;

use clap::{Args, Subcommand};
use itertools::Itertools;
use tokio::time::Instant;

use super::{
    ExitCode,
    duration::parse_duration,
    exit_with,
    output::{Output, REASON_INTERVAL, Reasons, cell, note, printable, resources, word},
    placement::Preemption,
};
use crate::{
    client::Client,
    model::{Bundle, Error, GroupRef, GroupRequest, GroupSpec, Result, Selector, Strategy, limits},
    wire::api,
};

pub const EXAMPLES: &str = "\
Examples:
  billet group create-or-get train --bundle 4:CPU=2,GPU=1 --wait 1m
  billet run --group train --gang 4 --resources CPU=2,GPU=1 -- python train.py
  billet group remove train";

#[derive(Subcommand)]
pub enum GroupCommand {
    /// Inherit the calling task's group, find the group of this name, or create one
    #[command(
        after_help = "Example:\n  billet group create-or-get train --bundle 4:CPU=2,GPU=1 --strategy spread --wait 1m"
    )]
    CreateOrGet {
        name: Option<String>,
        #[command(flatten)]
        bundles: Bundles,
        /// pack or spread, which are preferences, or strict-pack or strict-spread, which are rules
        #[arg(long, default_value = "pack")]
        strategy: Strategy,
        /// Keep all bundles within one value of this label, such as a rack
        #[arg(long, value_name = "KEY")]
        same_label: Option<String>,
        /// Higher goes first
        #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
        priority: i32,
        /// Remove the group once it has had no tasks for this long
        #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
        idle_timeout: Option<Duration>,
        #[command(flatten)]
        preemption: Preemption,
    },
    /// Show a group: where its bundles are, or why it waits
    Get(Target),
    /// Wait until a group is ready
    Wait {
        #[command(flatten)]
        target: Target,
        /// Give up after this long, and exit with 1
        #[arg(long, visible_alias = "timeout", value_parser = parse_duration, value_name = "DURATION")]
        wait: Option<Duration>,
    },
    /// Grow a group by all of the new bundles or none
    AddBundles {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        bundles: Bundles,
    },
    /// Take back the added bundles that have not been placed
    WithdrawBundles(Target),
    /// Free some of a group's bundles. The others keep their indexes
    RemoveBundles {
        #[command(flatten)]
        target: Target,
        #[arg(required = true, value_name = "INDEX")]
        indexes: Vec<u32>,
    },
    /// Remove a group, and end its tasks
    Remove(Target),
    /// List the groups
    List,
}

#[derive(Args)]
pub struct Target {
    #[arg(value_name = "NAME-OR-ID")]
    group: String,
}

#[derive(Args)]
pub struct Bundles {
    /// Bundles, such as CPU=2, 4:CPU=1,GPU=0.5,memory=4Gi or GPU=1@zone=a. Can be repeated
    #[arg(long, required = true, value_name = "[COUNT:]RESOURCES[@SELECTOR]", value_parser = parse_bundles)]
    bundle: Vec<(usize, Bundle)>,
    /// The labels that nodes must have, for bundles with no selector of their own
    #[arg(long)]
    selector: Option<Selector>,
    /// Fail if the bundles cannot fit the present nodes even when those are idle
    #[arg(long)]
    fail_if_infeasible: bool,
    /// Wait this long for the group to be ready, and exit with 1 if it is not
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    wait: Option<Duration>,
}

fn parse_bundles(text: &str) -> Result<(usize, Bundle)> {
    let (text, selector) = text.split_once('@').unwrap_or((text, ""));
    let (count, resources) = text.split_once(':').unwrap_or(("1", text));
    let count = count
        .parse()
        .ok()
        .filter(|count| *count > 0)
        .ok_or_else(|| Error::invalid(format!("{count:?} is not a count of bundles")))?;
    limits::check("bundles", count, limits::BUNDLES_PER_GROUP)?;
    Ok((count, Bundle { resources: resources.parse()?, selector: selector.parse()? }))
}

impl Target {
    fn reference(&self) -> GroupRef {
        GroupRef::parse(&self.group, "")
    }
}

impl Bundles {
    fn expand(&self) -> Vec<Bundle> {
        let runs = self.bundle.iter().map(|(count, bundle)| {
            let shared = self.selector.clone().filter(|_| bundle.selector.is_empty());
            vec![Bundle { selector: shared.unwrap_or_else(|| bundle.selector.clone()), ..bundle.clone() }; *count]
        });
        runs.concat()
    }
}

impl GroupCommand {
    pub async fn run(
        self,
        client: &Client,
        only_namespace: Option<String>,
        output: Output,
    ) -> anyhow::Result<ExitCode> {
        let is_success = match self {
            Self::CreateOrGet { name, bundles, strategy, same_label, priority, idle_timeout, preemption } => {
                let spec = GroupSpec {
                    name: name.unwrap_or_default(),
                    namespace: String::new(),
                    preemptible: preemption.grace(),
                    strategy,
                    bundles: bundles.expand(),
                    same_label,
                    priority,
                    idle_timeout,
                };
                let request =
                    GroupRequest { spec, fail_if_infeasible: bundles.fail_if_infeasible, ..GroupRequest::default() };
                let mut reply = client.create_or_get(request, Duration::ZERO).await?;
                let is_success = wait_for(client, reply.group.get_or_insert_default(), bundles.wait).await?;
                output.print(&reply, |reply| {
                    format!("outcome\t{}\n{}", word(reply.outcome().as_str_name()), describe(&reply.group))
                })?;
                is_success
            }
            Self::Get(target) => show(client, &target, None, output).await?,
            Self::Wait { target, wait } => show(client, &target, wait.or(Some(Duration::MAX)), output).await?,
            Self::AddBundles { target, bundles } => {
                let mut group = client
                    .add_bundles(&target.reference(), &bundles.expand(), bundles.fail_if_infeasible, Duration::ZERO)
                    .await?;
                let is_success = wait_for(client, &mut group, bundles.wait).await?;
                output.print(&api::AddBundlesResponse { group: Some(group) }, |reply| describe(&reply.group))?;
                is_success
            }
            Self::WithdrawBundles(target) => {
                let group = Some(client.withdraw_bundles(&target.reference()).await?);
                output.print(&api::WithdrawBundlesResponse { group }, |reply| describe(&reply.group)).map(|()| true)?
            }
            Self::RemoveBundles { target, indexes } => {
                let group = Some(client.remove_bundles(&target.reference(), &indexes).await?);
                output.print(&api::RemoveBundlesResponse { group }, |reply| describe(&reply.group)).map(|()| true)?
            }
            Self::Remove(target) => {
                let group = client.remove_group(&target.reference()).await?;
                let id = group.id.clone();
                output.print(&api::RemoveResponse { group: Some(group) }, |_| format!("removed {id}")).map(|()| true)?
            }
            Self::List => {
                let list = api::PlacementGroupServiceListResponse {
                    groups: client.groups(only_namespace.as_deref()).await?,
                    ..Default::default()
                };
                output.print(&list, |list| table(&list.groups)).map(|()| true)?
            }
        };
        Ok(exit_with(is_success))
    }
}

async fn show(client: &Client, target: &Target, wait: Option<Duration>, output: Output) -> anyhow::Result<bool> {
    let mut group = client.group(&target.reference(), Duration::ZERO).await?;
    let is_success = wait_for(client, &mut group, wait).await?;
    output.print(&api::PlacementGroupServiceGetResponse { group: Some(group) }, |reply| describe(&reply.group))?;
    Ok(is_success)
}

/// Keeps `group` up to date while it waits. Returns false if a wait was asked for and the group is not ready.
async fn wait_for(client: &Client, group: &mut api::PlacementGroup, wait: Option<Duration>) -> Result<bool> {
    let Some(deadline) = wait.map(|wait| Instant::now() + wait.min(limits::LONGEST_DURATION)) else { return Ok(true) };
    let mut reasons = Reasons::default();
    while matches!(group.state(), api::State::Pending | api::State::Repairing) && Instant::now() < deadline {
        reasons.tell(group.waiting_reason.as_ref());
        *group = client.group(&group.group_id()?.into(), REASON_INTERVAL.min(deadline - Instant::now())).await?;
    }
    if group.state() == api::State::Removed {
        note("group removed");
    }
    Ok(group.state() == api::State::Ready)
}

fn describe(group: &Option<api::PlacementGroup>) -> String {
    let Some(group) = group else { return String::new() };
    let reason = group.waiting_reason.as_ref().map_or(String::new(), |reason| printable(&reason.message));
    let fields = [
        ("id", group.id.as_str()),
        ("name", &group.name),
        ("namespace", &group.namespace),
        ("state", word(group.state().as_str_name())),
        ("reason", &reason),
        ("strategy", word(group.strategy().as_str_name())),
        ("same label", &group.same_label),
        ("preemptible", if group.preemptible { "yes" } else { "" }),
        ("owner", &group.owner_id),
    ];
    let fields = fields.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("{name}\t{value}\n"));
    let mut first = 0;
    let runs = group.bundles.iter().dedup_with_count().map(|(count, bundle)| {
        let indexes = if count == 1 { first.to_string() } else { format!("{first}-{}", first + count - 1) };
        first += count;
        let selector = cell(&bundle.label_selector);
        let gpus = bundle.gpus.join(",");
        format!(
            "{indexes}\t{}\t{selector}\t{}\t{}\n",
            resources(&bundle.resources),
            if bundle.removed { "(removed)" } else { cell(&bundle.node_name) },
            cell(&gpus)
        )
    });
    format!("{}\nBUNDLE\tRESOURCES\tSELECTOR\tNODE\tGPUS\n{}", fields.format(""), runs.format(""))
}

fn table(groups: &[api::PlacementGroup]) -> String {
    let rows = groups.iter().map(|group| {
        let state = word(group.state().as_str_name());
        let strategy = word(group.strategy().as_str_name());
        let nodes = group.bundles.iter().map(|bundle| &bundle.node_id).filter(|node| !node.is_empty()).unique().count();
        format!(
            "{}\t{}\t{state}\t{strategy}\t{}\t{nodes}\t{}\n",
            cell(&group.name),
            cell(&group.namespace),
            group.bundles.iter().filter(|bundle| !bundle.removed).count(),
            group.id
        )
    });
    format!("NAME\tNAMESPACE\tSTATE\tSTRATEGY\tBUNDLES\tNODES\tID\n{}", rows.format(""))
}
