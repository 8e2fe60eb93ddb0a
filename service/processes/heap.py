"""How much memory the C library has handed out, which is the only way to see what llguidance holds."""

from __future__ import annotations

import ctypes

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS)


def heap_bytes() -> int:
    """Unlike the resident size, it goes down again. It is 0 with any C library but glibc 2.33 or later."""
    if (read := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    read.restype = _Mallinfo
    heap = read()
    return int(heap.hblkhd + heap.uordblks)
