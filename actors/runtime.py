"""Mailboxes for actors: a bounded `Inbox` that one task reads, and `Handle`s that send to it.

An actor is an async function that loops over its inbox and keeps its state in local variables. `mailbox` makes the
pair. The request actor is the user of this module: the batcher reads its socket directly.

The actor holds its inbox in a `with` block. However it ends, senders then get `Closed` or `Died` instead of waiting for
ever. The actor's loop also ends once every handle has been closed and the inbox is empty.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import trio
from trio.lowlevel import (
    Abort,
    ParkingLot,
    Task,
    checkpoint,
    checkpoint_if_cancelled,
    current_task,
    reschedule,
    wait_task_rescheduled,
)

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
    """Carries an actor's answer back to `Handle.ask`. It travels inside the message."""

    def __init__(self) -> None:
        self._settled = trio.Event()
        self._answer: tuple[Answer] | None = None

    def send(self, answer: Answer) -> None:
        """Never blocks, and does no harm if the asker has given up."""
        self._answer = (answer,)
        self._settled.set()


class _Mailbox:
    """A bounded queue with one reader. Every token passes through one, and Trio's channel costs more."""

    __slots__ = ("capacity", "closed", "handles", "messages", "reader", "room", "unanswered")

    def __init__(self, capacity: int) -> None:
        self.capacity, self.handles, self.closed = capacity, 0, False
        self.messages: deque[Any] = deque()
        # The actor's task while it waits for a message, and the senders that wait for room.
        self.reader: Task | None = None
        self.room = ParkingLot()
        self.unanswered: set[Reply[Any]] = set()

    def wake_reader(self) -> None:
        if reader := self.reader:
            self.reader = None
            reschedule(reader)

    def stop_waiting(self, _: object) -> Abort:
        self.reader = None
        return Abort.SUCCEEDED


class Handle(Generic[Sent]):
    """The sending side of a mailbox."""

    def __init__(self, box: _Mailbox) -> None:
        self._box, self._closed = box, False
        box.handles += 1

    async def tell(self, message: Sent) -> None:
        """Wait for room, and send. Raises `Closed`. If this is cancelled, the message was not sent."""
        await checkpoint()
        while len(self._box.messages) >= self._box.capacity:
            await self._box.room.park()
        self.try_tell(message)

    def try_tell(self, message: Sent) -> None:
        """Send without waiting. Raises `Full` or `Closed`."""
        box = self._box
        if self._closed:
            raise trio.ClosedResourceError
        if box.closed:
            raise Closed
        if len(box.messages) >= box.capacity:
            raise Full
        box.messages.append(message)
        box.wake_reader()

    async def ask(self, question: Callable[[Reply[Answer]], Sent]) -> Answer:
        """Send `question(reply)` and wait for the answer. Raises `Closed` or `Died`.

        If this is cancelled, the actor may still act on the message.
        """
        reply: Reply[Answer] = Reply()
        self._box.unanswered.add(reply)
        try:
            await self.tell(question(reply))
            await reply._settled.wait()
        finally:
            self._box.unanswered.discard(reply)
        if reply._answer is None:
            raise Died
        return reply._answer[0]

    def clone(self) -> Handle[Sent]:
        return Handle(self._box)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._box.handles -= 1
            if not self._box.handles:
                self._box.wake_reader()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Inbox(Generic[Message]):
    """The reading side of a mailbox. Leaving its `with` block drops unread messages and wakes every waiting sender."""

    def __init__(self, box: _Mailbox) -> None:
        self._box = box

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        """May be cancelled with nothing lost. Other tasks get a turn only when there is no message to read."""
        box = self._box
        if box.messages or not box.handles:
            await checkpoint_if_cancelled()
        else:
            box.reader = current_task()
            await wait_task_rescheduled(box.stop_waiting)
        if not box.messages:
            raise StopAsyncIteration
        if len(box.messages) == box.capacity:
            box.room.unpark_all()
        message: Message = box.messages.popleft()
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        box = self._box
        box.closed = True
        box.messages.clear()
        box.room.unpark_all()
        for reply in box.unanswered:
            reply._settled.set()


def mailbox(capacity: int) -> tuple[Handle[Any], Inbox[Any]]:
    box = _Mailbox(capacity)
    return Handle(box), Inbox(box)
