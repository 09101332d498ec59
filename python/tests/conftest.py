import signal

import billet
import pytest
from harness import Cluster

# Run in a shell's background, the tests ignore SIGINT, and so would the scripts that they send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cluster(tmp_path):
    """A server with no agent yet."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A server and two agents of one CPU each, for tests that leave them as they were."""
    with Cluster(tmp_path_factory.mktemp("shared")) as cluster:
        cluster.add_agent("a")
        cluster.add_agent("b")
        yield cluster


@pytest.fixture
def executor(shared):
    with shared.connect() as executor:
        yield executor
        executor.kill_workers()
    shared.until_idle()


@pytest.fixture
def single():
    """An executor with one worker, so that all tasks share one pipeline."""
    with billet.local({"CPU": 1}) as executor:
        yield executor
        executor.kill_workers()
