"""Worker processes that use none of Billet's code."""

import pytest
from harness import BILLET, ROOT


def test_the_javascript_example(cluster):
    cluster.add_agent("a", "--worker", f"words=node {ROOT / 'examples/worker.js'}")
    items = cluster.home / "items"
    items.write_bytes(b"one\none two\n\xff\n" + b"word " * 100_000)
    run = cluster.background(BILLET, "run", "--handler", "words", "--keep-order", "--each-line", items)
    stdout, stderr = run.communicate()
    assert (stdout, run.returncode) == ("1\n2\n100000\n", 1) and "the payload is not UTF-8" in stderr

    job = cluster.run(BILLET, "run", "--handler", "words", "--detach", "--array", "7").strip()
    assert cluster.run(BILLET, "job", "output", "--follow", job) == "1\n"

    cluster.run(BILLET, "actor", "create-or-get", "total", "--handler", "words")
    assert [cluster.run(BILLET, "actor", "call", "total", text) for text in ("one two", "three")] == ["2\n", "3\n"]
    assert cluster.run(BILLET, "actor", "remove", "total").endswith("it was closed\n")


def test_detached_jobs_with_one_upload_never_share_a_worker(cluster):
    cluster.write("work/file", "")
    jobs = [
        cluster.run(BILLET, "run", "--handler=words", "--detach", "--upload=work", "--array=1-50") for _ in range(2)
    ]
    cluster.add_agent(
        "a", "--worker", f"words=sh -c 'echo $BILLET_UPLOAD_DIR >> ~/folders; exec node {ROOT / 'examples/worker.js'}'"
    )
    for job in jobs:
        cluster.run(BILLET, "job", "wait", job.strip())
    assert len(set((cluster.home / "folders").read_text().splitlines())) == 2


HELLO = r"printf '\0\0\0\2\12\0' >&3"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exec no-such-program", "no-such-program: not found"),
        ("echo a library is missing >&2; exit 3", "exit status 3, after printing: a library is missing"),
        ("echo hello there >&3; sleep 600", "too many bytes in a message"),
        (f"{HELLO}; {HELLO}; sleep 600", "must send Hello once"),
        (rf"{HELLO}; printf '\0\0\0\1\377' >&3; sleep 600", "an error in talking to it (failed to decode"),
        (f"{HELLO}; exec 3>&-; sleep 600", "the worker process died"),
    ],
)
def test_a_broken_worker_fails_its_task_with_the_cause(cluster, script, message):
    cluster.add_agent("a", "--worker", f"broken=sh {cluster.write('worker.sh', script)}")
    run = cluster.background(BILLET, "run", "--handler", "broken", "--retries", "1")
    assert message in run.communicate()[1] and run.returncode != 0
    cluster.until_idle()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo a library is missing >&2; exit 3", "exit status 3, after printing: a library is missing"),
        (f"{HELLO}; sleep 600", "its worker runs tasks, and does not host actors"),
        ("echo hello there >&3; sleep 600", "too many bytes in a message"),
    ],
)
def test_a_broken_worker_ends_its_actor_with_the_cause(cluster, script, message):
    cluster.add_agent("a", "--worker", f"broken=sh {cluster.write('worker.sh', script)}")
    create = cluster.background(BILLET, "actor", "create-or-get", "x", "--handler=broken", "--pool=1", "--wait=1m")
    assert message in create.communicate()[0] and create.returncode == 1
    cluster.until_idle()
