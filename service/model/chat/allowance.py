"""Limits on the CPU time and text that rendering one chat may take. Some templates are quadratic in the messages.

The limits are in a context variable, so that the template's own loops can check them. The server's probes have none.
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

# Reading a thread's CPU time is a system call, so it is done only this often, going by the cheap monotonic clock.
_SECONDS_BETWEEN_CHECKS = 0.005


class TooCostly(Exception):
    """The message is the rest of a sentence that begins with the input field's name."""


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
    """Limit the whole block to `seconds` of CPU time, and each text that it renders to `characters`."""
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
    """Iterate over `items`, calling `check_time` now and then."""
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
