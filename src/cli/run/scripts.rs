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

const INTERPRETERS: [Interpreter; 10] = [
    interpreter(&["sh", "bash", "dash", "ash", "zsh", "ksh", "fish"], &["-c"], &["-o", "-O"], "\"$BILLET_ITEM\""),
    Interpreter {
        last_options: &["-m"],
        ..interpreter(&["python", "pypy"], &["-c"], &["-W", "-X"], "os.environ[\"BILLET_ITEM\"]")
    },
    interpreter(&["perl"], &["-e", "-E"], &["-I"], "$ENV{BILLET_ITEM}"),
    interpreter(&["ruby"], &["-e"], &["-I", "-r"], "ENV[\"BILLET_ITEM\"]"),
    interpreter(&["node"], &["-e", "-p", "--eval", "--print"], &["-r"], "process.env.BILLET_ITEM"),
    interpreter(&["php"], &["-r"], &["-d"], "getenv(\"BILLET_ITEM\")"),
    interpreter(&["R", "Rscript"], &["-e"], &[], "Sys.getenv(\"BILLET_ITEM\")"),
    interpreter(&["julia"], &["-e", "-E", "--eval"], &["-t", "-p"], "ENV[\"BILLET_ITEM\"]"),
    interpreter(&["lua"], &["-e"], &["-l"], "os.getenv(\"BILLET_ITEM\")"),
    Interpreter {
        last_options: &["-f"],
        ..interpreter(&["awk", "gawk", "mawk"], &[], &["-v", "-F"], "ENVIRON[\"BILLET_ITEM\"]")
    },
];

/// Whether the argument is one of the options. Short ones may be joined, as in `-ec`, and a value may be attached.
fn has_option(argument: &str, options: &[&str]) -> bool {
    let letters = argument.strip_prefix('-').unwrap_or_default().split(|c: char| !c.is_ascii_alphabetic()).next();
    let is_short = |option: &str| option.len() == 2 && letters.is_some_and(|letters| letters.contains(&option[1..]));
    options.iter().any(|option| is_short(option) || argument.split('=').next() == Some(option))
}

/// Returns the position of each argument that is code, with how that code would read the item. An interpreter may stand
/// anywhere, as after `env` or `timeout 5`.
pub fn find(command: &[String]) -> Vec<(usize, &'static str)> {
    let mut found = Vec::new();
    for (position, word) in command.iter().enumerate() {
        let name = word.rsplit('/').next().unwrap_or(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        if let Some(interpreter) = INTERPRETERS.iter().find(|it| it.names.contains(&name)) {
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
            if !argument.starts_with('-') {
                if !std::mem::take(&mut expects_code) {
                    break;
                }
                found.push(position);
            } else if self.last_options.contains(&argument.as_str()) {
                break;
            } else if has_option(argument, self.code_options) {
                found.push(position);
                expects_code = true;
            } else if self.value_options.iter().any(|option| argument.ends_with(&option[1..]) && argument.len() <= 4) {
                arguments.next();
            }
        }
        found
    }
}
