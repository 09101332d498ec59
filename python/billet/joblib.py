"""A joblib backend, so that scikit-learn and other users of joblib run on a cluster.

billet.joblib.register()
with joblib.parallel_config(backend="billet"):
    GridSearchCV(model, grid, n_jobs=-1).fit(X, y)
"""

import operator
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase, SequentialBackend

from ._connect import connect
from ._executor import Executor
from ._future import Future
from ._native import VALUE_BYTES

__all__ = ["register"]

# A longer list or dictionary is taken for data, and is not searched for arrays.
_SEARCHED_ITEMS = 32
_SEARCHED_DEPTH = 3


def register(executor: Executor | None = None) -> None:
    """Adds the backend "billet". Its calls run with the executor's options, or else on the cluster of `billet.connect()`."""
    joblib.register_parallel_backend("billet", partial(_Backend, _Default() if executor is None else lambda: executor))


class _Default:
    """Connects on first use, and keeps the connection so that workers stay warm between calls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executor: Executor | None = None

    def __call__(self) -> Executor:
        with self._lock:
            if self._executor is None or self._executor._session.refusal:
                self._executor = connect()
            return self._executor


def _size_of(value: Any) -> int:
    """The bytes of an array, a tensor, a sparse matrix or a frame, and 0 for anything else."""
    library = type(value).__module__.partition(".")[0]
    if library == "scipy" and hasattr(value, "nnz"):
        return int(value.nnz) * 8
    if library == "pandas" and isinstance(getattr(value, "size", None), int):
        return int(value.size) * 8
    size = getattr(value, "nbytes", 0) if library in ("numpy", "torch", "pyarrow") else 0
    return size if isinstance(size, int) else 0


def _run_batch(calls: list[tuple[Callable[..., object], tuple[object, ...], dict[str, object]]]) -> list[object]:
    # Each task has booked its CPUs, so a parallel call inside it runs in turn.
    with joblib.parallel_config(backend="sequential"):
        return [function(*args, **kwargs) for function, args, kwargs in calls]


class _SharedData:
    """Replaces large arguments with values, which travel to each node once however many calls have them."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        # An entry goes when its argument does, whose id may then be used again.
        self._values: dict[int, tuple[weakref.ref[Any], Future[Any]]] = {}

    def replace_in(self, argument: Any, depth: int) -> Any:
        if type(argument) not in (tuple, list, dict):
            return self._value_of(argument) if _size_of(argument) >= VALUE_BYTES else argument
        if depth == 0 or len(argument) > _SEARCHED_ITEMS:
            return argument
        items = list(argument.values() if type(argument) is dict else argument)
        replaced = [self.replace_in(item, depth - 1) for item in items]
        if all(map(operator.is_, items, replaced)):
            return argument
        return dict(zip(argument, replaced, strict=True)) if type(argument) is dict else type(argument)(replaced)

    def _value_of(self, argument: object) -> Future[Any]:
        key, values = id(argument), self._values
        if key not in values:
            values[key] = (weakref.ref(argument, lambda _: values.pop(key, None)), self._executor.put(argument))
        return values[key][1]

    def forget(self) -> None:
        self._values.clear()


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    # A task costs far less than joblib's default assumes, and small batches spread more evenly.
    MIN_IDEAL_BATCH_DURATION = 0.05

    def __init__(self, get_executor: Callable[[], Executor], **options: object) -> None:
        super().__init__(**options)
        self._get_executor = get_executor
        self._unfinished: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        # With 1, joblib would run the calls in this process.
        return max(2, self._get_executor()._max_workers + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **_: object) -> int:
        count = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self.parallel = parallel
        self._executor = self._get_executor().options(max_running=None if n_jobs == -1 else count)
        self._shared = _SharedData(self._executor)
        return count

    def stop_call(self) -> None:
        # The caller may change its arrays before the next call.
        self._shared.forget()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def submit(self, func: Any, callback: Callable[[object], None]) -> Future[Any]:
        replace_in = partial(self._shared.replace_in, depth=_SEARCHED_DEPTH)
        try:
            calls = [(function, replace_in(args), replace_in(kwargs)) for function, args, kwargs in func.items]
            future: Future[Any] = self._executor.submit(_run_batch, calls)
        except Exception as error:
            # joblib submits from callbacks too, where nobody would see the exception.
            future = Future()
            future.set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> object:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._unfinished):
            future.cancel()
