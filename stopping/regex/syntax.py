"""Parse RE2's syntax into a tree.

The tree keeps only which texts a pattern matches. The match that ends first wins, so captures, greed and the order of
branches have no effect, and are dropped. A form that depends on the text around a match, such as an anchor, is refused
with an error that names it.
"""

import re
import sys
from dataclasses import dataclass

from stopping.regex import characters, classes, tree
from stopping.regex.characters import Range, Ranges
from stopping.regex.cursor import CONTROL_ESCAPES, RANGE_DASH, SHORT_REPEATS, SHORTHAND_CLASS, Cursor
from stopping.regex.limits import MAX_DEPTH, MAX_LENGTH, MAX_RANGES, MAX_REPEAT
from stopping.regex.tree import Tree

_REPEAT = re.compile(r"[*+?]|\{(0|[1-9][0-9]*)(?:(,)(0|[1-9][0-9]*)?)?\}")
_FLAGS = re.compile(r"\(\?(?!\))([imsU]*)(?:-([imsU]+))?([:)])")
_GROUP = re.compile(r"\((?!\?)|\(\?P?<\w+>")
_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)", re.DOTALL)
_HEX = re.compile(r"\\x(?:([0-9A-Fa-f]{2})|\{([0-9A-Fa-f]+)\})")
_OCTAL = re.compile(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})")
_POSIX_CLASS = re.compile(r"\[:(\^?)(\w*):\]")
_CATEGORY = re.compile(r"\\([pP])(?:\{(\^?)([^}]*)\}|(.?))")

_UNSUPPORTED = {
    "anchor": (r"[$^]|\\[AzZG]", r"match the neighbouring character, such as \n, or escape a literal ^ or $"),
    "word boundary": (r"\\[bB]", r"match the neighbouring character, such as \W"),
    "back-reference": (r"\\(?:[1-7](?![0-7])|[89gk])|\(\?P=", "write the alternatives out"),
    "look-around": (r"\(\?<?[=!]", "make that text part of the match"),
    "possessive (atomic) group": (r"\(\?>", "use (?:...)"),
}
_UNSUPPORTED_FORMS = re.compile("|".join(f"({form})" for form, _ in _UNSUPPORTED.values()))


class StopPatternError(Exception):
    """Why a pattern is refused and how to correct it. The message continues a sentence that names the pattern."""


@dataclass
class Allowance:
    """What is left of `MAX_RANGES` for the patterns of one request."""

    ranges: int = MAX_RANGES

    def spend(self, ranges: int) -> None:
        self.ranges -= ranges
        if self.ranges < 0:
            raise StopPatternError(
                f"takes the patterns past {MAX_RANGES} character ranges: use fewer large Unicode classes"
            )


def parse(pattern: str, allowance: Allowance) -> Tree:
    if len(pattern) > MAX_LENGTH:
        raise StopPatternError(f"is {len(pattern)} characters long but the limit is {MAX_LENGTH}: shorten it")
    return _Re2Parser(pattern, allowance).whole()


