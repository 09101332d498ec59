//! Installs requirements with uv, into a virtual environment that sees the packages of the node's Python too.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, bail, ensure};

use super::{POLL, Requester};
use crate::{
    agent::os::{
        child::{Child, OutputSink, Until},
        guardian::{self, Guardian},
        tree::Mark,
    },
    model::{Channel, limits},
    wire::values::random_id,
};

/// This much of the end of the installer's output goes into a failure.
const OUTPUT_BYTES: usize = 4096;
/// Run by the node's Python. It prints the line of a `.pth` file that adds that Python's packages behind the new ones.
const PRINT_LINK: &str = "import sys; folders = [it for it in sys.path if it.endswith('-packages')]; \
                          print(f'import site; list(map(site.addsitedir, {folders!a}))')";

/// Runs with the agent's variables, and none of a job's.
pub struct Installer<'a, R> {
    pub python: &'a Path,
    pub guardian: &'a Guardian,
    pub requester: &'a R,
}

#[derive(Default)]
struct Printed([Vec<u8>; 2]);

impl OutputSink for Printed {
    fn wait_for_room(&self) -> bool {
        true
    }

    fn write(&mut self, channel: Channel, data: &[u8]) {
        let kept = &mut self.0[channel as usize];
        kept.extend_from_slice(data);
        kept.drain(..kept.len().saturating_sub(OUTPUT_BYTES));
    }
}

impl<R: Requester> Installer<'_, R> {
    pub fn install(&self, requirements: &[String], folder: &Path) -> anyhow::Result<()> {
        let deadline = Instant::now() + limits::LONGEST_INSTALL;
        // uv's temporary files go to the disk that they end up on, and are removed even if it is killed.
        let temporary = tempfile::tempdir_in(folder.with_file_name(""))?;
        self.run(
            self.uv(temporary.path()).args(["venv", "--no-project", "--python"]).args([self.python, folder]),
            deadline,
        )?;
        self.run(
            self.uv(temporary.path()).args(["pip", "install", "--python"]).arg(folder).arg("--").args(requirements),
            deadline,
        )?;
        let link = self.run(Command::new(self.python).args(["-c", PRINT_LINK]), deadline)?;
        let version = fs::read_dir(folder.join("lib"))?.next().context("uv has made no library folder")??;
        Ok(fs::write(version.path().join("site-packages/node-packages.pth"), link)?)
    }

    /// uv comes with the Python package, so it is looked for beside the interpreter first.
    fn uv(&self, temporary: &Path) -> Command {
        let mut uv = Command::new(
            Some(self.python.with_file_name("uv"))
                .filter(|it| it.is_absolute() && it.exists())
                .unwrap_or(PathBuf::from("uv")),
        );
        // uv's own cache would grow outside the budget.
        uv.args(["--no-cache", "--no-python-downloads", "--no-progress", "--color=never"]);
        uv.env("TMPDIR", temporary).current_dir("/");
        uv
    }

    /// Returns the command's standard output.
    fn run(&self, command: &mut Command, deadline: Instant) -> anyhow::Result<Vec<u8>> {
        let program = command.get_program().to_string_lossy().into_owned();
        let mark = Mark { name: "BILLET_INSTALLER", value: format!("{:016x}", random_id()) };
        command.stdin(Stdio::null()).env(mark.name, &mark.value).env(guardian::MARK, &self.guardian.mark);
        let child = Child::spawn(command, mark, self.guardian);
        let mut child = child.with_context(|| format!("cannot run {program}, which installing packages needs"))?;
        let mut printed = Printed::default();
        while Instant::now() < deadline
            && !child.wait_and_forward(Until { exit: true, ..Until::after(POLL) }, &mut printed)?
        {
            ensure!(!self.requester.is_cancelled(), "it was cancelled");
        }
        let has_exited = child.status()?.is_some();
        let status = child.end_tree(|| limits::STOP_GRACE, &mut printed)?;
        let [stdout, stderr] = printed.0;
        let stderr = String::from_utf8_lossy(&stderr);
        match has_exited {
            true if status.success() => Ok(stdout),
            true => bail!("the install failed:\n{}", stderr.trim_end()),
            false => bail!(
                "the install took over {}:\n{}",
                humantime::format_duration(limits::LONGEST_INSTALL),
                stderr.trim_end()
            ),
        }
    }
}
