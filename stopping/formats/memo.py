"""A cache, bounded by memory, for what many formats have in common, such as the automaton of a date."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """An LRU cache bounded by total size. `lru_cache` counts entries, and these differ in size up to 10,000 times."""

    def __init__(self, size_of: Callable[[Value], int], capacity: int) -> None:
        self._size_of, self._room = size_of, capacity
        # In order of last use.
        self._values: dict[Hashable, Value] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._values:
                self._values[key] = value = self._values.pop(key)
                return value
        value = make()
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._room -= self._size_of(value)
            while self._room < 0:
                self._room += self._size_of(self._values.pop(next(iter(self._values))))
        return value
