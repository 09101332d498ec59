//! Processes that end with the test, addresses that no other test uses, and a real etcd.

use std::{
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// On a loopback address of this process's own and below the ephemeral ports, so that it stays free over a restart.
pub fn new_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    format!("127.{}.{middle}.{low}:{}", high + 1, 20_000 + TAKEN.fetch_add(1, Ordering::Relaxed))
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Etcd {
    /// Without a scheme.
    pub addresses: Vec<String>,
    pub members: Vec<Option<Process>>,
    commands: Vec<Command>,
}

impl Etcd {
    /// With `tls`, the options that turn it on for clients.
    pub fn start(count: usize, directory: &Path, tls: &[&str]) -> Self {
        let (addresses, peers): (Vec<_>, Vec<_>) =
            (0..count).map(|_| (new_address(), format!("http://{}", new_address()))).unzip();
        let cluster = peers.iter().enumerate().map(|(at, peer)| format!("m{at}={peer}")).collect::<Vec<_>>().join(",");
        let command = |at: usize| {
            let (mut command, url) =
                (Command::new("etcd"), format!("http{}://{}", if tls.is_empty() { "" } else { "s" }, addresses[at]));
            command
                .args(["--name", &format!("m{at}"), "--initial-cluster", &cluster, "--data-dir"])
                .arg(directory.join(format!("etcd-{at}")));
            command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]).args(tls);
            command.args(["--listen-peer-urls", &peers[at], "--initial-advertise-peer-urls", &peers[at]]);
            command.stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        let mut etcd = Self {
            commands: (0..count).map(command).collect(),
            members: (0..count).map(|_| None).collect(),
            addresses,
        };
        etcd.revive();
        for address in etcd.addresses.iter().filter(|_| tls.is_empty()) {
            until("etcd is healthy", || health(address).is_ok_and(|answer| answer.contains("\"true\"")));
        }
        etcd
    }

    /// Starts the members that are not running.
    pub fn revive(&mut self) {
        for (member, command) in self.members.iter_mut().zip(&mut self.commands) {
            member.get_or_insert_with(|| Process(command.spawn().expect("etcd is installed (Debian: etcd-server)")));
        }
    }
}

fn health(address: &str) -> std::io::Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer).map(|_| answer)
}
