//! Billet's processes: a server with default settings, and agents with handlers.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use billet::{
    Agent, Client, Settings,
    client::{Overrides, TokenSource},
    worker::{Actor, Request},
};
use bytes::Bytes;
use tempfile::TempDir;

pub const TOKEN: &str = "benchmark-token";
pub const MIB: f64 = (1 << 20) as f64;
const ADDED_ROUND_TRIP: Duration = Duration::from_millis(2);

pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Process {
    pub fn cpu_seconds(&self) -> Result<f64> {
        // In nanoseconds, where the process's own count is in ticks of 10 ms. The threads that do the work never end.
        let threads = procfs::process::Process::new(self.0.id() as i32)?.tasks()?.flatten();
        Ok(threads.flat_map(|thread| thread.schedstat()).map(|times| times.sum_exec_runtime as f64).sum::<f64>() / 1e9)
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        let status = procfs::process::Process::new(self.0.id() as i32)?.status()?;
        Ok(status.vmrss.unwrap_or(0) as f64 * 1024.0)
    }
}

pub fn free_address() -> Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string())
}

pub fn role(args: &[&str]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("--role").args(args).stdin(Stdio::null());
    Ok(command)
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while let (asked, false) = (Instant::now(), condition().await) {
        ensure!(started.elapsed() < Duration::from_secs(120), "a process did not become ready");
        // Asking must stay a small part of what the server does.
        tokio::time::sleep(Duration::from_millis(2) + asked.elapsed().min(Duration::from_millis(20)) * 10).await;
    }
    Ok(())
}

pub struct Cluster {
    pub address: String,
    pub client: Client,
    pub helpers: Vec<Process>,
    pub server: Process,
    /// What its clients need.
    pub env: Vec<(&'static str, String)>,
    options: Vec<String>,
    pub directory: TempDir,
}

pub fn billet(address: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_billet"));
    command.env("BILLET_ADDRESS", address).env("BILLET_TOKEN", TOKEN).env("RUST_LOG", "warn");
    command
}

impl Cluster {
    pub async fn start(options: &[&str]) -> Result<Self> {
        Self::start_in(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?, options, None).await
    }

    pub async fn with_tls() -> Result<Self> {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let made = billet("localhost:1").args(["credentials", "--host=localhost"]).arg(directory.path()).output()?;
        ensure!(made.status.success(), "cannot make credentials");
        let folder = directory.path().join("server");
        Self::start_in(directory, &["--tls-client-ca", &format!("{}/ca.pem", folder.display())], Some(folder)).await
    }

    async fn start_in(directory: TempDir, options: &[&str], credentials: Option<PathBuf>) -> Result<Self> {
        let (address, data) = (free_address()?, directory.path().join("store").display().to_string());
        let fixed = ["serve", "--listen", &address, "--data-dir", &data];
        let options: Vec<_> = fixed.iter().chain(options).map(|arg| arg.to_string()).collect();
        let mut env = vec![("BILLET_ADDRESS", address.clone()), ("BILLET_TOKEN", TOKEN.into())];
        env.extend(credentials.iter().map(|folder| ("BILLET_CREDENTIALS", folder.display().to_string())));
        let server = Process(billet(&address).envs(env.clone()).args(&options).spawn()?);
        let (addresses, token) = (vec![address.parse()?], Some(TokenSource::Given(TOKEN.parse()?)));
        let client =
            Client::new(Settings::from_env_with(Overrides { addresses, credentials, token, ..Overrides::default() })?);
        let cluster = Self { address, client, helpers: Vec::new(), server, env, options, directory };
        cluster.ready().await?;
        Ok(cluster)
    }

    pub async fn with_agent(options: &[&str], cpus: usize) -> Result<Self> {
        let mut cluster = Self::start(options).await?;
        cluster.add_agent(cpus, &cluster.address.clone()).await?;
        Ok(cluster)
    }