class _Re2Parser(Cursor):
    def __init__(self, pattern: str, allowance: Allowance) -> None:
        super().__init__(pattern)
        self._allowance = allowance
        self._flags: frozenset[str] = frozenset()

    def whole(self) -> Tree:
        parsed = self._choice(depth=0)
        if self._at < len(self._pattern):
            raise _refusal("an unmatched )", self._at, r"open the group, or write \) for the character")
        return parsed

    def _choice(self, depth: int) -> Tree:
        branches = [self._chain(depth)]
        while self._skip("|"):
            branches.append(self._chain(depth))
        return tree.choice(branches)

    def _chain(self, depth: int) -> Tree:
        parts: list[Tree] = []
        may_repeat = False
        while self._peek() not in ("", "|", ")"):
            if operator := self._take(_REPEAT):
                if not may_repeat:
                    way_out = "put a character or a group before it, or escape it"
                    raise _refusal(f"nothing for {operator[0][0]} to repeat", operator.start(), way_out)
                parts[-1] = self._repeat(parts[-1], operator)
                may_repeat = False
            else:
                atoms = self._atoms(depth)
                parts += atoms
                may_repeat = bool(atoms)
        return tree.chain(parts)

    def _repeat(self, body: Tree, operator: re.Match[str]) -> Tree:
        at = operator.start()
        if self._skip("+"):
            raise _refusal("a possessive repeat", at, "remove its last +")
        self._skip("?")
        if operator[0] in SHORT_REPEATS:
            return tree.repeat(body, *SHORT_REPEATS[operator[0]])
        first, comma, last = operator.groups()
        least = int(first)
        most = int(last) if last else None if comma else least
        if max(least, most or 0) > MAX_REPEAT:
            raise _refusal(f"a repeat count above {MAX_REPEAT}", at, "lower it, or use * or +")
        if most is not None and most < least:
            raise _refusal(f"the backward repeat {operator[0]}", at, "put the smaller count first")
        return tree.repeat(body, least, most)

    def _atoms(self, depth: int) -> list[Tree]:
        """Parse the next atom. Quoted text gives one tree for each character, and a change of flags gives none."""
        if found := self._take(_UNSUPPORTED_FORMS):
            name, (_, way_out) = list(_UNSUPPORTED.items())[(found.lastindex or 0) - 1]
            raise _refusal(f"the unsupported {name} {found[0]}", found.start(), way_out)
        if quoted := self._take(_QUOTED):
            return [self._literal(character) for character in quoted[1]]
        if self._peek() == "(":
            return self._group(depth + 1)
        if self._peek() == "[":
            return [tree.one_of(self._bracketed())]
        if self._skip("."):
            return [tree.one_of(characters.ALL_CODE_POINTS if "s" in self._flags else characters.NOT_NEWLINE)]
        named = self._escaped_class()
        return [self._literal(self._character()) if named is None else tree.one_of(named)]

    def _group(self, depth: int) -> list[Tree]:
        at, outer_flags = self._at, self._flags
        if flags := self._take(_FLAGS):
            self._flags = self._flags.union(flags[1]).difference(flags[2] or "")
            if flags[3] == ")":
                return []
        elif not self._take(_GROUP):
            raise _refusal("an unknown flag or kind of group", at, "use (...), (?:...), (?P<name>...) or flags imsU")
        if depth > MAX_DEPTH:
            raise _refusal(f"groups nested more than {MAX_DEPTH} deep", at, "flatten them")
        body = self._choice(depth)
        if not self._skip(")"):
            raise _refusal("an unclosed (", at, r"close the group, or write \( for the character")
        self._flags = outer_flags
        return [body]

    def _bracketed(self) -> Ranges:
        at = self._at
        self._skip("[")
        negated = self._skip("^")
        first = self._at
        members: list[Range] = []
        # A ] that comes first is a member, not the end.
        while self._at == first or not self._skip("]"):
            if not self._peek():
                raise _refusal("an unclosed [", at, r"close the class, or write \[ for the character")
            members += self._member()
        ranges = characters.union(members)
        return characters.complement(ranges) if negated else ranges

    def _member(self) -> Ranges:
        at = self._at
        if posix := self._take(_POSIX_CLASS):
            if posix[2] not in characters.POSIX:
                raise _refusal("an unknown POSIX class", at, f"use one of {', '.join(characters.POSIX)}")
            return self._class(characters.POSIX[posix[2]], negated=bool(posix[1]))
        if (named := self._escaped_class()) is not None:
            return named
        first = self._character()
        last = self._character() if self._take(RANGE_DASH) else first
        if last < first:
            raise _refusal(f"the backward range {first!r}-{last!r}", at, "put the lower character first")
        return self._class(((ord(first), ord(last)),))

    def _escaped_class(self) -> Ranges | None:
        if shorthand := self._take(SHORTHAND_CLASS):
            return self._class(classes.SHORTHANDS[shorthand[1].lower()], negated=shorthand[1].isupper())
        if category := self._take(_CATEGORY):
            letter, caret, name, short_name = category.groups()
            ranges = classes.unicode_classes().get(name or short_name)
            if ranges is None:
                way_out = r"use a general category such as \p{L} or \p{Nd}, or for a script its range such as [α-ω]"
                raise _refusal("an unknown Unicode class", category.start(), way_out)
            return self._class(ranges, negated=(letter == "P") != bool(caret))
        return None

    def _character(self) -> str:
        at = self._at
        if number := self._take(_HEX):
            code = int(number[1] or number[2], 16)
            if code > sys.maxunicode:
                raise _refusal("a code point beyond Unicode", at, r"stay within \x{10FFFF}")
            return chr(code)
        if number := self._take(_OCTAL):
            return chr(int(number[1], 8))
        escaped = self._skip("\\")
        character = self._peek()
        if not character:
            raise _refusal("a trailing backslash", at, r"write \\ for the character")
        self._at += 1
        if not escaped or (character.isascii() and not character.isalnum()):
            return character
        if character not in CONTROL_ESCAPES:
            way_out = r"remove the backslash, or write a code point as \xHH or \x{HHHH}"
            raise _refusal(f"an invalid escape of {character!r}", at, way_out)
        return CONTROL_ESCAPES[character]

    def _literal(self, character: str) -> Tree:
        return tree.one_of(self._class(((ord(character), ord(character)),)))

    def _class(self, ranges: Ranges, negated: bool = False) -> Ranges:
        # Cases are added before negating, or `(?i)\W` would gain `k` by way of the Kelvin sign.
        others = classes.other_cases(ranges) if "i" in self._flags else []
        self._allowance.spend(len(ranges) + len(others))
        if others:
            ranges = characters.union([*ranges, *others])
        return characters.complement(ranges) if negated else ranges


def _refusal(cause: str, at: int, way_out: str) -> StopPatternError:
    return StopPatternError(f"has {cause} at offset {at}: {way_out}")
