//! What people bring from GNU parallel, Slurm and other systems' editors either works or is refused.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{
    cluster::{Cluster, HOLD, read},
    processes::until,
};

const ITEMS: &str = "a.txt\ndir/b c.tar.gz\n/abs/.hidden\ndir.d/plain\nit's; $HOME `x` *\n";

/// The options and the command, which are given to both programs.
const SAME: [(&str, &str); 14] = [
    ("", "echo"),
    ("", "echo {} {}"),
    ("", "echo {.}.jpg"),
    ("", "echo {/}"),
    ("", "echo {//}"),
    ("", "echo out/{/.}.png"),
    ("", "echo {#}"),
    ("", "echo --input={} --output={#}-{/}"),
    ("", "basename {} .txt"),
    ("-j 1", "echo start"),
    ("--jobs 2", "printf %s, {}"),
    ("--tag", "seq {#}"),
    ("--tag -j2", "echo"),
    ("--timeout 1m --retries 2", "expr length {}"),
];

#[test]
#[ignore = "needs GNU parallel"]
fn command_lines_print_what_gnu_parallel_prints() {
    let cluster = Cluster::start("", &["CPU=2"]);
    fs::write(cluster.path("items"), ITEMS).unwrap();
    for (options, command) in SAME {
        let line = shell_words::split(&format!("-k -a items {options} {command}")).unwrap();
        let theirs = cluster.spawn(cluster.program("parallel").args(line)).finish().ok();
        assert_eq!(
            cluster.billet(&format!("run -k --each-line items {options} -- {command}")).ok(),
            theirs,
            "{command}"
        );
    }
    let theirs = cluster.spawn(cluster.program("parallel").args(["-k", "--dry-run", "-a", "items", "mv", "{}", "{.}"]));
    let words = |text: String| shell_words::split(&text).unwrap();
    assert_eq!(words(cluster.billet("run --dry-run --each-line items -- mv {} {.}").ok()), words(theirs.finish().ok()));
}

#[test]
fn habits_that_would_give_a_wrong_result_are_refused() {
    let cluster = Cluster::stopped("");
    fs::write(cluster.path("array.sh"), "#!/bin/sh\necho $SLURM_ARRAY_TASK_ID\n").unwrap();
    fs::write(cluster.path("batch.sh"), "#!/bin/sh\n#SBATCH --gres=gpu:1\n").unwrap();
    for (line, advice) in [
        ("-- echo ::: a b", "--each-line"),
        ("-- echo :::: file", "--each-line"),
        ("-- echo {}", "there are none"),
        ("--gang 2 -- echo {#}", "there are none"),
        ("--array 1 -- echo {1} {2}", "{1} is not replaced"),
        ("--array 1 -- echo {%}", "{%} is not replaced"),
        ("--array 1 -- echo '{= s/a/b/ =}'", "is not replaced"),
        ("--array 1 -- gzip -c {} '>' {}.gz", "no shell is added"),
        ("--array 1 -- python3.12 -u -W ignore -c 'print({})'", "os.environ"),
        ("--array 1 -- python '-cprint({})'", "os.environ"),
        ("--array 1 -- env A=1 bash -euo pipefail -c 'echo {.}'", "\"$BILLET_ITEM\""),
        ("--array 1 -- bash -euxo pipefail +x --rcfile x -c 'gzip {}'", "as code"),
        ("--array 1 -- bash -co pipefail 'gzip {}'", "as code"),
        ("--array 1 -- perl -e 1 -ne 'print \"{}\"'", "$ENV"),
        ("--array 1 -- node --eval='f({})'", "process.env"),
        ("--array 1 -- awk -F , 'BEGIN { print \"{}\" }'", "ENVIRON"),
        ("--array 1-9%2 -- echo", "-j"),
        ("--array 1-9 -- ./array.sh", "$BILLET_ITEM"),
        ("-- bash batch.sh", "--resources"),
        ("--env UNSET_HERE -- true", "NAME=VALUE"),
        ("--colsep , -- echo", "one item"),
        ("--halt now,fail=1 -- echo", "--max-failures"),
        ("--array 1 -- echo {} '>{}.out'", "no shell is added"),
        ("--array 1-9 -- python array.sh", "$BILLET_ITEM"),
    ] {
        cluster.billet(&format!("run {line}")).fails(2, advice);
    }
    let shell = |script: &str| cluster.spawn(cluster.program("bash").args(["-c", script])).finish();
    shell("billet run -- wc -l < array.sh; exit $?").fails(2, "--each-line");
    assert_eq!(shell("seq 2 | while read n; do billet run --dry-run -- echo $n; done").ok(), "echo 1\necho 2\n");
    for (line, printed) in [
        (r"-- find -exec rm '\{}' +", "find -exec rm {} +"),
        ("-- python -c d={}", "python -c d={}"),
        ("--array 7 -- python fit.py -c {}", "python fit.py -c 7"),
        ("--array 7 -- python -m fit -c {}", "python -m fit -c 7"),
        ("--array 7 -- sh -c 'echo $1' sh {}", "sh -c 'echo $1' sh 7"),
        ("--array 7 -- grep -E '[0-9]{3}' {}", "grep -E '[0-9]{3}' 7"),
        ("--array 7 -- perl -pes/a/b/ {}", "perl -pes/a/b/ 7"),
        ("--array 7 -- awk -fsum.awk {}", "awk -fsum.awk 7"),
        ("--array 7 -- cut {} -d '|' -f1", "cut 7 -d '|' -f1"),
        ("--array 7 -- sed -E 's/ {2}//' {} shard_{0}", "sed -E 's/ {2}//' 7 shard_{0}"),
        ("--array 7 -- env SLURM_ARRAY_TASK_ID={} ./array.sh", "env SLURM_ARRAY_TASK_ID=7 ./array.sh"),
        ("--array 7 -- grep '>' {}", "grep '>' 7"),
        ("--array 7 -- awk -v n={} '{print}' {}", "awk -v n=7 '{print}' 7"),
    ] {
        let command = cluster.billet(&format!("run --dry-run {line}")).ok();
        assert_eq!(shell_words::split(&command), shell_words::split(printed));
    }
}

