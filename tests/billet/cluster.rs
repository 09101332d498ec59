//! A cluster for one test, in a home directory of its own.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    thread::JoinHandle,
};

use billet::{Agent, Client, Settings, Token, agent::Signals};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::processes::{Process, new_address, until};

pub const BILLET: &str = env!("CARGO_BIN_EXE_billet");

pub struct Cluster {
    pub agents: Vec<Process>,
    pub server: Option<Process>,
    pub address: String,
    /// What `serve` is given beside its address.
    pub options: Vec<String>,
    pub home: TempDir,
    logs: AtomicUsize,
}

pub struct Finished {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self.text()
    }

    #[track_caller]
    pub fn fails(self, code: i32, message: &str) -> Self {
        assert!(self.code == code && self.stderr.contains(message), "exit status {}: {}", self.code, self.stderr);
        self
    }
}

/// A command in the background, with its output in files.
pub struct Background {
    pub process: Process,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Background {
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        Finished { code: self.process.exit_code(), stdout: fs::read(&self.stdout).unwrap(), stderr: self.stderr() }
    }
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> i32 {
        until("the process exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code().unwrap_or(-1)
    }

    pub fn peak_mebibytes(&self) -> u64 {
        self.status().vmhwm.unwrap() / 1024
    }

    pub fn resident_mebibytes(&self) -> u64 {
        self.status().vmrss.unwrap() / 1024
    }

    fn status(&self) -> procfs::process::Status {
        procfs::process::Process::new(self.0.id() as i32).unwrap().status().unwrap()
    }
}

/// Empty if there is no such file.
pub fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

impl Cluster {
    pub fn stopped(options: &str) -> Self {
        let (options, home) = (options.split_whitespace().map(Into::into).collect(), tempfile::tempdir().unwrap());
        Self { agents: Vec::new(), server: None, address: new_address(), options, home, logs: AtomicUsize::new(0) }
    }

    /// Agents are named a, b and so on, and offer these resources.
    pub fn start(options: &str, agents: &[&str]) -> Self {
        let mut cluster = Self::stopped(options);
        cluster.start_server();
        for (name, resources) in ('a'..).zip(agents) {
            cluster.add_agent(&format!("--name {name} --resources {resources}"));
        }
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Runs in the home directory, and finds this cluster and this build of `billet`.
    pub fn program(&self, program: &str) -> Command {
        let path = format!("{}:{}", Path::new(BILLET).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.env_clear().env("PATH", path).env("HOME", self.home.path()).env("TMPDIR", self.home.path());
        command
            .env("BILLET_ADDRESS", &self.address)
            .env("CUDA_VISIBLE_DEVICES", "")
            .current_dir(self.home.path())
            .stdin(Stdio::null());
        command
    }

    /// `line` is split as a shell would.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(BILLET);
        command.args(shell_words::split(line).unwrap());
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Background {
        let number = self.logs.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|ending| self.path(&format!("{number}.{ending}")));
        let child =
            command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap()).spawn().unwrap();
        Background { process: Process(child), stdout, stderr }
    }

    pub fn background(&self, line: &str) -> Background {
        self.spawn(&mut self.command(line))
    }

    #[track_caller]
    pub fn billet(&self, line: &str) -> Finished {
        self.background(line).finish()
    }

    #[track_caller]
    pub fn with_input(&self, line: &str, input: &[u8]) -> Finished {
        let mut run = self.spawn(self.command(line).stdin(Stdio::piped()));
        // A command that refuses its input stops reading it.
        _ = run.process.0.stdin.take().unwrap().write_all(input);
        run.finish()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.billet(&format!("--json {line}")).ok()).unwrap()
    }

    pub fn spawn_server(&self, address: &str) -> Background {
        self.spawn(self.command("serve --listen").arg(address).args(&self.options))
    }

    pub fn start_server(&mut self) {
        self.server = None;
        self.server = Some(self.spawn_server(&self.address).process);
        self.until_healthy(&self.address);
    }

    #[track_caller]
    pub fn until_healthy(&self, address: &str) {
        until("the server is ready", || self.billet(&format!("health-check --address {address}")).code == 0);
    }

    pub fn server(&self) -> &Process {
        self.server.as_ref().unwrap()
    }

    pub fn add_agent(&mut self, options: &str) {
        let agent = self.background(&format!("agent {options}"));
        until("the agent has joined", || agent.stderr().contains("joined"));
        self.agents.push(agent.process);
        self.until_connected();
    }

    #[track_caller]
    pub fn until_connected(&self) {
        until("every node has reported", || self.nodes().iter().all(|node| node["connected"] == true));
    }

    pub fn nodes(&self) -> Vec<Value> {
        self.json("node list")["nodes"].as_array().cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn until_idle(&self) {
        until("nothing is booked", || {
            let status = self.json("status");
            status["freeResources"] == status["totalResources"]
                && ["schedulingKeys", "jobs", "owners"].iter().all(|count| status[count].is_null())
        });
    }

    #[track_caller]
    pub fn until_exists(&self, file: &str) {
        until(&format!("{file} is written"), || read(self.path(file)).ends_with('\n'));
    }

    pub fn touch(&self, file: &str) {
        fs::write(self.path(file), "\n").unwrap();
    }

    pub fn token(&self) -> Token {
        Token::read(&self.path(".local/state/billet/token")).unwrap()
    }

    pub fn settings(&self) -> Settings {
        let addresses = self.address.split(',').map(|address| address.parse().unwrap()).collect();
        Settings { addresses, ..Settings::new("unused:1".parse().unwrap(), self.token()) }
    }

    pub fn client(&self) -> Client {
        Client::new(self.settings())
    }

    pub async fn channel(&self) -> tonic::transport::Channel {
        tonic::transport::Channel::from_shared(format!("http://{}", self.address)).unwrap().connect().await.unwrap()
    }

    /// An agent in the test's process, on threads of its own.
    pub fn embed_agent(&self, name: &str, resources: &str, add_handlers: impl FnOnce(&mut Agent)) -> Embedded {
        let (mut agent, signals) = (Agent::new(self.settings()), Signals::default());
        (agent.name, agent.resources, agent.data_dir) =
            (name.into(), resources.parse().unwrap(), Some(self.path(name)));
        add_handlers(&mut agent);
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let thread = std::thread::spawn({
            let signals = signals.clone();
            move || runtime().block_on(agent.run(signals)).unwrap()
        });
        until("the agent has joined", || signals.joined.is_cancelled());
        self.until_connected();
        Embedded { signals, thread: Some(thread) }
    }
}

pub struct Embedded {
    signals: Signals,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.signals.hurry.cancel();
        _ = self.thread.take().unwrap().join();
    }
}

/// A script that says when it runs, and then waits until the test lets it end.
pub const HOLD: &str = "sh -c 'echo $BILLET_NODE >> started; until [ -e go ]; do sleep 0.02; done; echo done'";
