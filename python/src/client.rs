//! A cluster's address and credentials, and the calls that need no owner.

use std::{collections::BTreeMap, path::PathBuf};

use billet::{
    Bundle, GroupRef, GroupRequest, GroupSpec, Resources, Security, Settings, api,
    client::{Overrides, TokenSource},
};
use pyo3::prelude::*;

use crate::{
    conversions::{exception, parse, seconds},
    owner::Owner,
    waiting::call,
};

/// Amounts by resource, and a selector.
type BundleArgument = (BTreeMap<String, f64>, String);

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
    owner: Option<String>,
}

#[derive(IntoPyObject)]
pub struct Group {
    id: String,
    name: String,
    state: &'static str,
    waiting_reason: Option<String>,
    /// Each bundle's resources, and the name of its node.
    bundles: Vec<(BTreeMap<String, f64>, String)>,
}

impl From<api::PlacementGroup> for Group {
    fn from(group: api::PlacementGroup) -> Self {
        Self {
            state: group.state().as_str_name().trim_start_matches("STATE_"),
            id: group.id,
            name: group.name,
            waiting_reason: group.waiting_reason.map(|reason| reason.message),
            bundles: group.bundles.into_iter().map(|bundle| (bundle.resources, bundle.node_name)).collect(),
        }
    }
}

fn bundles(given: Vec<BundleArgument>) -> PyResult<Vec<Bundle>> {
    let bundle = |(amounts, selector): BundleArgument| {
        Ok(Bundle { resources: Resources::new(amounts).map_err(exception)?, selector: parse(&selector)? })
    };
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
        let Connection { credentials, token_file, tls_ca, tls_identity, allow_plaintext, .. } = given;
        let token = token.or(token_file.map(TokenSource::File));
        let security = Security { tls_ca, tls_identity, allow_plaintext };
        let settings = Settings::from_env_with(Overrides { addresses, credentials, token, security });
        Ok(Self(billet::Client::new(settings.map_err(exception)?)))
    }

    /// Checks that the server answers and is compatible, and returns its version.
    fn check_alive(&self, py: Python, timeout: f64) -> PyResult<String> {
        let reply = call(py, billet::client::check_alive(self.0.settings(), seconds(timeout)?))?;
        reply.check_compatible().map_err(exception)?;
        Ok(reply.version)
    }

    fn owner(&self, py: Python) -> PyResult<Owner> {
        Owner::new(call(py, self.0.owner())?)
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
        };
        let owner = given.owner.as_deref().map(parse).transpose()?;
        let request = GroupRequest { spec, owner, fail_if_infeasible, ..GroupRequest::default() };
        let reply = call(py, self.0.create_or_get(request, Default::default()))?;
        Ok((reply.outcome().as_str_name().trim_start_matches("OUTCOME_"), reply.group.unwrap_or_default().into()))
    }

    fn group(&self, py: Python, name_or_id: &str, namespace: &str, wait: f64) -> PyResult<Group> {
        call(py, self.0.group(&GroupRef::parse(name_or_id, namespace), seconds(wait)?)).map(Into::into)
    }

    fn add_bundles(&self, py: Python, id: &str, added: Vec<BundleArgument>) -> PyResult<()> {
        call(py, self.0.add_bundles(&GroupRef::Id(parse(id)?), &bundles(added)?, false, Default::default())).map(drop)
    }

    fn withdraw_bundles(&self, py: Python, id: &str) -> PyResult<()> {
        call(py, self.0.withdraw_bundles(&GroupRef::Id(parse(id)?))).map(drop)
    }

    fn remove_group(&self, py: Python, id: &str) -> PyResult<()> {
        call(py, self.0.remove_group(&GroupRef::Id(parse(id)?))).map(drop)
    }
}
