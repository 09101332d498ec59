"""The ways to reach a cluster."""

import os
import sys
from collections.abc import Mapping, Sequence

from . import _environment, _native
from ._executor import Executor
from ._groups import PlacementGroup
from ._runtime import HANDLER
from ._session import Session

Path = str | os.PathLike[str]


def connect(
    address: str | None = None,
    *,
    name: str = "",
    namespace: str | None = None,
    upload: Path | None = None,
    packages: Sequence[str] = (),
    credentials: Path | None = None,
    token: str | None = None,
    token_file: Path | None = None,
    tls_ca: Path | None = None,
    tls_identity: Path | None = None,
    allow_plaintext: bool = False,
) -> Executor:
    """Connects to a cluster. Its tasks and groups end when this process does, or the executor is shut down.

    What is not given comes from the `BILLET_*` variables, as for the `billet` command. So with no arguments this finds
    the cluster of `billet up` on this machine, or inside a task the cluster that runs it.

    `name` goes before the names of this connection's jobs, as in "sweep/train". `upload` is a folder that tasks and
    actors get a copy of as their directory. `packages` are requirements such as "numpy>=2", which the nodes install.
    """
    if isinstance(packages, str):
        raise TypeError(f"packages must be a list of requirements, such as [{packages!r}]")
    _environment.export()
    given = {
        "address": address,
        "namespace": namespace,
        "credentials": credentials,
        "token": token,
        "token_file": token_file,
        "tls_ca": tls_ca,
        "tls_identity": tls_identity,
        "allow_plaintext": allow_plaintext,
    }
    session = Session(_native.Client(given), name=name)
    try:
        options: dict[str, object] = {"packages": list(packages)} if packages else {}
        if upload is not None:
            options["upload"] = session.client.upload(os.fspath(upload), session.owner.id)
            session.uploaded = os.path.realpath(upload)
        return Executor(session, **options)
    except BaseException:
        session.close()
        raise


def local(resources: Mapping[str, float] | None = None) -> Executor:
    """Starts a cluster of this machine alone, which ends with the executor. `resources` overrides detected amounts."""
    cluster = _native.Local(dict(resources or {}), sys.executable, HANDLER)
    return Executor(Session(cluster.client(), cluster))


def check_alive(
    address: str | None = None, *, timeout: float = 3, credentials: Path | None = None, tls_ca: Path | None = None
) -> str:
    """Returns the version of a server that is ready for calls, and otherwise raises an `Error` that says why not.

    It needs no token, and leaves nothing behind on the server.
    """
    _environment.export()
    return _native.Client({"address": address, "credentials": credentials, "tls_ca": tls_ca}).check_alive(timeout)


def current_placement_group() -> PlacementGroup | None:
    """The group that the calling task runs in, if it runs in one."""
    id = os.environ.get("BILLET_PLACEMENT_GROUP")
    return PlacementGroup(id) if id else None
