"""Write a layout or a regex as a Lark grammar for llguidance.

The grammar accepts every text that the walker does. It accepts more only where a rule needs more state than a grammar
has: unique items, marks and clauses (see `layout`), and an object's names beyond those that `object_rules` has bits
for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from stopping.formats.automaton import FAR
from stopping.formats.layout import ROOT, Array, Layout, Member, Object, Option
from stopping.formats.limits import MAX_WHITE_SPACE
from stopping.formats.object_rules import object_rules
from stopping.formats.regexes import ANY_CHARACTER, ANYTHING, RegexTable
from stopping.formats.scalars import Literals, Text
from stopping.formats.spelling import SHORT_ESCAPES, UNESCAPED
from stopping.regex.characters import Ranges, intersect


def regex_grammar(regexes: RegexTable, regex: int) -> str:
    writer = _Terminals(regexes)
    return "\n".join([f"start: {writer.name(regex, None)}", *writer.lines])


def json_grammar(regexes: RegexTable, layout: Layout, embedded: bool = False) -> str:
    """The grammar of a layout. An `embedded` document may be followed by any text."""
    return _Rules(regexes, layout).write(embedded)


class _Rules:
    def __init__(self, regexes: RegexTable, layout: Layout) -> None:
        self._layout, self._terminals = layout, _Terminals(regexes)
        self._used: list[int] = []
        self._seen: set[int] = set()
        self._values: dict[tuple[int, ...], str] = {}

    def write(self, embedded: bool) -> str:
        # White space is an explicit terminal, allowed once between two JSON tokens. An `%ignore` terminal could repeat
        # without limit.
        lines = [f"start: ws {self._value((Option(ROOT),))}", "ws: WS?", rf"WS: /[ \t\r\n]{{1,{MAX_WHITE_SPACE}}}/"]
        if embedded:
            lines[0] += " REST?\nREST: /(?s:.+)/"
        lines.append('colon: ws ":" ws')
        for index in self._used:
            match self._layout.shapes[index]:
                case Literals(words):
                    lines.append(f"S{index}: /{'|'.join(_escaped(word.decode()) for word in words)}/")
                case Text() as text:
                    lines.append(f"S{index}: {self._text(text)}")
                case Array() as array:
                    lines += self._array(f"s{index}", array)
                case Object() as shape:
                    lines += object_rules(f"s{index}", shape, self._member)
        values = [f"{name}: {' | '.join(map(self._shape, shapes))}" for shapes, name in self._values.items()]
        return "\n".join([*lines, *values, *self._terminals.lines])

    def _shape(self, index: int) -> str:
        if index not in self._seen:
            self._seen.add(index)
            self._used.append(index)
        return f"s{index}" if isinstance(self._layout.shapes[index], Array | Object) else f"S{index}"

    def _value(self, options: tuple[Option, ...]) -> str:
        """The rule for a value. The first option covers the others' values, but not their objects' key orders."""
        first, *others = (self._layout.values[option.value] for option in options)
        containers = [s for value in others for s in value if isinstance(self._layout.shapes[s], Array | Object)]
        shapes = tuple(dict.fromkeys([*first, *containers]))
        names = list(map(self._shape, shapes))
        return names[0] if len(names) == 1 else self._values.setdefault(shapes, f"v{len(self._values)}")

    def _member(self, member: Member) -> str:
        return f"{self._shape(member.key)} colon {self._value(member.options)} ws"

    def _text(self, text: Text) -> str:
        parts = [self._terminals.name(text.regex, text.escapable)] if text.regex != ANYTHING else []
        bounded = text.most < FAR - 1
        if text.least or bounded or not parts:
            character = self._terminals.name(ANY_CHARACTER, text.escapable)
            parts.append(_repeated(character, text.least, text.most if bounded else None))
        return parts[0] if text.escapable is None else rf'"\"" ({" & ".join(parts)}) "\""'

    def _array(self, name: str, array: Array) -> Iterator[str]:
        yield f'{name}: "[" ws {name}_0 "]"'
        for position in range(max(len(array.items) - 1, 1) + 1):
            item, comma = array.item(position), '"," ws ' if position else ""
            if not item:
                yield f'{name}_{position}: ""'
                return
            if position >= max(len(array.items) - 1, 1):
                most = None if array.most is None else array.most - position
                body = _repeated(f"({comma}{self._value(item)} ws)", max(array.least - position, 0), most)
            else:
                body = f"({comma}{self._value(item)} ws {name}_{position + 1}){'?' * (position >= array.least)}"
            yield f"{name}_{position}: {body}"


class _Terminals:
    """One terminal for each regex and way of escaping, so that shared parts are written once."""

    def __init__(self, regexes: RegexTable) -> None:
        self.lines: list[str] = []
        self._regexes = regexes
        self._names: dict[Ranges | None, dict[int, str]] = {}

    def name(self, root: int, escapable: Ranges | None) -> str:
        names = self._names.setdefault(escapable, {})
        nodes, new = self._regexes.nodes, (self._regexes.reachable(root) | {ANY_CHARACTER}) - names.keys()
        # A sequence is a chain of regexes. It is written flat, or llguidance would recurse once for each character.
        uses = Counter(part for regex in new for part in nodes[regex].parts)
        tails = {nodes[regex].parts[1] for regex in new if nodes[regex].kind == "then"}
        inline = {regex for regex in tails & new if nodes[regex].kind == "then" and uses[regex] == 1}
        for regex in sorted(new - inline):
            kind, parts, ranges, least, most = nodes[regex]
            while kind == "then" and parts[-1] in inline:
                parts = parts[:-1] + nodes[parts[-1]].parts
            match kind:
                case "empty":
                    body = '""'
                case "set":
                    body = f"/{_class(ranges) if escapable is None else _json_character(ranges, escapable)}/"
                case "repeat":
                    body = _repeated(names[parts[0]], least, most)
                case "not":
                    # llguidance's complement is over bytes, and would let broken characters through.
                    body = f"{names[ANY_CHARACTER]}* & ~{names[parts[0]]}"
                case _:
                    body = {"then": " ", "either": " | ", "both": " & "}[kind].join(names[part] for part in parts)
            names[regex] = f"T{len(self.lines)}"
            self.lines.append(f"{names[regex]}: {body}")
        return names[root]


def _repeated(part: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return f"{part}*" if (least, most) == (0, None) else f"{part}{{{least},{'' if most is None else most}}}"


def _escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _class(ranges: Ranges) -> str:
    return "[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges) + "]"


@lru_cache(maxsize=1024)
def _json_character(ranges: Ranges, escapable: Ranges) -> str:
    ways = [_class(raw)] if (raw := intersect(ranges, UNESCAPED)) else []
    letters = "".join(letter for code, letter in SHORT_ESCAPES.items() if intersect(ranges, ((code, code),)))
    if letters:
        ways.append(rf"\x5c[{_escaped(letters)}]")
    escaped = intersect(ranges, escapable)
    units = [_hex(low, high, 4) for low, high in intersect(escaped, ((0, 0xFFFF),))]
    for low, high in intersect(escaped, ((0x10000, 0x10FFFF),)):
        for first, second in _blocks(low - 0x10000, high - 0x10000, 0x400):
            leading, trailing = (0xD800 + first[0], 0xD800 + first[1]), (0xDC00 + second[0], 0xDC00 + second[1])
            units.append(rf"{_hex(*leading, 4)}\x5cu{_hex(*trailing, 4)}")
    if units:
        ways.append(rf"\x5cu({'|'.join(units)})")
    return "|".join(ways)


def _hex(low: int, high: int, width: int) -> str:
    if width == 1:
        return "[" + "".join(sorted({c for n in range(low, high + 1) for c in f"{n:x}{n:X}"})) + "]"
    blocks = _blocks(low, high, 16 ** (width - 1))
    return "(" + "|".join(_hex(*first, 1) + _hex(*rest, width - 1) for first, rest in blocks) + ")"


def _blocks(low: int, high: int, base: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Split a run of numbers into products of a run of quotients and a run of remainders."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        yield (first, last), (start, end)
        return
    if start:
        yield (first, first), (start, base - 1)
    if (whole := (first + (start > 0), last - (end < base - 1)))[0] <= whole[1]:
        yield whole, (0, base - 1)
    if end < base - 1:
        yield (last, last), (0, end)
