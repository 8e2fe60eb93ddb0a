"""Keeps the ranks in step. Only the leader (rank 0) schedules and samples, and the others repeat its back-end calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from engine.backend import Backend, Chunk, Floats
from engine.choosing import Chooser, SamplingResult, SamplingTask, choose_on_host
from engine.parallel.group import Group

_MEASURE, _ALLOCATE, _STEP, _SERVE = range(4)


class Leader:
    """The `Backend` that the engine sees. It wraps rank 0's own, and broadcasts each call to the other ranks."""

    def __init__(self, own: Backend, group: Group) -> None:
        self._own, self._group = own, group
        self._chooser = own if isinstance(own, Chooser) else None
        self.name, self.device, self.capabilities, self.sizing = own.name, own.device, own.capabilities, own.sizing
        self.compiles_on_first_step, self.vocabulary_size = own.compiles_on_first_step, own.vocabulary_size
        self.context, self.cache_bytes_per_token, self.state_bytes = (
            own.context,
            own.cache_bytes_per_token,
            own.state_bytes,
        )
        group.all_agree(True)

    def free_memory(self) -> int:
        self._group.peers.send([_MEASURE])
        return _least_free(self._own, self._group)

    def allocate(self, blocks: int, states: int = 0) -> None:
        self._group.peers.send([_ALLOCATE, blocks, states])
        self._own.allocate(blocks, states)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        self._announce(chunks)
        return self._own.forward(chunks)

    def choose(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        if not self._chooser:
            return choose_on_host(self.forward(chunks), tasks)
        self._announce(chunks)
        return self._chooser.choose(chunks, tasks)

    def begin_serving(self) -> None:
        self._group.peers.send([_SERVE])

    def _announce(self, chunks: Sequence[Chunk]) -> None:
        rows = [(list(c.tokens), c.start, list(c.blocks), c.wanted, c.state, list(c.saves)) for c in chunks]
        self._group.peers.send([_STEP, *rows])


def follow(own: Backend, group: Group, on_serving: Callable[[], None]) -> NoReturn:
    """The main loop of every rank but the leader: repeat the leader's calls until the process ends."""
    # A barrier, so that free memory is measured only after every rank has loaded its weights.
    group.all_agree(True)
    while True:
        kind, *rest = group.peers.receive()[0]
        if kind == _STEP:
            _step(own, rest)
        elif kind == _MEASURE:
            _least_free(own, group)
        elif kind == _ALLOCATE:
            own.allocate(*rest)
        else:
            on_serving()


def _step(own: Backend, rows: list[Any]) -> None:
    if run := getattr(own, "follow", None):
        # The rows that want logits decide which graph is replayed, and all ranks must replay the same one.
        run([Chunk(*row) for row in rows])
    else:
        own.forward([Chunk(tokens, start, blocks, 0, *states) for tokens, start, blocks, _, *states in rows])


def _least_free(own: Backend, group: Group) -> int:
    return int(min(group.gather(own.free_memory() // (group.sharing_memory if own.device == "cpu" else 1))))
