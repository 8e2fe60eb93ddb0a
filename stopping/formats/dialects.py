"""Translate features of other regex dialects, mainly ECMAScript's, into Python's syntax."""

from __future__ import annotations

import re

from stopping.errors import excerpt
from stopping.regex import characters
from stopping.regex.characters import Ranges, complement, intersect, union

_FOREIGN = re.compile(r"\\[pP]\{[^}]*\}|\\[pP]\w|\\[ux]\{[0-9a-fA-F]{1,6}\}|\\.|\(\?<(?=\w)|\[\^?\]?|\]", re.DOTALL)

_SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = (
    rf"{_SURROGATE_PAIR}|\\c[a-zA-Z]|\\[pPux]\{{[^]}}]*\}}|\\u[0-9a-fA-F]{{4}}|\\x[0-9a-fA-F]{{2}}|\\[0-7]{{1,3}}|\\."
)
# An escape, a class as ECMAScript delimits it, or a bracket that closes nothing.
_ECMASCRIPT = re.compile(rf"{_ESCAPE}|\[(?P<negated>\^?+)(?P<members>(?:\\.|[^]\\])*)\]|\]", re.DOTALL)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_SHORTHAND = re.compile(r"\\[dswDSWpP]")
# Signs that a pattern must not be read as ECMAScript: a comment or verbose mode, where a bracket may open no class, and
# the nested classes of POSIX and Java.
_NOT_ECMASCRIPT = re.compile(r"\(\?(?:#|[a-z]*x)|\[:\w+:\]|&&\[[^]]+\]\]")

_CATEGORY_NAMES = """
    L Letter, LC Cased_Letter, Lu Uppercase_Letter, Ll Lowercase_Letter, Lt Titlecase_Letter, Lm Modifier_Letter,
    Lo Other_Letter, M Mark Combining_Mark, Mn Nonspacing_Mark, Mc Spacing_Mark, Me Enclosing_Mark, N Number,
    Nd Decimal_Number digit, Nl Letter_Number, No Other_Number, P Punctuation punct, Pc Connector_Punctuation,
    Pd Dash_Punctuation, Ps Open_Punctuation, Pe Close_Punctuation, Pi Initial_Punctuation, Pf Final_Punctuation,
    Po Other_Punctuation, S Symbol, Sm Math_Symbol, Sc Currency_Symbol, Sk Modifier_Symbol, So Other_Symbol,
    Z Separator, Zs Space_Separator, Zl Line_Separator, Zp Paragraph_Separator, C Other, Cc Control cntrl, Cf Format,
    Cs Surrogate, Co Private_Use, Cn Unassigned
"""
_CATEGORIES = {name: names[0] for names in map(str.split, _CATEGORY_NAMES.split(",")) for name in names}
_PROPERTIES = {"Any": characters.ALL_CHARACTERS, "ASCII": characters.POSIX["ascii"]}


class Unsupported(Exception):
    """Raised for a feature of a pattern that cannot be enforced. The message names the feature."""


def in_python_syntax(pattern: str) -> str:
    """Rewrite what any pattern may take from ECMAScript and Rust: `\\p{L}`, `\\u{1F30D}`, `\\z` and `(?<name>`."""
    in_class = False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal in_class
        found = match[0]
        if found.startswith("[") and in_class:
            in_class = not found.endswith("]")
        elif found[0] in "[]":
            in_class = found != "]"
        elif found[:2] in (r"\p", r"\P"):
            ranges = _unicode_property(found[2:].strip("{}"))
            members = listed(ranges if found[1] == "p" else intersect(complement(ranges), characters.ALL_CHARACTERS))
            members = members or r"\ud800"  # A class cannot be empty, and no text holds a surrogate.
            return members if in_class else f"[{members}]"
        elif found[:3] in (r"\u{", r"\x{"):
            return f"\\U{int(found[3:-1], 16):08x}"
        elif not in_class:
            return {r"\z": r"\Z", "(?<": "(?P<"}.get(found, found)
        return found

    return _FOREIGN.sub(rewrite, pattern)


def readings(pattern: str) -> list[str]:
    """What a schema's pattern may mean, the likeliest first. The first that Python's syntax allows is taken.

    ECMAScript is JSON Schema's dialect. But Python's reading comes first for a pattern with `[^]]` or `[][]`: its
    author meant the first `]` as a member of the class, where ECMAScript would close the class.
    """
    if _NOT_ECMASCRIPT.search(pattern):
        return [pattern]
    pieces = {match[0] for match in _ECMASCRIPT.finditer(pattern)}
    ecmascript = _ECMASCRIPT.sub(_from_ecmascript, pattern)
    return [pattern, ecmascript] if "[]" in pieces or {"[^]", "]"} <= pieces else [ecmascript, pattern]


def listed(ranges: Ranges) -> str:
    """Write `ranges` as the members of a regex character class."""
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


def _from_ecmascript(match: re.Match[str]) -> str:
    if match["members"] is None:
        return _character(match[0])
    if not match["members"]:
        return r"[\s\S]" if match["negated"] else r"[^\s\S]"
    members = ""
    for first, last in _MEMBER.findall(match["members"]):
        # Beside a shorthand, as in [\w-.], a dash is a member.
        dash = "" if not last else r"\-" if _SHORTHAND.match(first) or _SHORTHAND.match(last) else "-"
        members += _character(first) + dash + _character(last)
    return f"[{match['negated']}{members}]"


def _character(spelling: str) -> str:
    if re.fullmatch(_SURROGATE_PAIR, spelling):
        character = bytes.fromhex(spelling.replace(r"\u", "")).decode("utf-16-be")
        return f"\\U{ord(character):08x}"
    if len(spelling) == 3 and spelling.startswith(r"\c"):
        return f"\\x{ord(spelling[2]) % 32:02x}"
    # Python warns of these in a class, where it may one day give them a meaning.
    return "\\" + spelling if spelling in ("[", "-", "&", "|", "~") else spelling


def _unicode_property(name: str) -> Ranges:
    if name in _PROPERTIES:
        return _PROPERTIES[name]
    category = _CATEGORIES.get(name.removeprefix("General_Category=").removeprefix("gc="))
    if category is None:
        raise Unsupported(f"the Unicode property {excerpt(name, 30)} (only general categories such as L are known)")
    categories = characters.categories()
    return union(categories["Lu"] + categories["Ll"] + categories["Lt"]) if category == "LC" else categories[category]
