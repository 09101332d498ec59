"""Pools and gangs of actors, and where actors are placed."""

import os
import socket
from pathlib import Path

import billet
import pytest
from harness import BILLET, hold, holder, until
from test_actors import Counter, kind_of


class Member(Counter):
    def variables(self, *names):
        return [os.environ[name] for name in names]

    def work(self, item):
        if isinstance(item, Path) and os.environ["BILLET_NODE"] == "a":
            hold(item)
        return item, os.environ["BILLET_NODE"]

    def fail_on(self, rank, path):
        if int(os.environ["RANK"]) == rank:
            raise ValueError("bad shard")
        hold(path)


def until_members(actor, count):
    until(lambda: sum(member.pid > 0 for member in billet.info(actor).members) == count)


def test_a_pool_works_as_soon_as_one_member_is_placed(executor, capsys):
    with executor.pool(3).actor(Member) as pool:
        assert list(pool.echo.map(range(20_000))) == list(range(20_000))
        assert pool.echo(b"x" * 3_000_000).result() == b"x" * 3_000_000
        assert isinstance(pool.fail().exception(), KeyError)
        pool.say("hello").result()
        assert capsys.readouterr() == ("hello\n", "HELLO")
        assert len(billet.info(pool).members) == 2
        until(lambda: "the actor needs 1 CPU" in billet.info(pool).waiting_reason)
        with pytest.raises(TypeError, match="cannot stream"):
            pool.count.stream(1)
    assert kind_of(pool.add()) == "ActorEnded"


@pytest.mark.parametrize("dies", [False, True])
def test_the_others_take_the_calls_of_a_member_that_is_slow_or_dies(executor, tmp_path, dies):
    with executor.pool(2).actor(Member) as pool:
        # Many quick calls first, so that the pipelines are deep.
        until(lambda: len({node for _, node in pool.work.map(range(2000))}) == 2)
        futures = []
        while not (tmp_path / "gate").exists():
            futures.extend(pool.work(item) for item in [*range(200), tmp_path / "gate", *range(200)])
            until(lambda: sum(not future.done() for future in futures) <= (tmp_path / "gate").exists())
        (slow,) = (future for future in futures if not future.done())
        if dies:
            pid = holder(tmp_path / "gate")
            blockers = billet.info(pool).members
            os.kill(pid, 9)
            until(lambda: billet.info(pool).restarts == 1 and billet.info(pool).members != blockers)
        until(lambda: (tmp_path / "gate").unlink(missing_ok=True) or slow.done())
        assert slow.result()[0] == tmp_path / "gate"
        until_members(pool, 2)


def test_a_gang_has_torchruns_variables_and_calls_all_ranks_or_one(executor):
    with executor.options(resources={"CPU": 0.5}).gang(4).actor(Member) as ranks:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"
        assert ["".join(values) for values in ranks.variables(*names).result()] == ["04020", "14120", "24021", "34121"]
        assert len({tuple(values) for values in ranks.variables("MASTER_ADDR", "MASTER_PORT").result()}) == 1
        assert ranks.add.each([1, 2, 3, 4]).result() == [1, 2, 3, 4]
        assert ranks[-1].add(10).result() == 14
        coordinator = executor.options(resources={"CPU": 0})
        assert coordinator.submit(lambda last: last.add(0).result(), ranks[3]).result() == 14
        assert billet.apply(ranks, lambda it: it.value).result() == [1, 2, 3, 14]
        assert list(ranks[1].count.stream(3)) == [0, 1, 2]
        with pytest.raises(ValueError, match="each of the 4 ranks, and got 2"):
            ranks.add.each([1, 2])
        with pytest.raises(IndexError, match="no rank 4"):
            ranks[4]
    with executor.gang(1).actor(Member) as one:
        assert one.add().result() == [1]


def test_a_rank_that_raises_fails_the_call_at_once_and_one_that_dies_restarts_all(executor, tmp_path):
    with executor.options(restarts=1).gang(2).actor(Member) as ranks:
        ranks.add(5)
        error = ranks.fail_on(1, tmp_path / "gate").exception()
        assert type(error) is ValueError and error.__notes__ == ["raised by rank 1"]
        before, queued = billet.info(ranks).members, ranks[0].add()
        holder(tmp_path / "gate")
        os.kill(before[1].pid, 9)
        assert queued.result() == 1 and ranks.add().result() == [2, 1]
        assert billet.info(ranks).cause.startswith("rank 1: its process died")


def test_actors_that_each_take_half_a_gpu_go_to_different_bundles(cluster):
    cluster.add_agent("a", resources="CPU=4,GPU=4")
    with cluster.connect() as executor, executor.placement_group([{"GPU": 1}] * 4) as group:
        half = executor.options(group=group, resources={"CPU": 0, "GPU": 0.5})
        singles = [half.actor(Member) for _ in range(4)]
        devices = [actor.variables("CUDA_VISIBLE_DEVICES").result()[0] for actor in singles]
        assert sorted(devices) == ["0", "1", "2", "3"]
        ranks = half.gang(4).actor(Member)
        assert ranks.variables("BILLET_BUNDLE_INDEX").result() == [["0"], ["1"], ["2"], ["3"]]
        assert [member.gpus for member in billet.info(ranks).members] == [list(it.gpus) for it in group.bundles]
        assert "by actor-" in until(lambda: billet.info(half.options(name="extra").actor(Member)).waiting_reason)


def test_no_rank_finds_its_port_taken(executor):
    class Listener:
        def __init__(self):
            self.socket = socket.create_server(("", int(os.environ["MASTER_PORT"])))

        def port(self):
            return self.socket.getsockname()[1]

    gangs = [executor.options(resources={"CPU": 0.1}).gang(1).actor(Listener) for _ in range(50)]
    ports = []
    for gang in gangs:
        with gang:
            ports += gang.port().result()
    # The kernel gives other programs' connections only ports from this range.
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert max(ports) < first_ephemeral


def test_a_pool_and_a_gang_answer_the_command_line(shared, executor):
    named = executor.options(resources={"CPU": 0.25})
    with named.options(name="pool").pool(2).actor(Member), named.options(name="gang").gang(2).actor(Member):
        assert shared.run(BILLET, "actor", "call", "pool", "-m", "echo", '"é"') == '"é"\n'
        assert shared.run(BILLET, "actor", "call", "gang", "-m", "add", "2") == "2\n2\n"
        assert shared.run(BILLET, "actor", "call", "gang", "-m", "add", "--rank", "1") == "3\n"
        for args, message in [
            (["-m", "subtract"], "Member, has no method 'subtract'"),
            (["-m", "add", "not json"], "takes its arguments as JSON"),
            (["-m", "add", "--rank", "2"], "there is no rank 2"),
        ]:
            call = shared.background(BILLET, "actor", "call", "gang", *args)
            assert message in call.communicate()[1] and call.returncode == 1
