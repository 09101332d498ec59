//! The `billet` command: arguments and output.

mod actor;
mod agent;
mod backup;
mod cluster;
mod credentials;
mod duration;
mod events;
mod group;
mod health;
mod hints;
mod interrupts;
mod job;
mod job_text;
mod log_queue;
mod logging;
mod logs;
mod output;
mod placement;
mod ps;
mod quota;
mod run;
mod serve;
mod up;

use std::{ffi::OsString, io, path::PathBuf};

use clap::{Args, CommandFactory, Parser, Subcommand};

use self::{interrupts::Interrupts, log_queue::LogQueue, output::Output};
use crate::{
    agent::Python,
    client::{Client, Overrides, Settings, TokenSource, variables},
    model::{Address, Error, ErrorKind, limits},
    transport::dial::Security,
};

/// This is a plain number, since the standard library's type cannot be handed to Python.
type ExitCode = u8;

const SUCCESS: ExitCode = 0;
const FAILURE: ExitCode = 1;
/// clap exits with this status too.
const BAD_ARGUMENTS: u8 = 2;
/// What a shell reports for a command that SIGPIPE has ended.
const PIPE_CLOSED: u8 = 141;

/// A control plane for compute clusters: placement groups, pipelined tasks and health probes
#[derive(Parser)]
#[command(
    name = "billet",
    version,
    max_term_width = 120,
    after_help = "\
Examples:
  billet up                                     start a cluster on this machine
  billet run --array 1-10 -- echo task {}       run ten tasks on it
  billet status                                 see what it is doing"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
struct Common {
    /// The server's HOST:PORT. Of several, with commas, the first to answer is used [env: BILLET_ADDRESS] [default: 127.0.0.1:7380]
    #[arg(long, global = true, value_delimiter = ',', value_name = "ADDR")]
    address: Vec<Address>,
    /// A folder from `billet credentials`, for the token and TLS [env: BILLET_CREDENTIALS]
    #[arg(long, global = true, value_name = "DIR")]
    credentials: Option<PathBuf>,
    /// The file with the cluster's token [env: BILLET_TOKEN_FILE, or the token itself in BILLET_TOKEN] [default:
    /// ~/.local/state/billet/token]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust this certificate authority [env: BILLET_TLS_CA]
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A client certificate with its key, for a server that asks for one [env: BILLET_TLS_IDENTITY]
    #[arg(long, global = true, value_name = "FILE")]
    tls_identity: Option<PathBuf>,
    /// Let the token cross the network without TLS [env: BILLET_ALLOW_PLAINTEXT]
    #[arg(long, global = true)]
    allow_plaintext: bool,
    /// The scope of names, and whose share and quota the work uses. With `list`, show only this one [env: BILLET_NAMESPACE]
    #[arg(long, global = true)]
    namespace: Option<String>,
    /// Print replies in protobuf's JSON form, and logs as JSON lines
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a server and an agent in one process
    Up(Box<up::Up>),
    /// Run the server
    Serve(serve::Serve),
    /// Offer this machine to a server as a node
    Agent(agent::AgentCommand),
    /// Check that a server is ready
    HealthCheck(health::HealthCheck),
    /// Show resources, work, and what is waiting and why
    Status(cluster::Status),
    /// List or drain nodes
    #[command(subcommand, after_help = "Examples:\n  billet node list\n  billet node drain gpu-3")]
    Node(cluster::NodeCommand),
    /// Reserve, inspect and remove placement groups
    #[command(subcommand, after_help = group::EXAMPLES)]
    Group(group::GroupCommand),
    /// Run a command on the cluster, once or for many items
    Run(Box<run::Run>),
    /// List running tasks, calls and actors, the oldest first
    #[command(after_help = "Examples:\n  billet ps\n  billet ps train --limit 1000")]
    Ps(ps::Ps),
    /// Show at which line running Python tasks and actors are
    #[command(after_help = "Example:\n  billet stack convert --task 4321")]
    Stack(ps::Stack),
    /// Print what a job or an actor has printed lately
    #[command(after_help = "Example:\n  billet logs train --follow")]
    Logs(logs::Logs),
    /// List lost nodes, repairs, evictions, kills for memory and failed actors
    #[command(after_help = "Example:\n  billet events | grep NODE_LOST")]
    Events,
    /// List, follow, cancel and delete jobs
    #[command(subcommand, after_help = job::EXAMPLES)]
    Job(job::JobCommand),
    /// Create, call and remove actors, which keep their state between calls
    #[command(subcommand, after_help = actor::EXAMPLES)]
    Actor(actor::ActorCommand),
    /// Guarantee and limit what each namespace may book
    #[command(subcommand, after_help = quota::EXAMPLES)]
    Quota(quota::QuotaCommand),
    /// Copy the store of a running cluster to a file
    Backup(backup::Backup),
    /// Make a token and certificates, for a cluster of several machines
    Credentials(credentials::Credentials),
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Example:\n  billet completions bash > ~/.local/share/bash-completion/completions/billet")]
    Completions { shell: clap_complete::Shell },
}

