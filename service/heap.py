"""Measures and trims this process's memory, through the kernel and glibc's allocator."""

from __future__ import annotations

import ctypes

import psutil

_LIBC = ctypes.CDLL(None)
_M_MMAP_THRESHOLD, _MAPPED_FROM = -3, 1 << 20
_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS)


def allocated_bytes() -> int:
    """Bytes in use by malloc, which is the only way to see llguidance's. It is 0 without glibc 2.33 or later."""
    if (read := getattr(_LIBC, "mallinfo2", None)) is None:
        return 0
    read.restype = _Mallinfo
    heap = read()
    return int(heap.hblkhd + heap.uordblks)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def return_large_blocks_at_once() -> None:
    """Have glibc unmap large blocks when they are freed.

    By default it keeps blocks of up to 32 MiB in a heap for each thread, so the threads' peaks would add up.
    """
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)


def return_free_pages() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
