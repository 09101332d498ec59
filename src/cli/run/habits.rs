//! Refuses commands that would mean something else to GNU parallel, Slurm or a shell, and so give a wrong result here.

use std::{fs::File, io::Read, path::Path};

use super::scripts;
use crate::{cli::Usage, model::template};

const SHELL_OPERATORS: [&str; 9] = ["|", ">", ">>", "2>", "&>", "<", "&&", "||", ";"];
/// This much of a script is searched for Slurm's directives and variables.
const SCRIPT_BYTES: u64 = 64 << 10;

pub fn check(command: &[String], has_items: bool, names_resources: bool) -> Result<(), Usage> {
    let problem = of_parallel(command, has_items).or_else(|| of_slurm(command, names_resources));
    problem.map_or(Ok(()), |problem| Err(Usage(problem)))
}

fn of_parallel(command: &[String], has_items: bool) -> Option<String> {
    if command.iter().any(|word| matches!(word.trim_end_matches('+'), ":::" | "::::")) {
        return Some(r"items do not follow :::; write printf '%s\n' a b c | billet run --each-line - -- COMMAND {}, or --each-line FILE".into());
    }
    let code = scripts::find(command);
    let mut has_seen_item = false;
    for (position, word) in command.iter().enumerate() {
        let item_in_code = code.iter().find(|(at, _)| *at == position).map(|(_, item)| item);
        match (template::replacement_in(word), item_in_code) {
            (Some(string), Some(item)) if has_items => {
                return Some(format!(
                    r"{string} in a script would run the item as code; write {item} there instead, or \{string} for a plain {string}"
                ));
            }
            (_, Some(_)) => continue,
            (Some(string), None) if !has_items => {
                return Some(format!(
                    r"{string} stands for an item, and there are none; pass --each-line - or --array, or write '\{string}' for a plain {string}"
                ));
            }
            (Some(_), None) => has_seen_item = true,
            (None, None) => {}
        }
        if has_items && let Some(string) = unsupported_replacement(word) {
            return Some(format!(
                r#"{string} is not replaced; an item is one line, which a script can split: sh -c 'set -- $BILLET_ITEM; COMMAND "$1" "$2"'"#
            ));
        }
        // Before the item or at the end, an operator is more likely a pattern, as in `grep '>' {}`.
        if has_seen_item && position + 1 < command.len() && SHELL_OPERATORS.contains(&word.as_str()) {
            return Some(format!(
                r#"no shell is added, so {word} would be an argument; write sh -c 'COMMAND "$1" {word} ...' sh {{}}"#
            ));
        }
    }
    None
}

/// Finds `{%}`, `{= ... =}`, `{..}`, or a column such as `{2}` or `{1.}`. `a{2}` is taken for a regular expression.
fn unsupported_replacement(word: &str) -> Option<&str> {
    word.match_indices('{').find_map(|(start, _)| {
        let string = &word[start..=start + word[start..].find('}')?];
        let inside = &string[1..string.len() - 1];
        let modifier = inside.trim_start_matches(|c: char| c.is_ascii_digit());
        let is_column = modifier != inside && ["", ".", "/", "//", "/."].contains(&modifier);
        let starts_word = start == 0 || word[..start].ends_with(['/', '=', ' ', '-', '_', '}']);
        let is_perl = inside.len() > 1 && inside.starts_with('=') && inside.ends_with('=');
        let is_other = ["%", "..", "...", "/..", "+.", "+/", "##"].contains(&inside);
        (is_perl || is_other || (is_column && (starts_word || inside.starts_with('1') && inside.len() == 1)))
            .then_some(string)
    })
}

fn of_slurm(command: &[String], names_resources: bool) -> Option<String> {
    // The script is the program itself, or the first argument of a shell.
    let is_shell = command.first().is_some_and(|program| program.ends_with("sh") && !program.contains('.'));
    let script = command.get(usize::from(is_shell)).filter(|path| Path::new(path).is_file());
    let mut start = Vec::new();
    _ = script.map(|path| File::open(path).and_then(|file| file.take(SCRIPT_BYTES).read_to_end(&mut start)));
    let text = format!("{}\n{}", command.join(" "), String::from_utf8_lossy(&start));
    if text.contains("SLURM_ARRAY_TASK_ID") && !text.contains("BILLET_ITEM") {
        return Some("SLURM_ARRAY_TASK_ID is not set; pass --array 1-100, and read $BILLET_ITEM".into());
    }
    (text.contains("\n#SBATCH") && !names_resources).then(|| {
        "#SBATCH lines are not read; give them as options, such as --resources CPU=4,GPU=1 --time 01:00:00".into()
    })
}
