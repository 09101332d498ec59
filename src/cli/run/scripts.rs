//! Finds the arguments that an interpreter takes as code.

struct Interpreter {
    names: &'static [&'static str],
    /// The options that the code follows. With none, the code is the first argument that is not an option.
    code_options: &'static [&'static str],
    /// The other options that take a value.
    value_options: &'static [&'static str],
    /// The options after which the arguments are another program's.
    last_options: &'static [&'static str],
    /// How its code reads the item.
    item: &'static str,
}

const fn interpreter(
    names: &'static [&str],
    code_options: &'static [&str],
    value_options: &'static [&str],
    item: &'static str,
) -> Interpreter {
    Interpreter { names, code_options, value_options, last_options: &[], item }
}

static INTERPRETERS: [Interpreter; 10] = [
    interpreter(
        &["sh", "bash", "dash", "ash", "zsh", "ksh", "fish"],
        &["-c", "--command"],
        &["-o", "-O", "--rcfile", "--init-file"],
        "\"$BILLET_ITEM\"",
    ),
    Interpreter {
        last_options: &["-m"],
        ..interpreter(&["python", "pypy"], &["-c"], &["-W", "-X"], "os.environ[\"BILLET_ITEM\"]")
    },
    interpreter(&["perl"], &["-e", "-E"], &["-I"], "$ENV{BILLET_ITEM}"),
    interpreter(&["ruby"], &["-e"], &["-I", "-r"], "ENV[\"BILLET_ITEM\"]"),
    interpreter(
        &["node"],
        &["-e", "-p", "--eval", "--print"],
        &["-r", "--require", "--import", "--input-type"],
        "process.env.BILLET_ITEM",
    ),
    interpreter(&["php"], &["-r"], &["-d"], "getenv(\"BILLET_ITEM\")"),
    interpreter(&["R", "Rscript"], &["-e"], &[], "Sys.getenv(\"BILLET_ITEM\")"),
    interpreter(&["julia"], &["-e", "-E", "--eval"], &["-t", "-p"], "ENV[\"BILLET_ITEM\"]"),
    interpreter(&["lua"], &["-e"], &["-l"], "os.getenv(\"BILLET_ITEM\")"),
    Interpreter {
        last_options: &["-f"],
        ..interpreter(&["awk", "gawk", "mawk"], &[], &["-v", "-F"], "ENVIRON[\"BILLET_ITEM\"]")
    },
];

/// If the argument has one of the options, returns what is attached behind that. Short ones may be joined, as in `-ec`.
fn attached_to<'a>(argument: &'a str, options: &[&str]) -> Option<&'a str> {
    options.iter().find_map(|option| {
        if option.starts_with("--") {
            return argument.strip_prefix(option).filter(|rest| rest.is_empty() || rest.starts_with('='));
        }
        let (before, attached) = argument.strip_prefix(['-', '+'])?.split_once(&option[1..])?;
        before.chars().all(|c| c.is_ascii_alphanumeric()).then_some(attached)
    })
}

fn interpreter_named(word: &str) -> Option<&'static Interpreter> {
    let name = word.rsplit('/').next().unwrap_or(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    INTERPRETERS.iter().find(|it| it.names.contains(&name))
}

pub fn is_interpreter(word: &str) -> bool {
    interpreter_named(word).is_some()
}

/// Returns the position of each argument that is code, with how that code would read the item. An interpreter may stand
/// anywhere, as after `env` or `timeout 5`.
pub fn find(command: &[String]) -> Vec<(usize, &'static str)> {
    let mut found = Vec::new();
    for (position, word) in command.iter().enumerate() {
        if let Some(interpreter) = interpreter_named(word) {
            let positions = interpreter.code_in(&command[position + 1..]);
            found.extend(positions.into_iter().map(|offset| (position + 1 + offset, interpreter.item)));
        }
    }
    found
}

impl Interpreter {
    fn code_in(&self, arguments: &[String]) -> Vec<usize> {
        let mut found = Vec::new();
        let mut expects_code = self.code_options.is_empty();
        let mut arguments = arguments.iter().enumerate();
        while let Some((position, argument)) = arguments.next() {
            let starts_with = |options: &[&str]| options.iter().any(|option| argument.starts_with(option));
            if !argument.starts_with(['-', '+']) {
                if !std::mem::take(&mut expects_code) {
                    break;
                }
                found.push(position);
            } else if starts_with(self.last_options) {
                break;
            } else {
                if let Some(attached) = attached_to(argument, self.code_options) {
                    found.push(position);
                    // Letters alone are further options, as in `sh -ce`.
                    expects_code = attached.chars().all(|c| c.is_ascii_alphabetic());
                }
                if attached_to(argument, self.value_options) == Some("") {
                    arguments.next();
                }
            }
        }
        found
    }
}
