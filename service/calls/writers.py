"""When streams are written to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from itertools import islice

WRITERS_A_TURN, WRITE_DELAY = 16, 0.001


class Writers:
    """Wakes streams' writers a moment late, and only a few in each turn of the event loop.

    A write costs several times what judging a token does. Woken all at once, they would keep the batcher waiting for
    its grants. This way grants go first, and a front end that cannot keep up joins tokens instead of slowing the model.
    """

    def __init__(self) -> None:
        self._due: dict[Callable[[], None], None] = {}

    def wake(self, writer: Callable[[], None]) -> None:
        if not self._due:
            asyncio.get_running_loop().call_later(WRITE_DELAY, self._wake_some)
        self._due[writer] = None

    def _wake_some(self) -> None:
        for writer in list(islice(self._due, WRITERS_A_TURN)):
            del self._due[writer]
            writer()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
