"""A regex as a DFA over classes of characters, with each state's distance from a match."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass, replace

import numpy as np

from stopping.formats.limits import MAX_LENGTH_TABLE, MAX_STATES, TooComplex
from stopping.formats.memo import Memo
from stopping.formats.regexes import ANY_CHARACTER, NOTHING, RegexTable, SharedRegex
from stopping.regex.characters import Ranges, union

DEAD, START = 0, 1
FAR = 1 << 30


@dataclass(frozen=True, eq=False)
class Automaton:
    """A DFA. The characters from `cuts[i]` up to the next cut are of class `class_from[i]`."""

    cuts: tuple[int, ...]
    class_from: tuple[int, ...]
    classes: tuple[Ranges, ...]
    moves: tuple[array[int], ...]
    # distances[need * states + state]: the length of the shortest text of at least `need` characters that leads from
    # `state` to a match, or `FAR` if there is none.
    distances: array[int]

    def class_of(self, code: int) -> int:
        return self.class_from[bisect_right(self.cuts, code) - 1]

    def distance(self, state: int, need: int = 0) -> int:
        return self.distances[need * len(self.moves) + state]

    def matches(self, text: str) -> bool:
        state = START
        for character in text:
            state = self.moves[state][self.class_of(ord(character))]
        return self.distance(state) == 0


def _bytes_held(automaton: Automaton) -> int:
    return len(automaton.moves) * (100 + 2 * len(automaton.classes)) + 100 * len(automaton.cuts)


# Automata shared between formats, each with the number of steps that it took to build.
_SHARED: Memo[tuple[Automaton, int]] = Memo(lambda made: _bytes_held(made[0]), 16 * 2**20)
_TOO_MANY_STATES = "a pattern needs too many states: lower its counts, or bound a length with maxLength"


def determinize(regexes: RegexTable, regex: int, least: int = 0) -> Automaton:
    """The automaton of `regex`, with distances for texts of at least `least` characters."""
    if shared := regexes.origins.get(regex):
        automaton, steps = _SHARED.get(shared.key, lambda: _explore_apart(shared))
        regexes.spend(steps, once_for=regex)
    else:
        automaton = _explore(regexes, regex)
    if len(automaton.moves) * least > MAX_LENGTH_TABLE:
        raise TooComplex(_TOO_MANY_STATES)
    return replace(automaton, distances=_longer_distances(automaton, least)) if least else automaton


def _explore_apart(shared: SharedRegex) -> tuple[Automaton, int]:
    regexes = RegexTable()
    return _explore(regexes, regexes.adopt(shared)), regexes.steps


def _explore(regexes: RegexTable, regex: int) -> Automaton:
    cuts, class_from, signatures = _partition(regexes, regex)
    order, numbers = [NOTHING, regex], {regex: START, NOTHING: DEAD}
    groups: dict[frozenset[int], list[frozenset[int]]] = {}
    moves = []
    for state in order:
        tested = regexes.tested[state]
        if tested not in groups:
            groups[tested] = [signature & tested for signature in signatures]
        targets = {}
        for inside in dict.fromkeys(groups[tested]):
            derived = regexes.derive(state, inside)
            targets[inside] = numbers.setdefault(derived, len(order))
            if targets[inside] == len(order):
                order.append(derived)
        if len(order) > MAX_STATES or len(order) * len(signatures) > MAX_LENGTH_TABLE:
            raise TooComplex(_TOO_MANY_STATES)
        # Class 0 is the surrogates, which even a complement must not let through.
        moves.append(array("H", [DEAD, *map(targets.__getitem__, groups[tested][1:])]))
    runs: list[list[tuple[int, int]]] = [[] for _ in signatures]
    for low, end, number in zip(cuts, [*cuts[1:], 0x110000], class_from, strict=True):
        runs[number].append((low, end - 1))
    distances = _distances(moves, [regexes.nullable[state] for state in order])
    return Automaton(cuts, class_from, tuple(map(union, runs)), tuple(moves), distances)


def _partition(regexes: RegexTable, regex: int) -> tuple[tuple[int, ...], tuple[int, ...], list[frozenset[int]]]:
    """Split the characters into classes that no set within `regex` tells apart."""
    toggles: defaultdict[int, set[int]] = defaultdict(set)
    for part in regexes.reachable(regex) | {ANY_CHARACTER}:
        for low, high in regexes.nodes[part].ranges:
            toggles[low].add(part)
            toggles[high + 1].add(part)
    cuts = tuple(sorted(toggles))[:-1]
    inside: frozenset[int] = frozenset()
    numbers, class_from = {inside: 0}, []
    for cut in cuts:
        inside ^= toggles[cut]
        class_from.append(numbers.setdefault(inside, len(numbers)))
    return cuts, tuple(class_from), list(numbers)


def _distances(moves: list[array[int]], accepting: list[bool]) -> array[int]:
    sources: list[list[int]] = [[] for _ in moves]
    for state, row in enumerate(moves):
        for target in set(row):
            sources[target].append(state)
    distances = array("i", [0 if accepts else FAR for accepts in accepting])
    todo = deque(state for state, accepts in enumerate(accepting) if accepts)
    while todo:
        target = todo.popleft()
        for state in sources[target]:
            if distances[state] == FAR:
                distances[state] = distances[target] + 1
                todo.append(state)
    return distances


def _longer_distances(automaton: Automaton, least: int) -> array[int]:
    distances = automaton.distances[:]
    table, layer = np.array(automaton.moves), np.array(distances, np.intc)
    for _ in range(least):
        layer = np.minimum(layer[table].min(axis=1) + 1, FAR).astype(np.intc)
        distances.frombytes(layer.tobytes())
    return distances
