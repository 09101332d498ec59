//! Billet's processes: a server with default settings, and agents with handlers.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use billet::{Agent, Client, Settings};
use tempfile::TempDir;

pub const TOKEN: &str = "benchmark-token";
const ADDED_ROUND_TRIP: Duration = Duration::from_millis(2);

pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Process {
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
    while !condition().await {
        ensure!(started.elapsed() < Duration::from_secs(120), "a process did not become ready");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}

pub struct Cluster {
    pub address: String,
    pub client: Client,
    pub helpers: Vec<Process>,
    pub server: Process,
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
        let (address, directory) = (free_address()?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
        let data = directory.path().join("server").display().to_string();
        let fixed = ["serve", "--listen", &address, "--data-dir", &data];
        let options: Vec<_> = fixed.iter().chain(options).map(|arg| arg.to_string()).collect();
        let server = Process(billet(&address).args(&options).spawn()?);
        let client = Client::new(Settings::new(address.parse()?, TOKEN.parse()?));
        let cluster = Self { address, client, helpers: Vec::new(), server, options, directory };
        cluster.ready().await?;
        Ok(cluster)
    }

    pub async fn with_agent(options: &[&str], cpus: usize) -> Result<Self> {
        let mut cluster = Self::start(options).await?;
        cluster.add_agent(cpus, &cluster.address.clone()).await?;
        Ok(cluster)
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
        self.helpers.push(Process(command.env("BILLET_ADDRESS", through).env("BILLET_TOKEN", TOKEN).spawn()?));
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

/// Offers `echo`, and `sleep`, whose payload is a number of microseconds.
pub async fn run_agent(cpus: &str, directory: &str) -> Result<()> {
    let mut agent = Agent::new(Settings::from_env()?);
    (agent.resources, agent.data_dir) = (format!("CPU={cpus}").parse()?, Some(directory.into()));
    agent.handle("echo", |call| anyhow::Ok(call.payload().clone()));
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
