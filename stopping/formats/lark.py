"""Write a layout or a regex as a grammar for llguidance, which then accepts exactly what the walker does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from stopping.formats.automaton import FAR
from stopping.formats.layout import ROOT, Array, Layout, Object
from stopping.formats.limits import MAX_WHITE_SPACE
from stopping.formats.regexes import ANY_CHARACTER, ANYTHING, RegexTable
from stopping.formats.scalars import Literals, Text
from stopping.formats.spelling import SHORT_ESCAPES, UNESCAPED
from stopping.regex.characters import Ranges, intersect


def regex_grammar(regexes: RegexTable, regex: int) -> str:
    writer = _Terminals(regexes)
    return "\n".join([f"start: {writer.name(regex, None)}", *writer.lines])


def json_grammar(regexes: RegexTable, layout: Layout) -> str:
    return _Rules(regexes, layout).write()


class _Rules:
    def __init__(self, regexes: RegexTable, layout: Layout) -> None:
        self._layout, self._terminals = layout, _Terminals(regexes)
        self._used: list[int] = []
        self._seen: set[int] = set()
        self._values: dict[int, str] = {}

    def write(self) -> str:
        # White space is a terminal in one place between two tokens. An ignored terminal could repeat without end.
        lines = [f"start: ws {self._value(ROOT)}", "ws: WS?", rf"WS: /[ \t\r\n]{{1,{MAX_WHITE_SPACE}}}/"]
        for index in self._used:
            match self._layout.shapes[index]:
                case Literals(words):
                    lines.append(f"S{index}: /{'|'.join(_escaped(word.decode()) for word in words)}/")
                case Text() as text:
                    lines.append(f"S{index}: {self._text(text)}")
                case Array() as array:
                    lines += self._array(f"s{index}", array)
                case Object() as shape:
                    lines += self._object(f"s{index}", shape)
        return "\n".join([*lines, *(f"v{n}: {body}" for n, body in self._values.items()), *self._terminals.lines])

    def _shape(self, index: int) -> str:
        if index not in self._seen:
            self._seen.add(index)
            self._used.append(index)
        return f"s{index}" if isinstance(self._layout.shapes[index], Array | Object) else f"S{index}"

    def _value(self, value: int) -> str:
        self._values[value] = " | ".join(map(self._shape, self._layout.values[value]))
        return f"v{value}"

    def _text(self, text: Text) -> str:
        parts = [self._terminals.name(text.regex, text.escapable)] if text.regex != ANYTHING else []
        bounded = text.most < FAR - 1
        if text.least or bounded or not parts:
            character = self._terminals.name(ANY_CHARACTER, text.escapable)
            parts.append(_repeated(character, text.least, text.most if bounded else None))
        return parts[0] if text.escapable is None else rf'"\"" ({" & ".join(parts)}) "\""'

    def _array(self, name: str, array: Array) -> Iterator[str]:
        yield f'{name}: "[" ws {name}_0 "]"'
        for position in range(max(len(array.prefix), 1) + 1):
            item, comma = array.item(position), '"," ws ' if position else ""
            if item is None:
                yield f'{name}_{position}: ""'
                return
            if position >= max(len(array.prefix), 1):
                most = None if array.most is None else array.most - position
                body = _repeated(f"({comma}{self._value(item)} ws)", max(array.least - position, 0), most)
            else:
                body = f"({comma}{self._value(item)} ws {name}_{position + 1}){'?' * array.may_close(position)}"
            yield f"{name}_{position}: {body}"

    def _object(self, name: str, shape: Object) -> Iterator[str]:
        """`_m` rules start with a member, and `_r` rules are what follows one."""
        first = shape.positions[0]
        ways = ['"}"'] * first.may_close + [f"{name}_m0"] * bool(first.best)
        yield f'{name}: "{{" ws ({" | ".join(ways)})'
        for at, position in enumerate(shape.positions):
            pairs = [f'{self._shape(m.key)} ws ":" ws {self._value(m.value)} ws' for m in position.members]
            ways = [f"{pair} {name}_r{m.then}" for pair, m in zip(pairs, position.members, strict=True)]
            ways += [f"{name}_m{position.skip}"] * (position.skip is not None)
            if ways:
                yield f"{name}_m{at}: {' | '.join(ways)}"
            if pairs and position.members[0].then == at:
                # A loop, because closing a right recursion costs an Earley parser a step for each member.
                yield f'{name}_r{at}: ("," ws ({" | ".join(pairs)}))* "}}"'
            elif after := ['"}"'] * position.may_close + [f'"," ws {name}_m{at}'] * bool(ways):
                yield f"{name}_r{at}: {' | '.join(after)}"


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
