//! Systems that are driven from Python, through `benches/peer.py`: Ray, Dask, HyperQueue, a process pool and Billet.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result};

use crate::report::{ROUNDS, Samples};

/// `None` unless `benches/run` has provided it.
pub fn python() -> Option<PathBuf> {
    std::env::var_os("BILLET_BENCH_PYTHON").map(Into::into)
}

pub struct Peer {
    pub address: String,
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Drop for Peer {
    /// Waiting closes its input, on which it shuts its own processes down.
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}

impl Peer {
    pub fn start(system: &str, env: &[(&str, String)]) -> Result<Option<Self>> {
        let Some(python) = python() else { return Ok(None) };
        let mut command = Command::new(python);
        command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peer.py"), system]).envs(env.to_vec());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut answers = BufReader::new(process.stdout.take().context("it has no output")?).lines();
        let address = answers.next().with_context(|| format!("{system} did not start"))??;
        Ok(Some(Self { address, process, answers }))
    }

    /// A measure is a name and a count.
    pub fn ask(&mut self, measure: &str) -> Result<f64> {
        writeln!(self.process.stdin.as_ref().context("it has no input")?, "{measure}")?;
        Ok(self.answers.next().context("the peer has gone")??.parse()?)
    }

    /// The system is stopped again, since even an idle one can take CPU.
    pub fn measure<const N: usize>(system: &str, env: &[(&str, String)], measures: [&str; N]) -> Result<[Samples; N]> {
        let mut all = [(); N].map(|()| Samples::default());
        let Some(mut peer) = Self::start(system, env)? else { return Ok(all) };
        for (measure, samples) in measures.iter().zip(&mut all) {
            *samples = (0..ROUNDS).map(|_| peer.ask(measure)).collect::<Result<_>>()?;
        }
        Ok(all)
    }
}
