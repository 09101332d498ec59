//! Where the server is, how to trust it, and where in the cluster the caller runs.

use std::{env, path::PathBuf, str::FromStr, sync::LazyLock, time::Duration};

use itertools::Itertools;
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use nix::unistd::{Uid, User};

use super::{
    dial::{Connection, Security},
    first_answer::first_to_answer,
    token::Token,
};
use crate::model::{Address, Environment, Error, ErrorKind, GroupId, JobSpec, Parent, Result, limits};

/// How long the servers get to answer and prove themselves.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The names of the environment variables that clients read, and that agents set for tasks.
pub mod variables {
    pub const ADDRESS: &str = "BILLET_ADDRESS";
    pub const CREDENTIALS: &str = "BILLET_CREDENTIALS";
    pub const TOKEN: &str = "BILLET_TOKEN";
    pub const TOKEN_FILE: &str = "BILLET_TOKEN_FILE";
    pub const TLS_CA: &str = "BILLET_TLS_CA";
    pub const TLS_IDENTITY: &str = "BILLET_TLS_IDENTITY";
    pub const ALLOW_PLAINTEXT: &str = "BILLET_ALLOW_PLAINTEXT";
    pub const NAMESPACE: &str = "BILLET_NAMESPACE";
    pub const UPLOAD: &str = "BILLET_UPLOAD";
    pub const UPLOAD_DIR: &str = "BILLET_UPLOAD_DIR";
    pub const PACKAGES: &str = "BILLET_PACKAGES";
    pub const TASK: &str = "BILLET_TASK";
    pub const ATTEMPT: &str = "BILLET_ATTEMPT";
    pub const PARENT: &str = "BILLET_PARENT";
    pub const GROUP: &str = "BILLET_PLACEMENT_GROUP";
    pub const INHERIT: &str = "BILLET_INHERIT_PLACEMENT_GROUP";
}

/// The files in a folder that `billet credentials` makes. Only a server's folder has the last two.
pub mod credential_files {
    pub const TOKEN: &str = "token";
    pub const AUTHORITY: &str = "ca.pem";
    pub const IDENTITY: &str = "client.pem";
    pub const SERVER_CERTIFICATE: &str = "server.pem";
    pub const SERVER_KEY: &str = "server.key";
}

/// Settings from options or variables. A token or TLS file that is given here overrides the one in `credentials`.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub addresses: Vec<Address>,
    /// A folder from `billet credentials`, for the token, the authority and a client certificate.
    pub credentials: Option<PathBuf>,
    pub token: Option<TokenSource>,
    pub security: Security,
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub enum TokenSource {
    /// The file in which a server on this machine puts the token that it makes.
    #[default]
    Local,
    File(PathBuf),
    Given(Token),
}

/// The task that a client runs in, if it runs in one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub parent: Option<Parent>,
    pub group: Option<GroupId>,
    /// Whether its groups and jobs go into `group`.
    pub inherit: bool,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// The servers' addresses. The first server to answer is used.
    pub addresses: Vec<Address>,
    pub token: TokenSource,
    pub security: Security,
    pub caller: Caller,
    /// The namespace of the jobs, groups, actors and names that have an empty one.
    pub namespace: String,
    /// The upload and the packages of the jobs and actors that name none. In a task, they are the task's own.
    pub environment: Environment,
}

/// A connection to a server that has proved that it knows the token.
pub struct Link {
    pub connection: Connection,
    pub token: Token,
}

impl Link {
    pub fn service(&self) -> InterceptedService<Channel, Token> {
        InterceptedService::new(self.connection.channel.clone(), self.token.clone())
    }
}

impl TokenSource {
    pub fn read(&self) -> Result<Token> {
        match self {
            Self::Given(token) => Ok(token.clone()),
            Self::File(path) => Token::read(path),
            Self::Local => Token::read(&Token::default_file()?).map_err(|error| {
                ErrorKind::Unauthenticated.because(format!(
                    "{error}; give the cluster's token with --credentials, BILLET_TOKEN or --token-file"
                ))
            }),
        }
    }

    pub(crate) fn file(&self) -> Option<PathBuf> {
        match self {
            Self::Given(_) => None,
            Self::File(path) => Some(path.clone()),
            Self::Local => Token::default_file().ok(),
        }
    }

    /// Reads the token, and creates its file if there is none. This is for a server.
    pub fn read_or_create(&self) -> Result<Token> {
        match self {
            Self::Given(token) => Ok(token.clone()),
            Self::File(path) => Token::read_or_create(path),
            Self::Local => Token::read_or_create(&Token::default_file()?),
        }
    }
}

/// An empty variable counts as unset.
fn variable<T: FromStr<Err: ToString>>(name: &str) -> Result<Option<T>> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    let parsed = value.map(|value| {
        value
            .to_str()
            .ok_or("it is not UTF-8".into())
            .and_then(|text| text.parse().map_err(|error: T::Err| error.to_string()))
    });
    parsed.transpose().map_err(|problem: String| Error::invalid(problem).within(name))
}

fn switch(name: &str) -> Result<bool> {
    match variable::<String>(name)?.map(|value| value.to_ascii_lowercase()).as_deref() {
        None | Some("0" | "false" | "no" | "off") => Ok(false),
        Some("1" | "true" | "yes" | "on") => Ok(true),
        Some(other) => Err(Error::invalid(format!("{name}: {other:?} is neither true nor false"))),
    }
}

