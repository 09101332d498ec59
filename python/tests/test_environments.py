"""Uploads and packages, on agents that have neither."""

import os
import socket
import sys
import zipfile

import billet
import pytest
from harness import BILLET, new_address, until


def make_wheel(folder, name):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "def triple(x): return 3 * x\ndef main(): print('from the package')\n")
        info = f"{name}-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def index(cluster):
    """The variables that give uv a folder of wheels, and no other index."""
    make_wheel(cluster.home / "wheels", "rare")
    return {"UV_CONFIG_FILE": str(cluster.write("uv.toml", f'no-index = true\nfind-links = ["{cluster.home}/wheels"]'))}


def connect(cluster, **options):
    return billet.connect(cluster.address, token_file=cluster.token_file, **options)


def test_a_script_runs_with_its_data_and_packages_on_agents_that_cannot_see_its_files(cluster, index):
    cluster.write("work/data/numbers.txt", "7")
    cluster.write("work/helper.py", "def read(): return int(open('data/numbers.txt').read())")
    cluster.write(
        "work/main.py",
        """
        import os, billet, helper

        def work(_):
            import numpy, rare
            return rare.triple(helper.read()), os.environ["BILLET_NODE"]

        def nested():
            with billet.connect() as inner:
                return inner.submit(work, 0).result()[0]

        class Reader:
            def read(self):
                return work(0)[0]

        with billet.connect(upload=".", packages=["rare==1.0"]) as cluster:
            print(sorted(cluster.gang(2, strategy="STRICT_SPREAD").submit(work, 0).result()))
            print(cluster.submit(nested).result(), cluster.actor(Reader).read().result())
        """,
    )
    hide = ["unshare", "--mount", "--map-root-user", "sh", "-c", 'mount -t tmpfs none work && exec "$@"', "sh"]
    for name in "ab":
        cluster.add_agent(name, prefix=hide, env=index)
    work = cluster.home / "work"
    assert cluster.run(sys.executable, "main.py", cwd=work) == "[(21, 'a'), (21, 'b')]\n21 21\n"
    command = ["sh", "-c", "rare; python -c 'import helper, rare; print(rare.triple(helper.read()))'"]
    assert (
        cluster.run(BILLET, "run", "--upload", ".", "--package", "rare", *command, cwd=work) == "from the package\n21\n"
    )


def test_many_workers_share_one_install_which_does_not_see_the_variables_of_the_job(cluster, index):
    cluster.add_agent("a", resources="CPU=16", env=index)

    def describe():
        import rare

        return rare.__file__, os.stat(rare.__file__).st_ctime_ns, os.environ["PATH"].split(":")[1:]

    with connect(cluster, packages=["rare"]) as executor:
        misleading = executor.options(env={"PATH": "/none", "PYTHONPATH": "/none", "UV_CONFIG_FILE": "/none"})
        first, *others = misleading.gang(16).submit(describe).result()
        assert others == [first] * 15
        assert first[2] == ["/none"]
    with connect(cluster, packages=[" rare", "rare"]) as executor:
        assert executor.submit(describe).result()[:2] == first[:2]


def test_a_failed_install_comes_back_with_its_output_and_is_tried_again_later(cluster, index):
    cluster.add_agent("a", env=index)
    with connect(cluster, packages=["later"]) as executor:
        for future in [executor.submit(abs, number) for number in range(2000)]:
            with pytest.raises(billet.TaskError, match=r"(?s)the install failed.*later"):
                future.result()
        with pytest.raises(billet.TaskError, match="the install failed"):
            executor.actor(list).copy().result()
    make_wheel(cluster.home / "wheels", "later")
    with connect(cluster, packages=["later"]) as executor:
        assert executor.submit(lambda: __import__("later").triple(1)).result() == 3
    with pytest.raises(TypeError, match="a list"):
        connect(cluster, packages="later")


def test_a_slow_install_is_the_waiting_reason_and_can_be_cancelled(cluster):
    host, port = new_address().split(":")
    with socket.create_server((host, int(port))):
        config = cluster.write("uv.toml", f'index-url = "http://{host}:{port}/simple"')
        cluster.add_agent("a", env={"UV_CONFIG_FILE": str(config), "UV_HTTP_TIMEOUT": "600"})
        with connect(cluster, packages=["rare"]) as executor:
            future = executor.submit(abs, 1)
            until(lambda: future.waiting_reason == "node a is installing rare")
            actor = executor.actor(list)
            until(lambda: "installing rare" in cluster.run(BILLET, "actor", "get", billet.info(actor).id))
            billet.kill(actor)
            assert future.cancel()
        cluster.until_idle()
