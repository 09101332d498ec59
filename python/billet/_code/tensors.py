"""PyTorch copies a tensor's memory into its pickle. This gives pickle that memory as a buffer, as NumPy does."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

from .._native import VALUE_BYTES


def reducers() -> dict[type, Callable[[Any], Any]]:
    """Returns nothing unless the program has imported PyTorch."""
    storage = getattr(sys.modules.get("torch.storage"), "TypedStorage", None)
    return {storage: _reduce} if storage else {}


def _reduce(typed: Any) -> Any:
    from .memory import views

    storage = typed._untyped_storage
    if storage.device.type != "cpu" or storage.nbytes() < VALUE_BYTES:
        return typed.__reduce__()
    (memory,) = views(storage, storage.data_ptr(), [(0, storage.nbytes())])
    return _rebuild, (pickle.PickleBuffer(memory), typed.dtype)


def _rebuild(memory: object, dtype: object) -> object:
    torch = __import__("torch")
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