    /// With `billet agent`, which has the benchmark's Python if there is one.
    pub async fn with_python() -> Result<Self> {
        let mut cluster = Self::start(&[]).await?;
        let mut agent = cluster.billet();
        agent.args(["agent", "--resources", "CPU=2,GPU=2", "--data-dir"]).arg(cluster.directory.path().join("agent"));
        cluster.helpers.push(Process(agent.envs(crate::peers::python().map(|path| ("BILLET_PYTHON", path))).spawn()?));
        cluster.until_nodes(1).await.map(|()| cluster)
    }

    /// Until the server holds this many tasks.
    pub async fn until_queued(&self, count: usize) -> Result<()> {
        until(async || {
            self.client.status().await.is_ok_and(|now| now.queued_tasks + now.tasks_in_flight == count as u64)
        })
        .await
    }

    async fn ready(&self) -> Result<()> {
        until(async || billet::client::check_alive(self.client.settings(), Duration::from_secs(1)).await.is_ok()).await
    }

    /// Kills the server, and returns how long the next one takes to be ready.
    pub async fn crash_and_restart(&mut self) -> Result<Duration> {
        self.server.0.kill()?;
        self.server.0.wait()?;
        let started = Instant::now();
        self.server = Process(self.billet().args(&self.options).spawn()?);
        self.ready().await?;
        Ok(started.elapsed())
    }

    pub fn billet(&self) -> Command {
        billet(&self.address)
    }

    pub async fn add_agent(&mut self, cpus: usize, through: &str) -> Result<()> {
        let directory = self.directory.path().join(format!("agent-{}", self.helpers.len()));
        let mut command = role(&["agent", &cpus.to_string(), &directory.display().to_string()])?;
        let before = self.client.status().await?.nodes as usize;
        self.helpers.push(Process(command.envs(self.env.clone()).env("BILLET_ADDRESS", through).spawn()?));
        self.until_nodes(before + 1).await
    }

    pub async fn until_nodes(&self, count: usize) -> Result<()> {
        until(async || {
            self.client.nodes().await.is_ok_and(|nodes| nodes.iter().filter(|node| node.connected).count() == count)
        })
        .await
    }

    /// An address that leads to the server with 2 ms more of round trip.
    pub fn add_delay(&mut self) -> Result<String> {
        let address = free_address()?;
        self.helpers.push(Process(role(&["delay", &address, &self.address])?.spawn()?));
        Ok(address)
    }
}

struct Echo;

impl Actor for Echo {
    fn call(&mut self, request: &Request) -> Result<Bytes> {
        Ok(request.payload().clone())
    }
}

/// Offers `echo`, `echo-actor`, and `sleep`, whose payload is a number of microseconds.
pub async fn run_agent(cpus: &str, directory: &str) -> Result<()> {
    let mut agent = Agent::new(Settings::from_env()?);
    (agent.resources, agent.data_dir) = (format!("CPU={cpus}").parse()?, Some(directory.into()));
    agent.handle("echo", |call| anyhow::Ok(call.payload().clone()));
    agent.actor("echo-actor", |_| anyhow::Ok(Echo));
    agent.handle("sleep", |call| {
        let micros = u64::from_le_bytes(call.payload()[..].try_into()?);
        thread::sleep(Duration::from_micros(micros));
        anyhow::Ok(call.payload().clone())
    });
    agent.run(Default::default()).await
}

pub fn run_delay(address: &str, target: &str) -> Result<()> {
    for near in TcpListener::bind(address)?.incoming() {
        let (near, far) = (near?, TcpStream::connect(target)?);
        delay(near.try_clone()?, far.try_clone()?)?;
        delay(far, near)?;
    }
    Ok(())
}

fn delay(mut from: TcpStream, mut to: TcpStream) -> Result<()> {
    to.set_nodelay(true)?;
    let (sender, line) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            _ = sender.send((Instant::now() + ADDED_ROUND_TRIP / 2, buffer[..count].to_vec()));
        }
    });
    thread::spawn(move || {
        line.iter().try_for_each(|(due, data)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&data)
        })
    });
    Ok(())
}
