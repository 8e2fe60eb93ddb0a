"""What writing one chat's prompt may cost. Some templates take time or space by the square of the messages.

The allowance is the thread's, since the template's own code is what spends it. The server's probes have none.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from service.threads import stop_if_abandoned

Item = TypeVar("Item")

# A thread's CPU time takes a system call to read, and the clock does not.
_SECONDS_BETWEEN_CHECKS = 0.005


class TooCostly(Exception):
    """The message goes on from the name of the chat's messages."""


@dataclass(slots=True)
class _Allowance:
    seconds: float
    characters: float
    began: float = 0
    next_check: float = 0


_NONE = _Allowance(math.inf, math.inf, next_check=math.inf)
_current = ContextVar("allowance", default=_NONE)


@contextmanager
def allowing(seconds: float, characters: int) -> Iterator[None]:
    """`seconds` of CPU time are for all that is done inside, and `characters` for each text that is made."""
    before = _current.set(_Allowance(seconds, characters, time.thread_time()))
    try:
        yield
    finally:
        _current.reset(before)


def check_time() -> None:
    """Raises `TooCostly`, or `trio.Cancelled` if the caller has left."""
    allowance = _current.get()
    if (now := time.monotonic()) < allowance.next_check:
        return
    allowance.next_check = now + _SECONDS_BETWEEN_CHECKS
    stop_if_abandoned()
    if time.thread_time() - allowance.began >= allowance.seconds:
        cause = f"the model's chat template needs over {allowance.seconds:g} s of CPU time for this chat"
        raise TooCostly(f": {cause}: send fewer messages, calls or tools")


def timed(items: Iterable[Item]) -> Iterator[Item]:
    allowance = _current.get()
    for item in items:
        # The inner loops of a template come here millions of times.
        if time.monotonic() >= allowance.next_check:
            check_time()
        yield item


def check_size(characters: int) -> None:
    """Raises `TooCostly`."""
    if characters > (most := _current.get().characters):
        cause = f"the prompt comes to over {most} characters, with the marks that keep its text from becoming tokens"
        raise TooCostly(f": {cause}: shorten the chat")
