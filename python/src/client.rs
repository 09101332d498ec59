//! A cluster's address and credentials, and the calls that need no owner.

use std::{collections::BTreeMap, path::PathBuf};

use billet::{
    ActorRef, Bundle, GroupRef, GroupRequest, GroupSpec, Quota, Security, Settings, api,
    client::{Overrides, TokenSource},
};
use pyo3::prelude::*;

use crate::{
    actors::{Actor, ActorArguments},
    conversions::{amounts, exception, grace, parse, seconds},
    inspect,
    options::Options,
    owner::Owner,
    waiting::call,
};

/// Amounts by resource, and a selector.
type BundleArgument = (Amounts, String);
type Amounts = BTreeMap<String, f64>;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Connection {
    address: Option<String>,
    #[pyo3(default)]
    credentials: Option<PathBuf>,
    #[pyo3(default)]
    token: Option<String>,
    #[pyo3(default)]
    token_file: Option<PathBuf>,
    #[pyo3(default)]
    tls_ca: Option<PathBuf>,
    #[pyo3(default)]
    tls_identity: Option<PathBuf>,
    #[pyo3(default)]
    allow_plaintext: bool,
    #[pyo3(default)]
    namespace: Option<String>,
    /// Whether the client is not the child of the task that it runs in, and so outlives that.
    #[pyo3(default)]
    is_independent: bool,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct GroupArguments {
    bundles: Vec<BundleArgument>,
    name: String,
    namespace: String,
    strategy: String,
    same_label: Option<String>,
    priority: i32,
    idle_timeout: Option<f64>,
    fail_if_infeasible: bool,
    preemptible: bool,
    grace: Option<f64>,
    owner: Option<String>,
}

#[derive(IntoPyObject)]
pub struct Group {
    id: String,
    name: String,
    state: &'static str,
    waiting_reason: Option<String>,
    bundles: Vec<PlacedBundle>,
}

/// The resources, the node, its address, the GPUs and whether it has been removed.
type PlacedBundle = (Amounts, String, String, Vec<String>, bool);

impl From<api::PlacementGroup> for Group {
    fn from(group: api::PlacementGroup) -> Self {
        Self {
            state: group.state().as_str_name().trim_start_matches("STATE_"),
            id: group.id,
            name: group.name,
            waiting_reason: group.waiting_reason.map(|reason| reason.message),
            bundles: group
                .bundles
                .into_iter()
                .map(|it| (it.resources, it.node_name, it.address, it.gpus, it.removed))
                .collect(),
        }
    }
}

fn bundles(given: Vec<BundleArgument>) -> PyResult<Vec<Bundle>> {
    let bundle =
        |(given, selector): BundleArgument| Ok(Bundle { resources: amounts(given)?, selector: parse(&selector)? });
    given.into_iter().map(bundle).collect()
}

#[pyclass(frozen, module = "billet._native")]
pub struct Client(pub billet::Client);

#[pymethods]
impl Client {
    /// What is not given comes from the environment. Nothing connects yet.
    #[new]
    fn new(given: Connection) -> PyResult<Self> {
        let addresses = given.address.iter().flat_map(|list| list.split(',')).map(parse).collect::<PyResult<_>>()?;
        let token = given.token.as_deref().map(parse).transpose()?.map(TokenSource::Given);
        let Connection { credentials, token_file, tls_ca, tls_identity, allow_plaintext, namespace, .. } = given;
        let token = token.or(token_file.map(TokenSource::File));
        let security = Security { tls_ca, tls_identity, allow_plaintext };
        let settings = Settings::from_env_with(Overrides { addresses, credentials, token, security, namespace });
        let mut settings = settings.map_err(exception)?;
        settings.caller.parent.take_if(|_| given.is_independent);
        Ok(Self(billet::Client::new(settings)))
    }

    /// Checks that the server answers and is compatible, and returns its version.
    fn check_alive(&self, py: Python, timeout: f64) -> PyResult<String> {
        let reply = call(py, billet::client::check_alive(self.0.settings(), seconds(timeout)?))?;
        reply.check_compatible().map_err(exception)?;
        Ok(reply.version)
    }

    /// `name` goes before the names of its jobs, unless it is empty.
    fn owner(&self, py: Python, name: String) -> PyResult<Owner> {
        billet::model::limits::check_name("name", &name).map_err(exception)?;
        Owner::new(call(py, self.0.owner())?, name)
    }

    /// Stores the folder for as long as the owner lives, and returns its id.
    fn upload(&self, py: Python, folder: PathBuf, owner: &str) -> PyResult<String> {
        Ok(call(py, self.0.upload(&folder, Some(parse(owner)?)))?.to_string())
    }

    fn total_resources(&self, py: Python) -> PyResult<BTreeMap<String, f64>> {
        Ok(call(py, self.0.status())?.total_resources)
    }

    /// The outcome and the group.
    fn create_or_get(&self, py: Python, given: GroupArguments) -> PyResult<(&'static str, Group)> {
        let GroupArguments { name, namespace, same_label, priority, fail_if_infeasible, .. } = given;
        let spec = GroupSpec {
            name,
            namespace,
            strategy: parse(&given.strategy)?,
            bundles: bundles(given.bundles)?,
            same_label,
            priority,
            idle_timeout: given.idle_timeout.map(seconds).transpose()?,
            preemptible: grace(given.preemptible, given.grace)?,
        };
        let owner = given.owner.as_deref().map(parse).transpose()?;
        let request = GroupRequest { spec, owner, fail_if_infeasible, ..GroupRequest::default() };
        let reply = call(py, self.0.create_or_get(request, Default::default()))?;
        Ok((reply.outcome().as_str_name().trim_start_matches("OUTCOME_"), reply.group.unwrap_or_default().into()))
    }

    fn group(&self, py: Python, name_or_id: &str, namespace: &str, wait: f64) -> PyResult<Group> {
        call(py, self.0.group(&GroupRef::parse(name_or_id, namespace), seconds(wait)?)).map(Into::into)
    }

    /// The outcome and the actor.
    fn create_or_get_actor(
        &self,
        py: Python,
        options: &Options,
        given: ActorArguments,
    ) -> PyResult<(&'static str, Actor)> {
        let reply = call(py, self.0.create_or_get_actor(given.into_request(&options.0)?, Default::default()))?;
        let outcome = reply.outcome().as_str_name().trim_start_matches("OUTCOME_");
        Ok((outcome, reply.actor.unwrap_or_default().try_into().map_err(exception)?))
    }

    /// The actor, after waiting up to `wait` for it to end.
    fn actor(&self, py: Python, name_or_id: &str, namespace: &str, wait: f64) -> PyResult<Actor> {
        let reference = ActorRef::parse(name_or_id, namespace);
        call(py, self.0.actor_when_ended(&reference, seconds(wait)?))?.try_into().map_err(exception)
    }

    fn remove_actor(&self, py: Python, id: &str, kill: bool) -> PyResult<Actor> {
        let id = &ActorRef::Id(parse(id)?);
        let actor = match kill {
            true => call(py, self.0.kill_actor(id, Default::default())),
            false => call(py, self.0.close_actor(id, Default::default())),
        };
        actor?.try_into().map_err(exception)
    }

    fn add_bundles(&self, py: Python, id: &str, added: Vec<BundleArgument>) -> PyResult<()> {
        call(py, self.0.add_bundles(&GroupRef::Id(parse(id)?), &bundles(added)?, false, Default::default())).map(drop)
    }

    fn withdraw_bundles(&self, py: Python, id: &str) -> PyResult<()> {
        call(py, self.0.withdraw_bundles(&GroupRef::Id(parse(id)?))).map(drop)
    }

    fn remove_bundles(&self, py: Python, id: &str, indexes: Vec<u32>) -> PyResult<()> {
        call(py, self.0.remove_bundles(&GroupRef::Id(parse(id)?), &indexes)).map(drop)
    }

    fn set_quota(&self, py: Python, namespace: &str, guarantee: Amounts, limit: Amounts) -> PyResult<()> {
        let quota = Quota { guarantee: amounts(guarantee)?, limit: amounts(limit)? };
        call(py, self.0.set_quota(namespace, &quota)).map(drop)
    }

    /// Each namespace with its guarantee, its limit and what it has booked.
    fn quotas(&self, py: Python) -> PyResult<BTreeMap<String, (Amounts, Amounts, Amounts)>> {
        let quotas = call(py, self.0.quotas())?.into_iter();
        Ok(quotas.map(|it| (it.namespace, (it.guarantee, it.limit, it.used))).collect())
    }

    fn jobs(&self, py: Python, all: bool) -> PyResult<Vec<inspect::Job>> {
        let jobs = if all { call(py, self.0.all_jobs()) } else { call(py, self.0.jobs()) };
        Ok(jobs?.into_iter().map(Into::into).collect())
    }

    /// The tasks, and the nodes that have not answered.
    fn tasks(
        &self,
        py: Python,
        target: &str,
        index: Option<u64>,
        limit: u32,
        stacks: bool,
    ) -> PyResult<(Vec<inspect::RunningTask>, Vec<String>)> {
        let target = self.0.target(target, index);
        let list = if stacks { call(py, self.0.stacks(target, limit)) } else { call(py, self.0.tasks(target, limit)) }?;
        Ok((list.tasks.into_iter().map(Into::into).collect(), list.silent_nodes))
    }

    fn logs(&self, target: &str, index: Option<u64>, follow: bool) -> inspect::Logs {
        inspect::Logs::new(&self.0, self.0.target(target, index), follow)
    }

    fn events(&self, py: Python) -> PyResult<Vec<inspect::Event>> {
        Ok(call(py, self.0.events())?.into_iter().map(Into::into).collect())
    }

    fn remove_group(&self, py: Python, id: &str) -> PyResult<()> {
        call(py, self.0.remove_group(&GroupRef::Id(parse(id)?))).map(drop)
    }
}
