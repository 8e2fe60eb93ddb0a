"""A queued call's record in admission control, from when its prompt's length is known."""

from __future__ import annotations

from dataclasses import dataclass

from actors.link import Lease
from service.calls.call import Call


@dataclass(eq=False, slots=True)
class Ticket:
    call: Call
    tokens: int
    budget: int | None
    # When it joined the queue. A later choice of a request does so when the one before has its first token.
    since: float
    # The seconds to its first token, if they were predicted.
    predicted: float | None = None
    # Set when the call has its first token.
    lease: Lease | None = None