/// A mistake in the arguments that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

impl Common {
    fn settings(self) -> Result<Settings, Usage> {
        let Self {
            address: addresses, credentials, token_file, tls_ca, tls_identity, allow_plaintext, namespace, ..
        } = self;
        let token = token_file.map(TokenSource::File);
        let security = Security { tls_ca, tls_identity, allow_plaintext };
        Settings::from_env_with(Overrides { addresses, credentials, token, security, namespace })
            .map_err(|error| Usage(error.message))
    }
}

/// Returns the exit status. `python` is the interpreter that this runs in, if any.
pub fn main(args: impl IntoIterator<Item = OsString>, python: Option<Python>) -> u8 {
    let cli = Cli::parse_from(args);
    let mut builder = match cli.command {
        // More threads than this spend more on waking each other than they gain. Probes have threads of their own.
        Command::Up(_) | Command::Serve(_) => {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder
                .worker_threads(std::thread::available_parallelism().map_or(1, |cpus| (cpus.get() / 2).clamp(1, 16)));
            builder
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    // Idle threads are kept alive. When tokio cannot start a thread, it queues blocking work if it still has one, and
    // otherwise panics.
    builder.thread_keep_alive(limits::LONGEST_DURATION);
    let outcome = builder.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(execute(cli, python));
        // A look-up of a name that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    let status = outcome.unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return PIPE_CLOSED;
        }
        output::note(format_args!("{error:#}"));
        let is_invalid =
            error.is::<Usage>() || error.downcast_ref::<Error>().is_some_and(|error| error.kind == ErrorKind::Invalid);
        if is_invalid { BAD_ARGUMENTS } else { FAILURE }
    });
    if let Some(logs) = LogQueue::running() {
        logs.wait_until_written();
    }
    status
}

async fn execute(Cli { command, common }: Cli, python: Option<Python>) -> anyhow::Result<ExitCode> {
    let output = Output { json: common.json };
    let credentials = common.credentials.clone().or(std::env::var_os(variables::CREDENTIALS).map(Into::into));
    let credentials = credentials.filter(|folder| !folder.is_empty());
    let only_namespace = common.namespace.clone();
    let settings = common.settings()?;
    match command {
        Command::Up(up) => up.run(settings, credentials, python, output).await,
        Command::Serve(serve) => serve.run(settings, credentials, output).await,
        Command::Agent(agent) => agent.run(settings, python, output).await,
        Command::HealthCheck(check) => check.run(&settings, output).await,
        Command::Status(status) => status.run(&Client::new(settings), output).await,
        Command::Backup(backup) => backup.run(&Client::new(settings)).await,
        Command::Credentials(credentials) => credentials.run(),
        Command::Completions { shell } => {
            // The script is generated into memory, since the generator panics if its output is closed.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "billet", &mut script);
            io::Write::write_all(&mut io::stdout(), &script)?;
            Ok(SUCCESS)
        }
        Command::Node(node) => node.run(&Client::new(settings), output).await,
        Command::Group(group) => group.run(&Client::new(settings), only_namespace, output).await,
        Command::Run(run) => run.run(&Client::new(settings), output).await,
        Command::Actor(actor) => actor.run(&Client::new(settings), only_namespace, output).await,
        Command::Quota(quota) => quota.run(&Client::new(settings), output).await,
        Command::Job(job) => job.run(&Client::new(settings), only_namespace, output).await,
        Command::Ps(ps) => ps.run(&Client::new(settings), output).await,
        Command::Stack(stack) => stack.run(&Client::new(settings), output).await,
        Command::Logs(logs) => logs.run(&Client::new(settings), output).await,
        Command::Events => events::run(&Client::new(settings), output).await,
    }
}

fn exit_with(is_success: bool) -> ExitCode {
    if is_success { SUCCESS } else { FAILURE }
}

fn key_value(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or_else(|| "write it as KEY=VALUE".into())
}
