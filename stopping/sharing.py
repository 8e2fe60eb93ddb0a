"""A thread-safe cache for values that are costly to build and that many generations use, such as `n` choices."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

Value = TypeVar("Value")


class Shared(Generic[Value]):
    """Keeps a value while anything refers to it, and also the most recently used values up to `capacity`.

    The most recent value is always kept, whatever its size.
    """

    def __init__(self, size_of: Callable[[Value], int], capacity: int) -> None:
        self._size_of, self._room = size_of, capacity
        self._alive: WeakValueDictionary[Hashable, Value] = WeakValueDictionary()
        # By id, in order of last use.
        self._latest: dict[int, Value] = {}
        self._turns: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(
        self, key: Hashable, make: Callable[[], Value], still_serves: Callable[[Value], bool] = lambda _: True
    ) -> Value:
        """The value for `key`, built by `make` if it is missing or fails `still_serves`.

        Threads that ask for the same key wait for each other, so only the first builds it.
        """
        with self._lock:
            turn = self._turns.setdefault(key, threading.Lock())
        with turn:
            with self._lock:
                value = self._alive.get(key)
            if value is None or not still_serves(value):
                value = make()
            with self._lock:
                self._alive[key] = value
                self._keep(value)
        return value

    def _keep(self, value: Value) -> None:
        if self._latest.pop(id(value), None) is None:
            self._room -= self._size_of(value)
        self._latest[id(value)] = value
        while self._room < 0 and len(self._latest) > 1:
            self._room += self._size_of(self._latest.pop(next(iter(self._latest))))
