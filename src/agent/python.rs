//! Python interpreters that have the `billet` package, as workers.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};

use super::{
    Agent,
    exec::{Handler, process::Launch},
};

/// Removes the working directory, which `-c` adds, from `sys.path`, so that no file there can hide a module.
const PRELUDE: &str = "import sys; sys.path[:] = filter(None, sys.path)";

/// Moves the socket from standard input to descriptor 3.
const MOVE_SOCKET: &str = "import os; os.dup2(0, 3); os.dup2(n := os.open(os.devnull, os.O_RDONLY), 0); os.close(n)";

/// An interpreter for Python functions to run in.
#[derive(Clone, Debug)]
pub struct Python {
    pub program: PathBuf,
    /// The handler's name, such as `python3.11`. Functions are sent as bytecode, so the Python versions must match.
    pub handler: String,
}

impl Python {
    /// Runs the interpreter, to learn its version and that it has the package.
    pub fn examine(program: &Path) -> anyhow::Result<Self> {
        // Links are not resolved, since Python finds a virtual environment by the path of its link.
        let program = if program.components().count() > 1 { std::path::absolute(program)? } else { program.into() };
        let script = format!("{PRELUDE}; from billet._runtime import HANDLER; print(HANDLER)");
        let output = Command::new(&program).args(["-c", &script]).output();
        let output = output.with_context(|| format!("cannot run {}", program.display()))?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let [handler, problem] = [&stdout, &stderr].map(|text| text.lines().last().unwrap_or_default());
        ensure!(
            output.status.success(),
            "{} cannot import billet ({problem}); install the package billet-cluster there",
            program.display()
        );
        Ok(Self { handler: handler.into(), program })
    }
}

impl Agent {
    /// Offers the interpreter to Python clients of its version.
    pub fn python(&mut self, Python { program, handler }: Python) -> &mut Self {
        let script = format!("{PRELUDE}; {MOVE_SOCKET}; from billet._worker import main; main()");
        self.pythons.insert(handler.clone(), program.clone());
        let args = vec![OsString::from(program), "-c".into(), script.into()];
        self.handlers.insert(handler, Handler::Process(Launch::new(args, true)));
        self
    }
}
