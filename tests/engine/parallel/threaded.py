"""Ranks as threads of one process, which is enough to check what each of them holds and computes."""

import threading
from concurrent.futures import ThreadPoolExecutor

from engine.ranks import Ranks


class _Thread(Ranks):
    def __init__(self, rank, size, board, barrier, turn):
        self.rank, self.size, self._board, self._barrier, self._turn = rank, size, board, barrier, turn

    def gather(self, value):
        self._board[self.rank] = value
        self._wait()
        values = list(self._board)
        self._wait()
        return values

    def sum(self, tensor):
        return tensor.copy_(sum(self.gather(tensor.clone())))

    def _wait(self):
        self._turn.release()
        try:
            self._barrier.wait()
        finally:
            self._turn.acquire()


def on_ranks(size, work):
    """What `work(ranks)` gives on each. One runs at a time, since loading a model changes torch's globals."""
    board, barrier, turn = [None] * size, threading.Barrier(size, timeout=120), threading.Lock()

    def run(rank):
        with turn:
            try:
                return work(_Thread(rank, size, board, barrier, turn))
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError | None):
            raise future.exception()
    return [future.result() for future in futures]
