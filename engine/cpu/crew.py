"""The thread pool of the CPU kernels, with work stealing.

Every thread runs the whole step, which is a fixed series of *phases*, each made of independent items. A thread first
takes items from its own range of the phase, which keeps its reads sequential, and then steals from the others' ranges.

The front end and its callers preempt these threads several times a step. To keep that from stalling the others, a
thread computes an item in its own scratch and only then *commits* it, and a thread that has waited too long for an item
computes it again. The first to commit wins. The loser may have read stale data, but it writes nothing.

    cursors  [phase][thread]  a cache line each: how many items have been taken from that thread's range
    marks    [item]           2 * phase while the item is being committed, and one more once it is
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from engine.cpu.compiler import kernel
from engine.cpu.host import X86
from engine.cpu.vectors import I32, Pointer, at, call, instruction

# How many int32 fit in one cache line.
LINE = 16
# How long to wait for another thread's item, which takes longer with more rows. A spin is some tens of nanoseconds.
SPINS, SPINS_A_ROW = 1000, 50


class Turn(NamedTuple):
    """One thread's handle on the current phase. Each kernel takes one, and returns the next phase's."""

    cursors: Pointer
    marks: Pointer
    # Counted from 1.
    phase: int
    thread: int
    threads: int
    # How many spins to wait for another thread's item before computing it again.
    patience: int


@instruction(types.int32, None, types.int32)
def _fetch_add(builder: Any, pointer: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", pointer, amount, "acq_rel")


@instruction(types.int32, None, types.int32)
def _fetch_max(builder: Any, pointer: Any, value: Any) -> Any:
    return builder.atomic_rmw("max", pointer, value, "acq_rel")


@instruction(types.void, None, types.int32)
def _write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store_atomic(value, pointer, "release", 4)


@instruction(types.int32, None)
def _read(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "acquire", 4)


@instruction(types.void)
def _pause(builder: Any) -> None:
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.int32)
def _yield_core(builder: Any) -> Any:
    return call(builder, "sched_yield", I32)


@kernel
def claim(turn: Turn, items: int) -> int:
    """An item to work on, or -1 once all have been committed."""
    for offset in range(turn.threads):
        owner = (turn.thread + offset) % turn.threads
        start, end = items * owner // turn.threads, items * (owner + 1) // turn.threads
        taken = at(turn.cursors, owner * LINE)
        if start + _read(taken) < end:
            item: int = start + _fetch_add(taken, 1)
            if item < end:
                return item
    for item in range(items):
        mark, spins = at(turn.marks, item), 0
        while _read(mark) <= 2 * turn.phase:
            spins += 1
            if spins < turn.patience:
                _pause()
            elif _read(mark) < 2 * turn.phase:
                return item
            else:
                _yield_core()
    return -1


@kernel
def begin_commit(turn: Turn, item: int) -> bool:
    """Whether this thread is the one to write the item's result. If so, it must then call `end_commit`."""
    return bool(_fetch_max(at(turn.marks, item), 2 * turn.phase) < 2 * turn.phase)


@kernel
def end_commit(turn: Turn, item: int) -> None:
    _write(at(turn.marks, item), 2 * turn.phase + 1)


@kernel
def next_phase(turn: Turn) -> Turn:
    cursors = at(turn.cursors, turn.threads * LINE)
    return Turn(cursors, turn.marks, turn.phase + 1, turn.thread, turn.threads, turn.patience)


@kernel
def first_phase(board: NDArray[np.int32], phases: int, thread: int, threads: int, rows: int) -> Turn:
    patience = SPINS + SPINS_A_ROW * rows
    return Turn(at(board, 0), at(board, phases * threads * LINE), int(np.int64(1)), thread, threads, patience)


class Crew:
    """Threads that sleep between steps. They live as long as the process."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._jobs: list[queue.SimpleQueue[Callable[[int], None]]] = [queue.SimpleQueue() for _ in range(1, threads)]
        for thread, jobs in enumerate(self._jobs, start=1):
            threading.Thread(target=_work, args=(thread, jobs), name=f"kernel-{thread}", daemon=True).start()

    def board(self, phases: int, most_items: int) -> NDArray[np.int32]:
        """Allocate a step's cursors and marks. Each step has its own, so a late thread sees its step as finished."""
        return np.zeros(phases * self.threads * LINE + most_items, np.int32)

    def run(self, step: Callable[[int], None]) -> None:
        """Call `step(thread)` on every thread.

        Returns when this thread's call does: the others may still be in theirs.
        """
        for jobs in self._jobs:
            jobs.put(step)
        step(0)


def _work(thread: int, jobs: queue.SimpleQueue[Callable[[int], None]]) -> None:
    while True:
        jobs.get()(thread)
