"""How many cores and how much memory this process may use. In a container these are the cgroup's limits."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from engine.backend import CannotServe, gigabytes

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two hardware threads share one core's arithmetic, so a second one gains nothing.
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            # Rounded down, because a thread that is throttled in the middle of a step stalls all the others.
            limits.append(math.floor(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def free_memory(root: Path = ROOT) -> int:
    room = [psutil.virtual_memory().available]
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The page cache, which holds the checkpoint's files, counts as free because the kernel can reclaim it.
            held = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
            room.append(int(limit[0]) - sum(int(stat.get(kind, 0)) for kind in held))
    return max(0, min(room))


def require_memory(what: str, size: int, free: int, way_out: str) -> None:
    """Raise `CannotServe` if `size` exceeds `free`. `what` is a subject and verb, such as "the weights need"."""
    if size > free:
        raise CannotServe(f"too little memory: {what} {gigabytes(size)} but {gigabytes(free)} is free: {way_out}")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, any of which may hold a limit. Versions 1 and 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = (*line.split(":", 2), "", "")[:3]
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            # A mount that several controllers share may list them in another order, but each has a link to it.
            for mount in {controllers, controllers and controller}:
                yield from (root / "sys/fs/cgroup" / mount / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
