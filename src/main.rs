//! The `billet` command.

use std::{hint::black_box, thread, time::Duration};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc returns freed memory only while it is being used, so a server that falls idle would stay at its peak.
fn return_freed_memory() {
    // It ignores a thread that has never allocated.
    black_box(Box::new(0));
    loop {
        thread::sleep(Duration::from_secs(1));
        mimalloc::collect(false);
    }
}

fn main() -> std::process::ExitCode {
    // A process that cannot have another thread can do without.
    _ = thread::Builder::new().name("allocator".into()).spawn(return_freed_memory);
    billet::cli::main(std::env::args_os(), None).into()
}
