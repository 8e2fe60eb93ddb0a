"""How threads share one step.

Every thread runs the whole step, which is a fixed series of *phases*, each a number of independent items. A thread
takes items from its own stretch of the phase, so its reads stay in sequence, and then from the others' stretches. The
phase is over when its items are done, not when all threads have arrived: a thread that the system has put aside
delays nobody unless it holds an item.

The *board* has, for each phase, one cache line that counts finished items and one for each thread's stretch.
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

from engine.cpu.compiler import X86, kernel
from engine.cpu.vectors import I32, Pointer, at, call, instruction

LINE = 16
SPINS_BEFORE_YIELDING = 2000


class Turn(NamedTuple):
    """One thread's place in one phase."""

    board: Pointer
    thread: int
    threads: int


@instruction(types.int32, None, types.int32)
def _fetch_add(builder: Any, pointer: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", pointer, amount, "acq_rel")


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
    """An item that nobody else has, or -1."""
    for offset in range(turn.threads):
        owner = (turn.thread + offset) % turn.threads
        start, end = items * owner // turn.threads, items * (owner + 1) // turn.threads
        taken = at(turn.board, (1 + owner) * LINE)
        if start + _read(taken) < end:
            item: int = start + _fetch_add(taken, 1)
            if item < end:
                return item
    return -1


@kernel
def finish(turn: Turn, done: int, items: int) -> Turn:
    """Report `done` items, wait for the rest, and move to the next phase."""
    if done:
        _fetch_add(turn.board, done)
    spins = 0
    while _read(turn.board) < items:
        spins += 1
        if spins < SPINS_BEFORE_YIELDING:
            _pause()
        else:
            _yield_core()
    return Turn(at(turn.board, (1 + turn.threads) * LINE), turn.thread, turn.threads)


class Crew:
    """Threads that sleep between steps. They live as long as the process."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._jobs: list[queue.SimpleQueue[Callable[[int], None]]] = [queue.SimpleQueue() for _ in range(1, threads)]
        for thread, jobs in enumerate(self._jobs, start=1):
            threading.Thread(target=_work, args=(thread, jobs), name=f"kernel-{thread}", daemon=True).start()

    def board(self, phases: int) -> NDArray[np.int32]:
        """Each step gets its own, so a thread that comes late finds its step finished and touches nothing else."""
        return np.zeros(phases * (1 + self.threads) * LINE, np.int32)

    def run(self, step: Callable[[int], None]) -> None:
        for jobs in self._jobs:
            jobs.put(step)
        step(0)


def _work(thread: int, jobs: queue.SimpleQueue[Callable[[int], None]]) -> None:
    while True:
        jobs.get()(thread)
