"""Actors in the Rust style.

An actor is an async function with an `Inbox`. Its state is local, so nobody else can touch it. Others reach it through
a `Handle`, and `with handle:` stands for Rust's drop: when the last handle closes, the actor reads what is left and its
`async for` ends. Supervision is the nursery that runs it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import trio

Message = TypeVar("Message")
Sent = TypeVar("Sent", contravariant=True)
Answer = TypeVar("Answer")


class Full(Exception):
    """The inbox has no room. The message was not sent."""


class Closed(Exception):
    """The actor has ended. The message was not sent."""


class Died(Exception):
    """The message was sent, but the actor ended without replying."""


class Reply(Generic[Answer]):
    """The way back to whoever asked. It travels inside the message."""

    def __init__(self) -> None:
        self._settled = trio.Event()
        self._answer: tuple[Answer] | None = None

    def send(self, answer: Answer) -> None:
        """Never blocks, and does no harm if the asker has given up."""
        self._answer = (answer,)
        self._settled.set()


class Handle(Generic[Sent]):
    def __init__(self, channel: trio.MemorySendChannel[Sent], unanswered: set[Reply[Any]]) -> None:
        self._channel, self._unanswered = channel, unanswered

    async def tell(self, message: Sent) -> None:
        """Wait for room, and send. If this is cancelled, the message was not sent."""
        try:
            await self._channel.send(message)
        except trio.BrokenResourceError:
            raise Closed from None

    def try_tell(self, message: Sent) -> None:
        try:
            self._channel.send_nowait(message)
        except trio.WouldBlock:
            raise Full from None
        except trio.BrokenResourceError:
            raise Closed from None

    async def ask(self, question: Callable[[Reply[Answer]], Sent]) -> Answer:
        """Send `question(reply)` and wait for the answer. If this is cancelled, the actor may still act on it."""
        reply: Reply[Answer] = Reply()
        self._unanswered.add(reply)
        try:
            await self.tell(question(reply))
            await reply._settled.wait()
        finally:
            self._unanswered.discard(reply)
        if reply._answer is None:
            raise Died
        return reply._answer[0]

    def clone(self) -> Handle[Sent]:
        return Handle(self._channel.clone(), self._unanswered)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Inbox(Generic[Message]):
    """An actor holds its inbox with `with`, so that however it ends, nobody is left waiting for it."""

    def __init__(self, channel: trio.MemoryReceiveChannel[Message], unanswered: set[Reply[Any]]) -> None:
        self._channel, self._unanswered = channel, unanswered

    def __aiter__(self) -> trio.MemoryReceiveChannel[Message]:
        return self._channel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Closing a Trio receiver discards its buffer, with any questions in it.
        self._channel.close()
        for reply in self._unanswered:
            reply._settled.set()


def mailbox(capacity: int) -> tuple[Handle[Any], Inbox[Any]]:
    send, receive = trio.open_memory_channel[Any](capacity)
    unanswered: set[Reply[Any]] = set()
    return Handle(send, unanswered), Inbox(receive, unanswered)
