"""The leader's connection to each other rank, which carries all but tensors. A message is plain data, in msgpack.

Collectives cannot tell a dead rank from a slow one, and would time out while the server is idle. So each end of a
connection sends a beat from a thread, and gives up on the other when it closes, says why it stops, or falls silent.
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

# Ends the process, from any thread, and takes the cause. The main thread may be stuck in a collective.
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
        """One message from each peer, by rank. Waits for as long as they all live."""
        return [self._peers[rank].inbox.get() for rank in sorted(self._peers)]

    def fail(self, cause: str) -> NoReturn:
        """This rank cannot go on, and so none can."""
        self._end(cause, f"rank {self._rank}: {cause}")

    def _end(self, cause: str, for_others: str) -> NoReturn:
        # Never released: the first cause is the true one.
        self._stopping.acquire()
        for peer in list(self._peers.values()):
            peer.send_if_free(msgpack.packb((_FAREWELL, for_others)))
        self._stop(cause)

    def _listen(self, rank: int, peer: _Peer) -> None:
        cause = self._read(rank, peer)
        self._end(cause, cause)

    def _read(self, rank: int, peer: _Peer) -> str:
        """Returns why the peer is lost."""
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
        """Waits a beat at a time, since `patience` may be lowered meanwhile."""
        since = time.monotonic()
        while not selector.select(BEAT_SECONDS):
            if time.monotonic() - since >= self.patience:
                return False
        return True


class _Peer:
    """A failure to send is left for the reading thread to find and to name."""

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
