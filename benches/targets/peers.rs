//! Ray, driven through `benches/ray_peer.py`.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result};

use crate::report::{ROUNDS, Samples};

pub struct Ray {
    pub address: String,
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Drop for Ray {
    /// Waiting closes its input, on which it shuts its own processes down.
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}

impl Ray {
    /// `None` unless `benches/run` has provided it.
    pub fn start() -> Result<Option<Self>> {
        let Some(python) = std::env::var_os("BILLET_BENCH_PYTHON") else { return Ok(None) };
        let mut command = Command::new(python);
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/ray_peer.py"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut answers = BufReader::new(process.stdout.take().context("it has no output")?).lines();
        Ok(Some(Self { address: answers.next().context("Ray did not start")??, process, answers }))
    }

    /// The rates of each measure. Ray is stopped again, since even idle it takes CPU.
    pub fn measure<const N: usize>(measures: [&str; N]) -> Result<[Samples; N]> {
        let mut all = [(); N].map(|()| Samples::default());
        let Some(mut ray) = Self::start()? else { return Ok(all) };
        for (measure, samples) in measures.iter().zip(&mut all) {
            for _ in 0..ROUNDS {
                writeln!(ray.process.stdin.as_ref().context("it has no input")?, "{measure}")?;
                samples.add(ray.answers.next().context("Ray has gone")??.parse()?);
            }
        }
        Ok(all)
    }
}
