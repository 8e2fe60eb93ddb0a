"""Write an object's rules in llguidance's Lark. Their 64-bit parameter tracks the members so far, laid out as:

| required names written | other members written | a bit for each name that may come at any point |
  low bits                                         needed names first, then optional ones, for as many as fit
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce

from stopping.formats.layout import START, Member, Object

_PARAMETER_BITS = 64
# Each counted member is a step of right recursion, which slows every later mask. Only the walker enforces higher
# counts.
_MOST_COUNTED = 512
# Without a condition, llguidance refuses a rule that does not read its parameter, and loses that of a one-symbol rule.
_ALWAYS = "ge(_, 0)"
# A condition on the parameter, or one whose answer is known.
_Condition = str | bool


def object_rules(name: str, shape: Object, write: Callable[[Member], str]) -> Iterator[str]:
    """`write` gives the symbols of one member."""
    if shape.unordered or shape.least > len(shape.ordered) or (shape.undeclared and _needs_tracking(shape)):
        yield from _Tracked(name, shape, write).rules()
        return
    members = list(map(write, shape.ordered))
    if shape.undeclared:
        run = _run(list(map(write, shape.undeclared)))
        members = [*members[:-1], f'{members[-1]} ("," ws {run})?' if members else f"({run})?"]
    body = ' "," ws '.join(members)
    yield f'{name}: "{{" ws {body} "}}"'


def _needs_tracking(shape: Object) -> bool:
    return shape.most is not None or (shape.welcoming and bool(shape.ordered))


def _run(members: list[str]) -> str:
    """One or more members, as a loop. Ending a right recursion would cost the Earley parser a step for each member."""
    return f'({" | ".join(members)}) ("," ws ({" | ".join(members)}))*'


class _Tracked:
    """Writes the rules of an object that needs the parameter.

    `_m` rules start with any member, `_d` rules with a declared one, `_r` rules follow a member, and `_c` rules count
    one.
    """

    def __init__(self, name: str, shape: Object, write: Callable[[Member], str]) -> None:
        self._name, self._shape, self._write = name, shape, write
        self._needed = [member for member in shape.unordered if member.bit & shape.needed]
        self._optional = [member for member in shape.unordered if not member.bit & shape.needed]
        # Only the members that are not needed are counted.
        self._least = min(max(shape.least - shape.needed.bit_count(), 0), _MOST_COUNTED)
        most = None if shape.most is None else shape.most - shape.needed.bit_count()
        self._most = most if most is not None and most <= _MOST_COUNTED else None
        self._count_from = len(shape.ordered).bit_length()
        self._names_from = self._count_from + max(self._least, self._most or 0).bit_length()
        self._optional_from = min(self._names_from + len(self._needed), _PARAMETER_BITS)
        self._step, self._count = f"[0:{self._count_from}]", f"[{self._count_from}:{self._names_from}]"
        self._counts = self._names_from > self._count_from

    def rules(self) -> Iterator[str]:
        name, shape = self._name, self._shape
        room = self._below(self._most)
        in_order = not shape.ordered or f"eq({self._step}, {len(shape.ordered)})"
        complete = _all(in_order, _all_set(self._names_from, self._optional_from))
        closing = ('"}"', _all(complete, _not(self._below(self._least))))
        some_optional = _not(_all_set(self._optional_from, self._optional_from + len(self._optional)))
        some_declared = _any(_not(complete), _all(room, some_optional), self._has_untracked_needed())
        some_undeclared = _all(bool(shape.undeclared), room, shape.welcoming or in_order)

        declared = _alternatives(*self._declared(room))
        ways: list[tuple[str, _Condition]] = [(f"{name}_d::_", bool(declared))]
        if shape.undeclared:
            members = list(map(self._write, shape.undeclared))
            counted = self._most is not None or self._below(self._least)
            ways.append((f"({' | '.join(members)}) {name}_c::_", _all(some_undeclared, counted, self._counts)))
            ways.append((f"{name}_u {name}_e::_", _all(some_undeclared, _not(counted))))
            if self._most is None:
                yield f"{name}_u: {_run(members)}"
                yield f"{name}_e::_ : {_alternatives(closing, (_comma(f'{name}_d::_'), some_declared))}"
        if declared:
            yield f"{name}_d::_ : {declared}"
        if self._counts:
            yield f"{name}_c::_ : {name}_r::incr({self._count}) %if {_ALWAYS}"
        opening = ['"}"'] * shape.may_close(START)
        if first := _alternatives(*ways):
            opening.append(f"{name}_m::0x0")
            yield f"{name}_m::_ : {first}"
            more = _comma(f"{name}_m::_"), _any(some_declared, some_undeclared)
            yield f"{name}_r::_ : {_alternatives(closing, more)}"
        yield f'{name}: "{{" ws ({" | ".join(opening)})'

    def _declared(self, room: _Condition) -> Iterator[tuple[str, _Condition]]:
        name = self._name
        for step, member in enumerate(self._shape.ordered):
            yield f"{self._write(member)} {name}_r::incr({self._step})", f"eq({self._step}, {step})"
        for bit, member in enumerate([*self._needed, *self._optional], self._names_from):
            needed, tracked = bool(member.bit & self._shape.needed), bit < _PARAMETER_BITS
            following = f"{name}_{'c' if self._counts and not needed else 'r'}::{f'set_bit({bit})' if tracked else '_'}"
            yield f"{self._write(member)} {following}", _all(not tracked or f"bit_clear({bit})", needed or room)

    def _below(self, count: int | None) -> _Condition:
        return count is None or (count > 0 and f"lt({self._count}, {count})")

    def _has_untracked_needed(self) -> bool:
        return self._names_from + len(self._needed) > _PARAMETER_BITS


def _comma(rule: str) -> str:
    return f'"," ws {rule}'


def _alternatives(*ways: tuple[str, _Condition]) -> str:
    return " | ".join(f"{body} %if {_ALWAYS if holds is True else holds}" for body, holds in ways if holds)


def _all_set(start: int, end: int) -> _Condition:
    """The condition that bits `start:end` are all set. False if some of those names have no bit in the parameter."""
    return start == end or (end <= _PARAMETER_BITS and f"is_ones([{start}:{end}])")


def _not(condition: _Condition) -> _Condition:
    return not condition if isinstance(condition, bool) else f"not({condition})"


def _all(*conditions: _Condition) -> _Condition:
    open_ones = [condition for condition in conditions if isinstance(condition, str)]
    return False not in conditions and (not open_ones or reduce("and({}, {})".format, open_ones))


def _any(*conditions: _Condition) -> _Condition:
    open_ones = [condition for condition in conditions if isinstance(condition, str)]
    return True in conditions or (bool(open_ones) and reduce("or({}, {})".format, open_ones))