fn listed_addresses() -> Result<Vec<Address>> {
    let listed = variable(variables::ADDRESS)?.unwrap_or(Address::DEFAULT.to_owned());
    listed.split(',').map(str::parse).try_collect().map_err(|error: Error| error.within(variables::ADDRESS))
}

impl Overrides {
    /// Reads the variables except `BILLET_ADDRESS`, so that a malformed address is no error when an option replaces it.
    fn from_env() -> Result<Self> {
        let given = variable(variables::TOKEN)?.map(TokenSource::Given);
        Ok(Self {
            addresses: Vec::new(),
            credentials: variable(variables::CREDENTIALS)?,
            token: given.or(variable(variables::TOKEN_FILE)?.map(TokenSource::File)),
            security: Security {
                tls_ca: variable(variables::TLS_CA)?,
                tls_identity: variable(variables::TLS_IDENTITY)?,
                allow_plaintext: switch(variables::ALLOW_PLAINTEXT)?,
            },
            namespace: variable(variables::NAMESPACE)?,
        })
    }

    fn with_credentials(mut self) -> Result<Self> {
        if let Some(folder) = &self.credentials {
            if folder.join("client").is_dir() {
                let folder = folder.display();
                return Err(Error::invalid(format!(
                    "the credentials are in {folder}/client and {folder}/server; give one of those"
                )));
            }
            self.token.get_or_insert_with(|| TokenSource::File(folder.join(credential_files::TOKEN)));
            self.security.tls_ca.get_or_insert_with(|| folder.join(credential_files::AUTHORITY));
            self.security.tls_identity.get_or_insert_with(|| folder.join(credential_files::IDENTITY));
        }
        Ok(self)
    }
}

impl Settings {
    /// Creates settings for one address and a token, for a caller outside any task.
    pub fn new(address: Address, token: Token) -> Self {
        Self {
            addresses: vec![address],
            token: TokenSource::Given(token),
            security: Security::default(),
            caller: Caller::default(),
            namespace: String::new(),
            environment: Environment::default(),
        }
    }

    /// Reads the `BILLET_*` variables. With none set, this finds a server on this machine.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Overrides::default())
    }

    /// Does what [`Self::from_env`] does, but the settings in `given` override the environment.
    pub fn from_env_with(given: Overrides) -> Result<Self> {
        let addresses = if given.addresses.is_empty() { listed_addresses()? } else { given.addresses.clone() };
        let caller = Caller {
            parent: variable(variables::PARENT)?,
            group: variable(variables::GROUP)?,
            inherit: switch(variables::INHERIT)?,
        };
        let given = given.with_credentials()?;
        let found = Overrides::from_env()?.with_credentials()?;
        let security = Security {
            tls_ca: given.security.tls_ca.or(found.security.tls_ca),
            tls_identity: given.security.tls_identity.or(found.security.tls_identity),
            allow_plaintext: given.security.allow_plaintext || found.security.allow_plaintext,
        };
        let namespace = given.namespace.or(found.namespace).unwrap_or_default();
        limits::check_name("namespace", &namespace)?;
        let packages: String = variable(variables::PACKAGES)?.unwrap_or_default();
        let environment = Environment::new(variable(variables::UPLOAD)?, packages.lines())?;
        Ok(Self {
            addresses,
            token: given.token.or(found.token).unwrap_or_default(),
            security,
            caller,
            namespace,
            environment,
        })
    }

    pub(crate) fn namespace_or_own(&self, namespace: &str) -> String {
        if namespace.is_empty() { &self.namespace } else { namespace }.into()
    }

    /// Gives a job the caller's namespace, environment, inherited group, user and host, unless it names its own.
    pub(crate) fn place(&self, spec: JobSpec) -> JobSpec {
        let Caller { group, inherit, .. } = self.caller;
        let or_own = |given: String, own: &String| if given.is_empty() { own.clone() } else { given };
        JobSpec {
            user: or_own(spec.user, &USER),
            host: or_own(spec.host, &HOST),
            namespace: self.namespace_or_own(&spec.namespace),
            environment: spec.environment.or(&self.environment),
            group: spec.group.or(group.filter(|_| inherit)),
            inherit_placement_group: spec.inherit_placement_group || inherit,
            ..spec
        }
    }

    /// Connects to the first server that proves itself.
    pub(crate) async fn connect(&self) -> Result<Link> {
        self.addresses
            .iter()
            .try_for_each(|address| self.security.check(address, "--credentials, --tls-ca or https://"))?;
        first_to_answer(&self.addresses, CONNECT_TIMEOUT, |address, round| async move {
            let connection = Connection::open(address, &self.security, round).await?;
            // The token is read for each attempt, since a server that starts after this process makes its file.
            let token = connection.prove(&self.token.read()?).await?;
            Ok(Link { connection, token })
        })
        .await
    }
}

/// This is empty if the user has no name, as in many containers.
static USER: LazyLock<String> =
    LazyLock::new(|| User::from_uid(Uid::current()).ok().flatten().map(|user| user.name).unwrap_or_default());
static HOST: LazyLock<String> = LazyLock::new(crate::system::host_name);
