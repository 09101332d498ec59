//! `billet actor`.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    os::unix::ffi::OsStringExt,
    time::Duration,
};

use bytes::Bytes;
use clap::{Args, Subcommand, value_parser};
use itertools::Itertools;
use tokio::time::Instant;

use super::{
    ExitCode, SUCCESS,
    duration::parse_duration,
    exit_with,
    output::{Output, REASON_INTERVAL, Reasons, cell, indented, note, printable, word},
    placement::Placement,
};
use crate::{
    client::Client,
    model::{ActorRef, ActorSpec, Gang, JobSpec, Result, Strategy, limits},
    wire::api::{self, actor::State},
};

pub const EXAMPLES: &str = "\
Examples:
  billet actor create-or-get total --handler counter --restarts 3
  billet actor call total --method add 5
  billet actor remove total";

#[derive(Subcommand)]
pub enum ActorCommand {
    /// Find the actor of this name, or create a detached one
    CreateOrGet(Box<Create>),
    /// Call an actor, and print what it returns
    #[command(after_help = "A Python actor takes its arguments as a JSON array or object, and answers in JSON.")]
    Call {
        #[command(flatten)]
        target: Target,
        /// What the method gets, or with - standard input
        payload: Option<OsString>,
        /// The method to call [default: the object itself]
        #[arg(long, short, default_value = "", hide_default_value = true)]
        method: String,
        /// Call this rank of a gang, and not all of them
        #[arg(long)]
        rank: Option<u32>,
    },
    /// Show an actor: where its members are, or why it waits
    Get(Target),
    /// Close an actor once it has finished its calls, and wait until it is gone
    Remove {
        #[command(flatten)]
        target: Target,
        /// End it now
        #[arg(long)]
        kill: bool,
    },
    /// List the actors
    List,
}

#[derive(Args)]
pub struct Target {
    #[arg(value_name = "NAME-OR-ID")]
    actor: String,
}

#[derive(Args)]
pub struct Create {
    name: String,
    /// The handler that nodes offer it under
    #[arg(long, value_name = "NAME")]
    handler: String,
    /// What the constructor gets, or with - standard input
    #[arg(long, value_name = "PAYLOAD")]
    arguments: Option<OsString>,
    /// Make N interchangeable members
    #[arg(long, value_name = "N", conflicts_with = "gang", value_parser = value_parser!(u32).range(1..))]
    pool: Option<u32>,
    /// Make N ranks, with torchrun's variables
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    gang: Option<u32>,
    /// How a gang outside a group is laid out: pack, spread, strict-pack or strict-spread
    #[arg(long, requires = "gang")]
    strategy: Option<Strategy>,
    #[command(flatten)]
    placement: Placement,
    /// How often it starts again after a crash or the loss of its node
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// How many calls a member may run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    concurrency: u32,
    /// Close the actor once it has had no calls for this long
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    idle_timeout: Option<Duration>,
    /// Wait this long for the actor to be ready, and exit with 1 if it is not
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    wait: Option<Duration>,
}

impl Target {
    fn reference(&self) -> ActorRef {
        ActorRef::parse(&self.actor, "")
    }
}

fn read_payload(given: Option<OsString>) -> anyhow::Result<Bytes> {
    let mut payload = given.unwrap_or_default().into_vec();
    if payload == b"-" {
        payload.clear();
        io::stdin().take(limits::PAYLOAD_BYTES as u64 + 1).read_to_end(&mut payload)?;
        limits::check("bytes on standard input", payload.len(), limits::PAYLOAD_BYTES)?;
    }
    Ok(payload.into())
}

impl ActorCommand {
    pub async fn run(
        self,
        client: &Client,
        only_namespace: Option<String>,
        output: Output,
    ) -> anyhow::Result<ExitCode> {
        match self {
            Self::CreateOrGet(create) => return create.run(client, output).await,
            Self::Call { target, payload, method, rank } => {
                let payload = read_payload(payload)?;
                let actor = client.actor(&target.reference(), Duration::ZERO).await?;
                let request =
                    api::ActorServiceCallRequest { id: actor.id.clone(), method, payload, rank, ..Default::default() };
                wait_until_ready(client, actor, Duration::MAX).await?;
                return print_reply(&client.call_actor(request).await?, output);
            }
            Self::Get(target) => {
                let actor = Some(client.actor(&target.reference(), Duration::ZERO).await?);
                output.print(&api::ActorServiceGetResponse { actor }, |reply| describe(&reply.actor))?;
            }
            Self::Remove { target, kill } => {
                let actor = match kill {
                    true => client.kill_actor(&target.reference(), Duration::MAX).await?,
                    false => close(client, &target.reference()).await?,
                };
                let text = format!("removed {}: {}", actor.id, cause(&actor));
                output.print(&api::ActorServiceRemoveResponse { actor: Some(actor) }, |_| text)?;
            }
            Self::List => {
                let actors = client.actors(only_namespace.as_deref()).await?;
                output.print(&api::ActorServiceListResponse { actors, ..Default::default() }, |list| {
                    table(&list.actors)
                })?;
            }
        }
        Ok(SUCCESS)
    }
}

