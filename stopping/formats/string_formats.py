"""What each value of JSON Schema's `format` allows, as a pattern. Each is a common subset of its standard."""

import string

_HEX = "[0-9a-fA-F]"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_N = "[0-9]{1,6}"
_SPAN = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


def _label(first: str) -> str:
    """Hyphens in both the third place and the fourth mark Punycode, which no pattern can check."""
    return f"{first}([a-zA-Z0-9]?|[a-zA-Z0-9-]-?[a-zA-Z0-9](-*[a-zA-Z0-9])*)"


_IPV6_ALONE = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])
_BEFORE_IPV4 = "|".join([f"({_GROUP}:){{6}}", *(f"{_groups(n, n)}::({_GROUP}:){{0,{5 - n}}}" for n in range(6))])
_IPV6 = f"({_IPV6_ALONE}|({_BEFORE_IPV4}){_IPV4})"
_LABEL = _label("[a-zA-Z0-9]")
_HOST = rf"({_LABEL}\.)*{_label('[a-zA-Z]')}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[a-zA-Z]{{2,}}"

_PORT = "(:([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_ENCODED = f"%{_HEX}{{2}}"
# What RFC 3987 adds to a URI's characters, as far as the planes that have scripts.
_INTERNATIONAL = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
_SCHEME_CHARACTERS = string.ascii_lowercase + string.digits + "+.-"


def _scheme_other_than(names: set[str], allowed: str = string.ascii_lowercase) -> str:
    """Spelled out, since a complement would make llguidance slow beside a pattern or a length."""
    starts = sorted({name[0] for name in names if name})
    others = "".join(character for character in allowed if character not in starts)
    ways = [f"(?ai:[{others}])[a-zA-Z0-9+.-]*"]
    for start in starts:
        rests = {name[1:] for name in names if name.startswith(start)}
        rest = _scheme_other_than(rests, _SCHEME_CHARACTERS)
        ways.append(f"[{start}{start.upper()}]{rest}{'' if '' in rests else '?'}")
    return f"({'|'.join(ways)})"


def _uri(letters: str, *, relative: bool) -> str:
    """One that a URL parser takes too: it has more than a scheme, a host where the web needs one, and a real port."""
    plain = f"[a-zA-Z0-9{letters}._~!$&'()*+,;=-]|{_ENCODED}"
    character, inner = f"({plain}|[:@])", f"[a-zA-Z0-9{letters}_]"
    # A last label that is a number, in decimal or after 0x, is read as part of an IPv4 address.
    host = rf"({inner}(-*{inner})*\.)*(([1-9]|0[0-9])[0-9-]*)?[a-zA-Z{letters}_](-*{inner})*\.?"
    authority = rf"//(({plain}|:)+@)?({host}|{_IPV4}|\[({_IPV6_ALONE})\]){_PORT}"
    hostless = _scheme_other_than({"http", "https", "ws", "wss", "ftp", "file"})
    starts = [
        f"([a-zA-Z][a-zA-Z0-9+.-]*:){'?' * relative}{authority}",
        f"{hostless}:(/?{character}+|///{character}*)",
        f"file:(//|/{character}+)",
    ]
    path = f"({'|'.join(starts)})(/{character}*)*"
    if relative:
        path = f"({path}|(/{character}+|({plain}|@)+)(/{character}*)*|/?)"
    rest = f"({character}|[/?])*"
    return rf"({path}(\?{rest})?|{hostless}:\?{rest})(#{rest})?"


def _ascending(characters: str, between: str) -> str:
    return "|".join(f"{first}{between}[{first}-{characters[-1]}]" for first in characters)


def _regex(depth: int, lookahead: str = "") -> str:
    """Those that both Python and ECMAScript's Unicode mode compile, with groups nested up to `depth` deep."""
    escape = rf"\\([][dDsSwWfnrtv\\^$.*+?(){{}}|/]|x{_HEX}{{2}}|u{_HEX}{{4}})"
    member = rf"[^]\\^-]|\\-|{escape}"
    runs = "|".join(_ascending(run, "-") for run in (string.digits, string.ascii_lowercase, string.ascii_uppercase))
    members = rf"\[\^?-?(({member}|({runs}|A-z|[ !]-~)(-[_.+/ ])?)\^?)+-?\]"
    tens = "|".join(f"{n}[0-9],[{n + 1}-9][0-9]|{n}0,{n}[0-9]" for n in range(1, 9))
    counts = f"[0-9]{{1,4}},?|{_ascending(string.digits, ',')}|[0-9],[1-9][0-9]|{tens}|[0-9]{{1,2}},[1-9][0-9]{{2,3}}"
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    return rf"(([^][\\^$*+?(){{}}|]|{escape}|{members}{group})(([*+?]|\{{({counts})\}})\??)?|[|^$]|\\[bB]{lookahead})*"


_POINTER = "(/([^/~]|~[01])*)*"
_NAME = f"([a-zA-Z0-9_]|{_ENCODED})+"
_VARIABLE = rf"{_NAME}(\.{_NAME})*(:[1-9][0-9]{{0,3}}|\*)?"
_TEMPLATE = rf"([!#$&-;=?-\[\]_a-z~{_INTERNATIONAL}]|{_ENCODED}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_SPAN})?|{_SPAN}|{_N}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": f"{_EMAIL}|[a-zA-Z]+( [a-zA-Z]+)* <{_EMAIL}>",
    "hostname": _HOST,
    "idn-hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri": _uri("", relative=False),
    "url": _uri("", relative=False),
    "iri": _uri(_INTERNATIONAL, relative=False),
    "uri-reference": _uri("", relative=True),
    "iri-reference": _uri(_INTERNATIONAL, relative=True),
    "uri-template": _TEMPLATE,
    "json-pointer": _POINTER,
    # Python's jsonschema refuses any digit after a zero.
    "relative-json-pointer": f"(0|[1-9]+0?)(#|{_POINTER})",
    "regex": _regex(3, lookahead=rf"|\(\?[=!]{_regex(1)}\)"),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _BASE64,
    "byte": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
    # Draft 3's names.
    "host-name": _HOST,
    "ip-address": _IPV4,
}

# No label of a host name may be longer, and a name this short has none that is.
LONGEST = {"hostname": 63, "host-name": 63, "idn-hostname": 63}

# These say how a string is used, and nothing of what it holds.
DESCRIPTIVE_FORMATS = frozenset(
    {"binary", "password", "path", "file-path", "directory-path", "int32", "int64", "float", "double"}
)