#[test]
fn variables_times_and_line_ends_of_other_tools_work() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let run = cluster.spawn(cluster.command("run --env SEED --time 01:00:00 -- printenv SEED").env("SEED", "4 2"));
    assert_eq!(run.finish().ok(), "4 2\n");
    assert_eq!(cluster.with_input(r"run -k --each-line - -- echo '\{}' {}", b"a\rb\r\nc\r").ok(), "{} a\n{} b\n{} c\n");
}

#[test]
fn a_script_that_cannot_start_has_its_cause_named() {
    let cluster = Cluster::start("", &["CPU=1"]);
    for (text, mode, command, code, cause) in [
        ("#!/bin/sh\r\necho\r\n", 0o755, "./job", 127, "CRLF"),
        ("echo\n", 0o755, "./job", 126, "#!/bin/sh"),
        ("\u{feff}#!/bin/sh\n", 0o755, "./job", 126, "byte order mark"),
        ("#!/no/python\n", 0o755, "./job", 127, "/no/python"),
        ("#!/bin/sh\n", 0o644, "./job", 126, "chmod"),
        ("#!/bin/sh\n", 0o755, "job", 127, "./job"),
        ("", 0o755, "'echo a | wc'", 127, "sh -c"),
    ] {
        fs::write(cluster.path("job"), text).unwrap();
        fs::set_permissions(cluster.path("job"), fs::Permissions::from_mode(mode)).unwrap();
        cluster.billet(&format!("run -- {command}")).fails(code, cause);
    }
}

#[test]
fn a_job_starts_after_others_have_succeeded_and_books_nothing_until_then() {
    let mut cluster = Cluster::start("", &["CPU=2"]);
    let detach = |cluster: &Cluster, line: &str| cluster.billet(&format!("run --detach {line}")).ok().trim().to_owned();
    let first = detach(&cluster, &format!("--name first -- {HOLD}"));
    let gang = detach(&cluster, "--name ranks --after first --gang 2 -- sh -c 'echo $RANK | tee -a ranks'");
    let failing = detach(&cluster, &format!("--after {first},{gang} -- false"));
    let never = detach(&cluster, &format!("--after {failing} -- touch never"));
    let cancelled = detach(&cluster, "--after first -- touch never");
    let attached = cluster.background(&format!("run --after {gang} -- cat ranks"));
    // A client outlasts a restart only once it has reached the server.
    until("the attached run says why it waits", || attached.stderr().contains("to succeed"));
    cluster.until_exists("started");
    cluster.billet(&format!("job cancel {cancelled}")).ok();
    cluster.start_server();
    assert!(cluster.billet(&format!("job get {gang}")).ok().contains(&format!("waiting for {first} to succeed")));
    assert!(cluster.billet("status").ok().contains("to succeed"));
    let logs = cluster.background("logs --follow ranks");
    assert!(cluster.json("group list")["groups"].is_null());

    cluster.touch("go");
    assert_eq!(attached.finish().ok().lines().count(), 2);
    assert!(cluster.billet(&format!("job wait {never}")).fails(1, "").text().contains("did not succeed"));
    cluster.billet(&format!("job wait {cancelled}")).fails(1, "");
    cluster.billet(&format!("run --after {failing} -- touch never")).fails(1, "did not succeed");
    assert_eq!(logs.finish().ok().lines().count(), 2);
    assert!(!cluster.path("never").exists());
    assert_eq!(read(cluster.path("ranks")).lines().count(), 2);
    cluster.until_idle();
}
