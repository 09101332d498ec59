//! A command's arguments as a template, with GNU parallel's replacement strings.

use std::{
    borrow::Cow,
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};

type Replace = fn(&[u8], u64) -> Cow<[u8]>;

/// Each string, with what replaces it for an item and its task's index.
const REPLACEMENTS: [(&str, Replace); 6] = [
    ("{}", |item, _| item.into()),
    ("{.}", |item, _| without_extension(item).into()),
    ("{/}", |item, _| file_name(item).into()),
    ("{//}", |item, _| directory(item).into()),
    ("{/.}", |item, _| without_extension(file_name(item)).into()),
    ("{#}", |_, index| (index + 1).to_string().into_bytes().into()),
];

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
}

fn without_extension(path: &[u8]) -> &[u8] {
    let extension = file_name(path).iter().rev().position(|byte| *byte == b'.');
    &path[..path.len() - extension.map_or(0, |length| length + 1)]
}

fn directory(path: &[u8]) -> &[u8] {
    match Path::new(OsStr::from_bytes(path)).parent().map(|parent| parent.as_os_str().as_bytes()) {
        None => path,
        Some(b"") => b".",
        Some(parent) => parent,
    }
}

/// Cuts an argument into text and replacement strings. A backslash before one of those makes it text.
fn parts(mut rest: &str) -> impl Iterator<Item = (&str, Option<Replace>)> {
    let at_start = |text: &str| REPLACEMENTS.into_iter().find(|(string, _)| text.starts_with(string));
    std::iter::from_fn(move || {
        let first = rest.chars().next()?;
        let (length, part) = if let Some((string, replace)) = at_start(rest) {
            (string.len(), (string, Some(replace)))
        } else if let Some((string, _)) = rest.strip_prefix('\\').and_then(at_start) {
            (string.len() + 1, (string, None))
        } else {
            (first.len_utf8(), (&rest[..first.len_utf8()], None))
        };
        rest = &rest[length..];
        Some(part)
    })
}

/// Returns the first replacement string in the argument.
pub fn replacement_in(argument: &str) -> Option<&str> {
    parts(argument).find_map(|(text, replace)| replace.map(|_| text))
}

/// Returns the command for one task. An empty item replaces nothing.
pub fn expand(args: &[String], append_item: bool, item: &[u8], index: u64) -> Vec<OsString> {
    let expand_one = |argument: &String| {
        let mut bytes = Vec::with_capacity(argument.len());
        for (text, replace) in parts(argument) {
            match replace {
                Some(replace) if !item.is_empty() => bytes.extend_from_slice(&replace(item, index)),
                _ => bytes.extend_from_slice(text.as_bytes()),
            }
        }
        OsString::from_vec(bytes)
    };
    let mut command: Vec<_> = args.iter().map(expand_one).collect();
    if append_item && !item.is_empty() && args.iter().all(|argument| replacement_in(argument).is_none()) {
        command.push(OsStr::from_bytes(item).into());
    }
    command
}
