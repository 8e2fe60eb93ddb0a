"""The process's own memory, as the kernel and a container's limit see it."""

from __future__ import annotations

import ctypes

import psutil

_LIBC = ctypes.CDLL(None)
_M_MMAP_THRESHOLD, _MAPPED_FROM = -3, 1 << 20


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def return_large_blocks_at_once() -> None:
    """glibc would keep freed blocks of up to 32 MiB, in a heap for each thread, and so add up the threads' peaks."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)


def return_free_pages() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
