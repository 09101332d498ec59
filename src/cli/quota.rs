//! `billet quota`.

use clap::{ArgGroup, Args, Subcommand};
use itertools::Itertools;

use super::{
    ExitCode, SUCCESS,
    output::{Output, cell, resources},
};
use crate::{
    client::Client,
    model::{Quota, Resources},
    wire::api,
};

pub const EXAMPLES: &str = "\
Examples:
  billet quota set vision --guarantee GPU=8 --limit GPU=16
  billet quota list";

#[derive(Subcommand)]
pub enum QuotaCommand {
    /// Replace a namespace's quota
    Set(Box<Set>),
    /// Remove a namespace's quota
    Remove {
        #[arg(value_name = "NAMESPACE")]
        name: String,
    },
    /// List the quotas, with what each namespace has booked
    List,
}

#[derive(Args)]
#[command(group = ArgGroup::new("amounts").required(true).multiple(true))]
pub struct Set {
    #[arg(value_name = "NAMESPACE")]
    name: String,
    /// What others may only borrow, with preemptible work
    #[arg(long, value_name = "RESOURCES", group = "amounts")]
    guarantee: Option<Resources>,
    /// The most that the namespace may book
    #[arg(long, value_name = "RESOURCES", group = "amounts")]
    limit: Option<Resources>,
}

impl QuotaCommand {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Set(set) => {
                let Set { name, guarantee, limit } = *set;
                let quota = Quota { guarantee: guarantee.unwrap_or_default(), limit: limit.unwrap_or_default() };
                let quota = Some(client.set_quota(&name, &quota).await?);
                output.print(&api::SetQuotaResponse { quota }, |reply| table(reply.quota.as_slice()))?;
            }
            Self::Remove { name } => {
                let exists = client.quotas().await?.iter().any(|quota| quota.namespace == name);
                anyhow::ensure!(exists, "the namespace {name:?} has no quota");
                let quota = Some(client.set_quota(&name, &Quota::default()).await?);
                output.print(&api::SetQuotaResponse { quota }, |_| format!("removed the quota of {name:?}"))?;
            }
            Self::List => {
                output
                    .print(&api::ListQuotasResponse { quotas: client.quotas().await? }, |list| table(&list.quotas))?;
            }
        }
        Ok(SUCCESS)
    }
}

fn table(quotas: &[api::Quota]) -> String {
    let rows = quotas.iter().map(|quota| {
        let amounts = [&quota.guarantee, &quota.limit, &quota.used].map(resources);
        format!("{}\t{}\n", cell(&quota.namespace), amounts.iter().map(|text| cell(text)).format("\t"))
    });
    format!("NAMESPACE\tGUARANTEE\tLIMIT\tBOOKED\n{}", rows.format(""))
}
