"""Work for callers that runs in threads, and stops when its caller has left."""

from __future__ import annotations

from contextlib import suppress

import trio


def stop_if_abandoned() -> None:
    """Long work calls this every few milliseconds. In a thread that nobody waits for, it raises `trio.Cancelled`."""
    # Outside a thread of Trio's there is nobody to leave.
    with suppress(RuntimeError):
        trio.from_thread.check_cancelled()
