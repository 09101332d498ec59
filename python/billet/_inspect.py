"""What runs on the cluster, what it prints, and what has happened."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, Literal

from . import _actors, _native
from ._errors import logger


@dataclass(frozen=True)
class FailedTask:
    index: int
    node: str | None
    attempt: int
    kind: str
    """As in `TaskError`."""
    message: str


@dataclass(frozen=True)
class JobInfo:
    id: str
    name: str
    namespace: str
    user: str
    host: str
    state: Literal["WAITING", "RUNNING", "SUCCEEDED", "FAILED", "CANCELLED"]
    waiting_reason: str | None
    tasks: int
    succeeded: int
    failed: int
    cancelled: int
    in_flight: int
    retried: int
    peak_memory: int
    """The most bytes that one task was seen to use."""
    submitted: datetime
    ended: datetime | None
    first_failures: list[FailedTask]


@dataclass(frozen=True)
class RunningTask:
    kind: Literal["TASK", "CALL", "ACTOR"]
    """The last is for a member of an actor that runs no call."""
    id: str
    """The id of its job or actor, and `name` is that one's too."""
    name: str
    index: int
    """The task's index in its job, which for `map` is its item's position, or the member's index in its actor."""
    item: str
    """The start of a command's item, or a call's method."""
    node: str
    pid: int | None
    age: float
    """In seconds."""
    attempt: int
    memory: int
    """In bytes."""
    stack: str | None


@dataclass(frozen=True)
class LogPiece:
    index: int
    attempt: int
    is_stderr: bool
    data: bytes
    follows_gap: bool
    """Whether some output before this is missing, since nodes keep only the latest."""


@dataclass(frozen=True)
class Event:
    time: datetime
    kind: Literal["NODE_LOST", "GROUP_REPAIRED", "EVICTED", "OUT_OF_MEMORY", "ACTOR_FAILED"]
    message: str
    node: str | None
    affected: list[str]
    """The ids of jobs, actors and groups."""


Target = str | JobInfo | _actors.Actor


def _id_or_name(target: Target) -> str:
    if isinstance(target, str):
        return target
    return target.id if isinstance(target, JobInfo) else _actors.info(target).id


def _moment(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _warn_of(silent_nodes: list[str]) -> None:
    if silent_nodes:
        logger.warning("billet: no answer from node %s, whose work is missing here", ", ".join(silent_nodes))


def _job(submitted: int, ended: int | None, first_failures: list[Any], **fields: Any) -> JobInfo:
    return JobInfo(
        submitted=_moment(submitted),
        ended=None if ended is None else _moment(ended),
        first_failures=[FailedTask(*failure) for failure in first_failures],
        **fields,
    )


def jobs(client: _native.Client, *, with_history: bool) -> list[JobInfo]:
    return [_job(**fields) for fields in client.jobs(with_history)]


def tasks(client: _native.Client, target: Target, index: int | None, limit: int, *, stacks: bool) -> list[RunningTask]:
    found, silent_nodes = client.tasks(_id_or_name(target), index, limit, stacks)
    _warn_of(silent_nodes)
    return [RunningTask(**fields) for fields in found]


def logs(client: _native.Client, target: Target, index: int | None, *, follow: bool) -> Iterator[LogPiece]:
    stream = client.logs(_id_or_name(target), index, follow)
    for pieces, silent_nodes in iter(stream.next, None):
        _warn_of(silent_nodes)
        yield from (LogPiece(*piece) for piece in pieces)


def events(client: _native.Client) -> list[Event]:
    return [Event(time=_moment(fields.pop("time")), **fields) for fields in client.events()]
