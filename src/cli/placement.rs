//! The options that say where work runs, which `billet run` and `billet actor` share.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use clap::{Args, ValueEnum};

use super::{Usage, duration::parse_duration, key_value};
use crate::{
    client::{Client, variables},
    model::{Environment, Grace, GroupRef, Hint, JobSpec, Resources, Selector},
};

#[derive(Args)]
pub struct Placement {
    /// What each task or member takes, such as CPU=2,GPU=0.5,memory=4Gi [default: CPU=1, and nothing for an actor of one object]
    #[arg(long)]
    resources: Option<Resources>,
    /// Run inside this placement group
    #[arg(long, value_name = "NAME-OR-ID")]
    group: Option<String>,
    /// Run only in this bundle of the group
    #[arg(long, value_name = "I")]
    bundle_index: Option<u32>,
    /// Have the tasks' own groups and jobs go into this job's group
    #[arg(long)]
    inherit_placement_group: bool,
    /// The labels that nodes must have, such as zone=a or 'gpu in (a100,h100)'
    #[arg(long)]
    selector: Option<Selector>,
    /// Where tasks outside a group would like to run
    #[arg(long, value_enum)]
    hint: Option<HintArgument>,
    /// Higher goes first
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    #[command(flatten)]
    preemption: Preemption,
    /// Fail if a task fits no present node, and do not wait for one to join
    #[arg(long)]
    fail_if_infeasible: bool,
    /// Add a variable to the agent's environment. A NAME alone has the value that it has here. Can be repeated
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// The directory on the nodes to run in [default: the current one for a command, and the agent's for a handler]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Send this folder to the nodes, and run in their copy of it. What .gitignore names stays behind
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    /// Install this on the nodes with uv, as in 'numpy>=2'. Can be repeated
    #[arg(long, value_name = "REQUIREMENT")]
    package: Vec<String>,
}

fn variable(text: &str) -> Result<(String, String), String> {
    key_value(text).or_else(|_| {
        Ok((text.into(), std::env::var(text).map_err(|error| format!("{error}; write it as NAME=VALUE"))?))
    })
}

#[derive(Args)]
pub struct Preemption {
    /// Let more urgent work evict this, which then waits and starts again
    #[arg(long)]
    preemptible: bool,
    /// The time between TERM and KILL in an eviction [default: 30s]
    #[arg(long, requires = "preemptible", value_parser = parse_duration, value_name = "DURATION")]
    grace: Option<Duration>,
}

impl Preemption {
    pub fn grace(&self) -> Option<Grace> {
        self.preemptible.then(|| self.grace.map(Grace).unwrap_or_default())
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum HintArgument {
    /// Over the nodes
    Spread,
    /// On the node of the task that runs this command
    StayWithCaller,
}

impl Placement {
    pub fn names_resources(&self) -> bool {
        self.resources.is_some()
    }

    pub fn sets_variable(&self, name: &str) -> bool {
        self.env.iter().any(|(it, _)| it == name)
    }

    /// Returns `spec` with these options.
    pub async fn apply(&self, spec: JobSpec, client: &Client) -> anyhow::Result<JobSpec> {
        let group = match self.group.as_ref().map(|group| GroupRef::parse(group, "")) {
            Some(GroupRef::Id(id)) => Some(id),
            Some(name) => Some(client.group(&name, Duration::ZERO).await?.group_id()?),
            None => None,
        };
        let environment = Environment::new(None, &self.package)?;
        let upload = match &self.upload {
            Some(folder) => Some(client.upload(folder, None).await?),
            None => None,
        };
        // A handler's worker process runs in the agent's directory, unless another is named.
        let has_workdir = spec.program.handler().is_none() || self.workdir.is_some();
        Ok(JobSpec {
            resources: self.resources.clone().unwrap_or(spec.resources),
            group,
            bundle_index: self.bundle_index,
            inherit_placement_group: self.inherit_placement_group,
            selector: self.selector.clone().unwrap_or_default(),
            priority: self.priority,
            preemptible: self.preemption.grace(),
            env: self.env.iter().cloned().collect(),
            workdir: has_workdir.then(|| self.workdir()).transpose()?,
            environment: Environment { upload, ..environment },
            hint: self.hint.map(|hint| match hint {
                HintArgument::Spread => Hint::Spread,
                HintArgument::StayWithCaller => Hint::StayWithCaller,
            }),
            fail_if_infeasible: self.fail_if_infeasible,
            ..spec
        })
    }

    /// With an upload, which may be that of the task that runs this command, the path starts at that.
    fn path_on_nodes(&self) -> std::io::Result<PathBuf> {
        let upload = self.upload.clone().or_else(|| std::env::var_os(variables::UPLOAD_DIR).map(Into::into));
        match (upload, &self.workdir) {
            (None, workdir) => workdir.as_ref().map_or_else(std::env::current_dir, std::path::absolute),
            (Some(_), Some(workdir)) => Ok(workdir.clone()),
            (Some(upload), None) => {
                let here = std::env::current_dir()?;
                Ok(Path::new(".").join(here.strip_prefix(upload.canonicalize()?).unwrap_or("".as_ref())))
            }
        }
    }

    fn workdir(&self) -> anyhow::Result<String> {
        let path = self.path_on_nodes().context("cannot find the current directory; pass --workdir")?.into_os_string();
        Ok(path.into_string().map_err(|path| Usage(format!("the directory {path:?} is not UTF-8; pass --workdir")))?)
    }
}