impl Create {
    async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        let Self { name, handler, pool: pool_size, restarts, concurrency, idle_timeout, .. } = self;
        let one = ActorSpec::new(&handler, read_payload(self.arguments)?);
        let gang = self.gang.map(|size| Gang { size, strategy: self.strategy.unwrap_or_default() });
        let job = match pool_size.or(self.gang) {
            Some(_) => JobSpec { gang, context: one.job.context, ..JobSpec::handler(handler) },
            None => one.job,
        };
        let job = self.placement.apply(job, client).await?;
        let spec = ActorSpec { name, job, pool_size, restarts, concurrency, idle_timeout, ..one };
        let mut reply = client.create_or_get_actor(spec, Duration::ZERO).await?;
        let actor = wait_until_ready(client, reply.actor.unwrap_or_default(), self.wait.unwrap_or_default()).await?;
        let is_success = self.wait.is_none() || actor.state() == State::Ready;
        reply.actor = Some(actor);
        output.print(&reply, |reply| {
            format!("outcome\t{}\n{}", word(reply.outcome().as_str_name()), describe(&reply.actor))
        })?;
        Ok(exit_with(is_success))
    }
}

/// Returns the actor once it is ready or has ended, or the time is up. Says why if that takes a while.
async fn wait_until_ready(client: &Client, mut actor: api::Actor, wait: Duration) -> Result<api::Actor> {
    let deadline = Instant::now() + wait.min(limits::LONGEST_DURATION);
    let is_waiting = |actor: &api::Actor| !matches!(actor.state(), State::Ready | State::Ended);
    let mut reasons = Reasons::default();
    while is_waiting(&actor) && Instant::now() < deadline {
        actor = client.actor(&actor.actor_id()?.into(), REASON_INTERVAL.min(deadline - Instant::now())).await?;
        reasons.tell(actor.waiting_reason.as_ref().filter(|_| is_waiting(&actor)));
    }
    Ok(actor)
}

async fn close(client: &Client, reference: &ActorRef) -> Result<api::Actor> {
    let actor = client.close_actor(reference, REASON_INTERVAL).await?;
    if actor.state() != State::Ended {
        note(format_args!("waiting for it to finish its calls; `billet actor remove --kill {}` ends it now", actor.id));
    }
    client.actor_when_ended(&actor.actor_id()?.into(), Duration::MAX).await
}

fn print_reply(reply: &api::ActorServiceCallResponse, output: Output) -> anyhow::Result<ExitCode> {
    if output.json {
        output.print(reply, |_| String::new())?;
    } else {
        let mut stdout = io::stdout().lock();
        io::stderr().write_all(&reply.stderr)?;
        stdout.write_all(&reply.stdout)?;
        for value in reply.values.iter().filter(|value| reply.failure.is_none() && !value.is_empty()) {
            stdout.write_all(value)?;
            if !value.ends_with(b"\n") {
                writeln!(stdout)?;
            }
        }
        reply.failure.iter().flat_map(|failure| failure.message.lines()).for_each(note);
    }
    Ok(exit_with(reply.failure.is_none()))
}

fn cause(actor: &api::Actor) -> String {
    actor.cause.as_ref().map_or(String::new(), |cause| printable(&cause.message))
}

/// Returns the actor's class or handler, and its form.
fn kind_of(spec: &api::ActorSpec) -> (String, String) {
    let Ok(spec) = ActorSpec::try_from(spec.clone()) else { return Default::default() };
    let class = Some(&*spec.class_name).filter(|name| !name.is_empty()).or(spec.job.program.handler());
    (class.unwrap_or_default().into(), spec.form().to_string())
}

fn describe(actor: &Option<api::Actor>) -> String {
    let Some(actor) = actor else { return String::new() };
    let spec = actor.spec.clone().unwrap_or_default();
    let (class, form) = kind_of(&spec);
    let reason = actor.waiting_reason.as_ref().map_or(String::new(), |reason| printable(&reason.message));
    let fields = [
        ("id", actor.id.as_str()),
        ("name", &spec.name),
        ("namespace", &spec.namespace),
        ("class", &class),
        ("form", &form),
        ("state", word(actor.state().as_str_name())),
        ("reason", &reason),
        ("restarts", &actor.restarts.to_string()),
        ("owner", &actor.owner_id),
    ];
    let fields = fields.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("{name}\t{value}\n"));
    let members = actor.members.iter().map(|member| {
        let api::actor::Member { index, node_name, address, pid, .. } = member;
        format!("{index}\t{node_name}\t{}\t{}\t{pid}\n", printable(address), cell(&member.gpus.join(",")))
    });
    let header = if actor.members.is_empty() { "" } else { "\nMEMBER\tNODE\tADDRESS\tGPUS\tPID\n" };
    let last_stop = actor.cause.as_ref().map_or(String::new(), |it| format!("\nlast stop:\n{}", indented(&it.message)));
    format!("{}{header}{}{last_stop}", fields.format(""), members.format(""))
}

fn table(actors: &[api::Actor]) -> String {
    let rows = actors.iter().map(|actor| {
        let spec = actor.spec.clone().unwrap_or_default();
        let (class, form) = kind_of(&spec);
        let state = word(actor.state().as_str_name());
        let (name, namespace) = (cell(&spec.name), cell(&spec.namespace));
        format!("{name}\t{namespace}\t{class}\t{form}\t{state}\t{}\t{}\n", actor.restarts, actor.id)
    });
    format!("NAME\tNAMESPACE\tCLASS\tFORM\tSTATE\tRESTARTS\tID\n{}", rows.format(""))
}
