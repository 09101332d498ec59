"""Views of memory that Python does not own. Importing `ctypes` takes milliseconds, so this is imported on first use."""

import ctypes
import sys

# One type serves every size, since ctypes takes long to make a type.
_Memory = ctypes.c_char * (sys.maxsize >> 8)


def views(owner: object, address: int, ranges: list[tuple[int, int]]) -> list[memoryview]:
    """Returns writable views of ranges of the memory at this address. They keep its owner alive."""
    memory = _Memory.from_address(address)
    vars(memory)["owner"] = owner
    whole = memoryview(memory).cast("B")
    return [whole[start:end] for start, end in ranges]
