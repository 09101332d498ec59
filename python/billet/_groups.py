"""Placement groups."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from . import _native
from ._errors import Error, logger
from ._session import session_for

Outcome = Literal["CREATED", "EXISTING", "INHERITED"]

# A wait asks this often why the group is not ready.
_REASON_INTERVAL = 1.0


@dataclass(frozen=True)
class Bundle:
    """Resources to reserve on one node. A plain dict of amounts does as well, where no selector is needed."""

    resources: Mapping[str, float]
    selector: str = ""
    node: str | None = None
    """In a group's `bundles`, the name of the node that it is on."""
    address: str | None = None
    """The host at which other nodes reach that node."""
    gpus: Sequence[str] = ()
    """Its GPUs there, as in `CUDA_VISIBLE_DEVICES`."""
    removed: bool = False
    """Whether `remove_bundles` has removed it."""


Bundles = Sequence[Mapping[str, float] | Bundle]


def native_bundles(bundles: Bundles) -> list[tuple[dict[str, float], str]]:
    if isinstance(bundles, Mapping):
        raise TypeError('the bundles must be a list, such as [{"CPU": 1}] * 4')
    return [(dict(each.resources), each.selector) if isinstance(each, Bundle) else (dict(each), "") for each in bundles]


class PlacementGroup:
    """Bundles that are reserved all together or not at all. It can be passed to tasks.

    Entering its `with` waits until it is ready, and leaving removes the group if `outcome` is "CREATED".
    """

    def __init__(self, id: str, client: _native.Client | None = None, outcome: Outcome | None = None) -> None:
        self.id = id
        self.outcome = outcome
        """What `Executor.placement_group` did, or `None` if this object did not come from that call."""
        self._given_client = client

    @property
    def _client(self) -> _native.Client:
        if not self._given_client:
            self._given_client = session_for(lambda session: session.client.group(self.id, "", 0)).client
        return self._given_client

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[object, ...]:
        return PlacementGroup, (self.id,)

    def __enter__(self) -> "PlacementGroup":
        try:
            self.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.outcome == "CREATED":
            self.remove()

    @property
    def name(self) -> str:
        return self._client.group(self.id, "", 0)["name"]

    @property
    def state(self) -> Literal["PENDING", "READY", "REPAIRING", "REMOVED"]:
        return self._client.group(self.id, "", 0)["state"]

    @property
    def waiting_reason(self) -> str | None:
        return self._client.group(self.id, "", 0)["waiting_reason"]

    @property
    def bundles(self) -> list[Bundle]:
        placed = self._client.group(self.id, "", 0)["bundles"]
        return [
            Bundle(amounts, "", node or None, host or None, tuple(gpus), removed)
            for amounts, node, host, gpus, removed in placed
        ]

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it became ready in time, and logs why it waits. Raises if it is removed."""
        deadline, told = time.monotonic() + (math.inf if timeout is None else timeout), None
        while True:
            group = self._client.group(self.id, "", max(0, min(_REASON_INTERVAL, deadline - time.monotonic())))
            if group["state"] == "REMOVED":
                raise Error(f"group removed: {self.id} is gone", "GroupRemoved")
            if group["state"] == "READY" or time.monotonic() >= deadline:
                return group["state"] == "READY"
            if group["waiting_reason"] != told:
                told = group["waiting_reason"]
                logger.warning("billet: %s: %s", group["name"] or self.id, told)

    def add_bundles(self, bundles: Bundles) -> None:
        """Adds all of the bundles to the group, or none. `wait` waits until they are placed."""
        self._client.add_bundles(self.id, native_bundles(bundles))

    def withdraw_bundles(self) -> None:
        """Takes back the added bundles that have not been placed."""
        self._client.withdraw_bundles(self.id)

    def remove_bundles(self, indexes: Iterable[int]) -> None:
        """Frees these bundles. The others keep their indexes, and run the tasks that were in these."""
        self._client.remove_bundles(self.id, list(indexes))

    def remove(self) -> None:
        """Ends its tasks and frees its resources."""
        self._client.remove_group(self.id)
