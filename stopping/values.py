"""Type checks on single values, for the library's callers. In the server, protobuf prevents most of these mistakes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from numbers import Real
from operator import index
from typing import Any

from stopping.errors import invalid


def are_ints(values: Iterable[object]) -> bool:
    """Whether all values are exactly `int`. This is many times as fast as checking each in a loop."""
    return set(map(type, values)) <= {int}


def check_count(field: str, value: Any) -> None:
    """Require a whole number, 0 or more. Whole floats and NumPy's and torch's integers pass, but a bool does not."""
    try:
        number: Any = value if isinstance(value, Real) else index(value)
        is_count = number >= 0 and number % 1 == 0
    except TypeError:
        is_count = False
    if not is_count or isinstance(value, bool):
        raise invalid(field, f" is {_shown(value)} but must be 0 or more, and whole")


def check_number(field: str, value: object) -> None:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise invalid(field, f" is {_shown(value)} but must be a number")


def check_switch(field: str, value: object) -> None:
    """Require a bool or None. A string is refused because even "false" would count as true."""
    if value not in (True, False, None):
        raise invalid(field, f" is {_shown(value)} but must be True or False")


def check_type(field: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise invalid(field, f" is {_shown(value)} but must be of type {kind.__name__}")


def check_texts(field: str, values: Collection[object]) -> None:
    if set(map(type, values)) <= {str}:
        return
    for position, value in enumerate(values):
        if not isinstance(value, str):
            check_type(f"{field}[{position}]", value, str)


def _shown(value: object, most: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= most else f"{text[:most]}..."
