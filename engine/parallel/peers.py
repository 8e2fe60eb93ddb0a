"""The TCP connections between the leader and each other rank. They carry everything but tensors, as msgpack.

They also detect a lost rank, which collectives cannot: a collective does not tell a dead rank from a slow one, and
would time out while the server is idle. So each end sends a heartbeat from a thread, and ends its process when the
other end closes, reports a failure, or goes silent.
"""

from __future__ import annotations

import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import msgpack

BEAT_SECONDS = 1
MOST_MESSAGE_BYTES = 1 << 28
_BEAT, _MESSAGE, _FAREWELL = range(3)

# Takes the cause, and ends the process. It must work from any thread, since the main one may be stuck in a collective.
Stop = Callable[[str], NoReturn]


class Peers:
    def __init__(self, rank: int, patience: float, stop: Stop) -> None:
        # How many seconds of silence end the group.
        self.patience = patience
        self._rank, self._stop, self._stopping = rank, stop, threading.Lock()
        self._peers: dict[int, _Peer] = {}

    def __contains__(self, rank: int) -> bool:
        return rank in self._peers

    def add(self, rank: int, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer = self._peers[rank] = _Peer(connection)
        threading.Thread(target=self._listen, args=(rank, peer), daemon=True).start()
        threading.Thread(target=peer.beat, daemon=True).start()

    def send(self, message: Any) -> None:
        """To every peer."""
        packed = msgpack.packb((_MESSAGE, message))
        for peer in self._peers.values():
            peer.send(packed)

    def receive(self) -> list[Any]:
        """One message from each peer, in order of rank. There is no timeout while they are all alive."""
        return [self._peers[rank].inbox.get() for rank in sorted(self._peers)]

    def fail(self, cause: str) -> NoReturn:
        """Tell the other ranks why this one cannot go on, and end the process."""
        self._end(cause, f"rank {self._rank}: {cause}")

    def _end(self, cause: str, for_others: str) -> NoReturn:
        # The lock is never released, so only the first cause is reported. Later ones are its consequences.
        self._stopping.acquire()
        for peer in list(self._peers.values()):
            peer.send_if_free(msgpack.packb((_FAREWELL, for_others)))
        self._stop(cause)

    def _listen(self, rank: int, peer: _Peer) -> None:
        cause = self._read(rank, peer)
        self._end(cause, cause)

    def _read(self, rank: int, peer: _Peer) -> str:
        """Queue the peer's messages until it is lost, and return why."""
        unpacker, selector = msgpack.Unpacker(max_buffer_size=MOST_MESSAGE_BYTES), selectors.DefaultSelector()
        selector.register(peer.connection, selectors.EVENT_READ)
        try:
            while self._hears(selector):
                if not (data := peer.connection.recv(1 << 16)):
                    return f"rank {rank} has exited"
                unpacker.feed(data)
                for kind, content in unpacker:
                    if kind == _FAREWELL:
                        return str(content)
                    if kind == _MESSAGE:
                        peer.inbox.put(content)
        except OSError:
            return f"rank {rank} has exited, or the link to it is broken"
        except (msgpack.UnpackException, ValueError, TypeError):
            return f"rank {rank} has sent something unreadable"
        return f"rank {rank} has been silent for {self.patience:g} s"

    def _hears(self, selector: selectors.BaseSelector) -> bool:
        """Whether data arrives in time. It waits one heartbeat at a time, since `patience` may be lowered meanwhile."""
        since = time.monotonic()
        while not selector.select(BEAT_SECONDS):
            if time.monotonic() - since >= self.patience:
                return False
        return True


class _Peer:
    """One connection. Errors in sending are ignored, because the reading thread will report the broken connection."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._sending = connection, threading.Lock()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send(self, packed: bytes) -> None:
        with self._sending, suppress(OSError):
            self.connection.sendall(packed)

    def send_if_free(self, packed: bytes) -> None:
        if self._sending.acquire(timeout=0.1):
            with suppress(OSError):
                self.connection.send(packed, socket.MSG_DONTWAIT)
            self._sending.release()

    def beat(self) -> None:
        while True:
            self.send(msgpack.packb((_BEAT, None)))
            time.sleep(BEAT_SECONDS)
