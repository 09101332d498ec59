//! `billet._native`: the Rust client, worker and command, for the Python package to build on.

mod actors;
mod calls;
mod client;
mod conversions;
mod events;
mod fork_server;
mod handoff;
mod input;
mod inspect;
mod layout;
mod local;
mod member;
mod options;
mod owner;
mod pickles;
mod simple;
mod variables;
mod waiting;
mod watch;
mod worker;

// Watches and the worker's state rely on the GIL to keep Python's threads out.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    use std::{ffi::OsString, path::PathBuf};

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        calls::Calls,
        client::Client,
        fork_server::serve_forks,
        input::Input,
        inspect::Logs,
        local::Local,
        member::Member,
        options::Options,
        owner::{Job, Owner, Stored},
        pickles::{LargePickle, is_pickle, load_input, loads, mentions_main},
        simple::{dumps_if_simple, is_simple},
        watch::Watch,
        worker::{Worker, store_result},
    };

    #[pymodule_export]
    const VERSION: &str = billet::model::VERSION;

    #[pymodule_export]
    const PAYLOAD_BYTES: usize = billet::model::limits::PAYLOAD_BYTES;

    #[pymodule_export]
    const VALUE_BYTES: usize = billet::model::limits::VALUE_BYTES;

    #[pymodule_export]
    const MEMBERS_PER_ACTOR: usize = billet::model::limits::MEMBERS_PER_ACTOR;

    /// Like `os.getcwd`, but keeps the GIL. Releasing it would make each `submit` wait for the session's thread.
    #[pyfunction]
    fn current_directory() -> std::io::Result<OsString> {
        std::env::current_dir().map(PathBuf::into_os_string)
    }

    /// The `billet` command. Its agents offer this interpreter.
    #[pyfunction]
    fn main(py: Python, args: Vec<OsString>, program: PathBuf, handler: String) -> u8 {
        py.detach(|| billet::cli::main(args, Some(billet::agent::Python { program, handler })))
    }
}
