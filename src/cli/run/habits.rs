//! Refuses commands that would mean something else to GNU parallel, Slurm or a shell, and so give a wrong result here.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::{
        fs::{FileTypeExt, MetadataExt},
        process::parent_id,
    },
    path::Path,
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, poll};

use super::scripts;
use crate::{
    cli::{Usage, placement::Placement},
    model::template,
};

const SHELL_OPERATORS: [&str; 9] = ["|", ">", ">>", "2>", "&>", "<", "&&", "||", ";"];
/// How long the program before a pipe gets to write its first line.
const INPUT_WAIT: Duration = Duration::from_millis(250);
/// The refusal of options that only GNU parallel or Slurm has.
pub const OTHERS_OPTION: &str = "that option is GNU parallel's or Slurm's. Here -a is --each-line, --halt is --max-failures, \
    --dependency is --after, and --gres, --mem and --cpus-per-task are --resources. For --joblog and --resume, use --detach \
    and `billet job items --failed`. A task has one item, which a script can split";
const TASK_ID: &str = "SLURM_ARRAY_TASK_ID";
/// This much of a script is searched for Slurm's directives and variables.
const SCRIPT_BYTES: u64 = 64 << 10;

pub fn check(command: &[String], has_items: bool, placement: &Placement) -> Result<(), Usage> {
    let problem = of_parallel(command, has_items).or_else(|| of_slurm(command, placement)).or_else(|| {
        (!has_items && is_given_input())
            .then(|| "tasks get no standard input; pass --each-line - to run the command for each of its lines".into())
    });
    problem.map_or(Ok(()), |problem| Err(Usage(problem)))
}

/// Whether data is piped or redirected to this very command. The input of a loop around it, which its parent has too, is
/// left alone.
fn is_given_input() -> bool {
    let input_of = |process: &str| fs::metadata(format!("/proc/{process}/fd/0")).ok();
    let Some((own, parents)) = input_of("self").zip(input_of(&parent_id().to_string())) else { return false };
    if (own.dev(), own.ino()) == (parents.dev(), parents.ino()) {
        return false;
    }
    let has_data = || {
        let stdin = io::stdin();
        let mut events = [PollFd::new(&stdin, PollFlags::IN)];
        poll(&mut events, INPUT_WAIT.try_into().ok().as_ref()).is_ok() && events[0].revents().contains(PollFlags::IN)
    };
    if own.file_type().is_fifo() { has_data() } else { own.is_file() && own.len() > 0 }
}

fn of_parallel(command: &[String], has_items: bool) -> Option<String> {
    let runs_parallel = command.iter().any(|word| word.ends_with("parallel"));
    if !runs_parallel && command.iter().any(|word| matches!(word.trim_end_matches('+'), ":::" | "::::")) {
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
                r#"{string} is not replaced; a script can work it out from the item, as in sh -c 'set -- $BILLET_ITEM; COMMAND "$1" "$2"'"#
            ));
        }
        if has_seen_item && position > 0 && is_shell_operator(command, position) {
            return Some(format!(
                r#"no shell is added, so {word} would be an argument; write a script, as in sh -c 'gzip -c "$1" > "$1.gz"' sh {{}}"#
            ));
        }
    }
    None
}

/// At the end, after an option or after `-exec`, such a word is more likely meant for the program, as in `cut {} -d '|'`.
fn is_shell_operator(command: &[String], position: usize) -> bool {
    let word = command[position].as_str();
    let is_operator = SHELL_OPERATORS.contains(&word) && position + 1 < command.len();
    let is_redirection = word.trim_start_matches(['2', '&']).strip_prefix('>').is_some_and(|target| !target.is_empty());
    let is_for_program =
        command[position - 1].starts_with('-') || command[..position].iter().any(|word| word.starts_with("-exec"));
    (is_operator || is_redirection) && !is_for_program
}

/// Finds `{%}`, `{= ... =}`, `{..}`, or a column such as `{2}` or `{1.}`. `a{2}` is taken for a regular expression.
fn unsupported_replacement(word: &str) -> Option<&str> {
    word.match_indices('{').find_map(|(start, _)| {
        let string = &word[start..=start + word[start..].find('}')?];
        let inside = &string[1..string.len() - 1];
        let modifier = inside.trim_start_matches(|c: char| c.is_ascii_digit());
        let is_column =
            modifier != inside && !inside.starts_with('0') && ["", ".", "/", "//", "/."].contains(&modifier);
        let starts_name = start == 0 || word[..start].ends_with(['/', '=', '-', '_', '}']);
        let is_perl = inside.len() > 1 && inside.starts_with('=') && inside.ends_with('=');
        let is_other = ["%", "..", "...", "/..", "+.", "+/", "##"].contains(&inside);
        (is_perl || is_other || (is_column && starts_name)).then_some(string)
    })
}

fn of_slurm(command: &[String], placement: &Placement) -> Option<String> {
    // The script is the program itself, or the first argument of an interpreter.
    let is_interpreted = command.first().is_some_and(|program| scripts::is_interpreter(program));
    let script = command.get(usize::from(is_interpreted)).filter(|path| Path::new(path).is_file());
    let mut start = Vec::new();
    _ = script.map(|path| File::open(path).and_then(|file| file.take(SCRIPT_BYTES).read_to_end(&mut start)));
    let text = format!("{}\n{}", command.join(" "), String::from_utf8_lossy(&start));
    let is_provided_for = placement.sets_variable(TASK_ID)
        || ["BILLET_ITEM", "_TASK_ID=", "_TASK_ID:-"].iter().any(|it| text.contains(it));
    if text.contains(TASK_ID) && !is_provided_for {
        return Some(format!(
            "{TASK_ID} is not set; read $BILLET_ITEM, or write --array 1-100 -- env {TASK_ID}={{}} SCRIPT"
        ));
    }
    (text.contains("\n#SBATCH") && !placement.names_resources()).then(|| {
        "#SBATCH lines are not read; give them as options, such as --resources CPU=4,GPU=1 --time 01:00:00".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{for_each_seed, mutate};

    #[test]
    fn no_mutated_command_panics_or_lets_an_item_into_a_script() {
        let pieces = ["{", "}", "{}", "{/.}", "\\", " ", "-", "é", "{1}", "=", "-c"].map(str::as_bytes);
        for_each_seed(20_000, |seed| {
            let text = mutate(&mut fastrand::Rng::with_seed(seed), br"\{}{2.}x{= =} -eo {#} |", &pieces);
            let words = String::from_utf8_lossy(&text).split(' ').map(String::from).collect::<Vec<_>>();
            let command = [vec!["sh".into(), "-c".into()], words].concat();
            if of_parallel(&command, true).is_none() && !command[2].starts_with(['-', '+']) {
                assert!(!template::expand(&command, true, b"ITEM", 0)[2].to_string_lossy().contains("ITEM"));
            }
        });
    }
}
