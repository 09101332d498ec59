//! Explains why a command did not start. The system gives "no such file" for several causes.

use std::{
    env,
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    path::Path,
};

use crate::{
    agent::task::Call,
    model::{Failure, FailureKind, template},
};

/// If the item is the cause, the task has failed. Any other error is `CannotStart`, since another node may not have it.
pub fn explain(call: &Call, template: &str, program: &OsStr, error: &io::Error) -> Failure {
    let node = &call.node.spec.name;
    let item = call.payload();
    let workdir = call.workdir().unwrap_or_default();
    let (kind, message) = if item.contains(&0) {
        (FailureKind::Failed, "the item has a NUL byte, which no command can be given; see --null".into())
    } else if error.kind() == io::ErrorKind::ArgumentListTooLong {
        (
            FailureKind::Failed,
            format!(
                "the item, of {} bytes, makes the command too long for the system, which takes 128 KiB in one argument or variable",
                item.len()
            ),
        )
    } else if !workdir.is_empty() && !workdir.is_dir() {
        let remedy = "choose another with --workdir, or send yours with --upload";
        (FailureKind::CannotStart, format!("node {node} has no directory {}; {remedy}", workdir.display()))
    } else {
        let cause = likely_cause(template, program.as_ref(), &workdir, error).unwrap_or_else(|| error.to_string());
        match !item.is_empty() && template::replacement_in(template).is_some() {
            true => (FailureKind::Failed, format!("node {node} cannot start it: {cause}")),
            false => (FailureKind::CannotStart, format!("node {node} cannot start {template:?}: {cause}")),
        }
    };
    Failure { kind, message, exit_code: Some(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }) }
}

fn likely_cause(template: &str, program: &Path, workdir: &Path, error: &io::Error) -> Option<String> {
    let is_path = program.as_os_str().as_encoded_bytes().contains(&b'/');
    let folders = if is_path { vec![workdir.into()] } else { env::split_paths(&env::var_os("PATH")?).collect() };
    let Some(file) = folders.into_iter().map(|folder| folder.join(program)).find(|file| file.is_file()) else {
        return if workdir.join(program).is_file() {
            Some(format!("it is not on the PATH; write ./{} for the file in the working directory", program.display()))
        } else if template.contains(char::is_whitespace) {
            Some("no shell is added, so give each argument as a word of its own, or use sh -c '...'".into())
        } else {
            None
        };
    };
    if error.kind() == io::ErrorKind::PermissionDenied {
        return Some(format!("{error}; is it executable (chmod +x)?"));
    }
    let mut start = Vec::new();
    File::open(file).ok()?.take(256).read_to_end(&mut start).ok()?;
    match start.split(|byte| *byte == b'\n').next()? {
        [0x7f, b'E', b'L', b'F', ..] => None,
        [0xef, 0xbb, 0xbf, ..] => Some("it starts with a byte order mark; save it without one".into()),
        [b'#', b'!', .., b'\r'] => Some("its lines end with CRLF; convert it with dos2unix".into()),
        [b'#', b'!', line @ ..] => {
            Some(format!("its interpreter, {}, does not start: {error}", line.trim_ascii().escape_ascii()))
        }
        _ => Some("it has no first line such as #!/bin/sh, to name its interpreter".into()),
    }
}
