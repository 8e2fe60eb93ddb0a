"""What each value of JSON Schema's `format` allows, as a pattern. Each is a common subset of its standard."""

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


_IPV6 = "(" + "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]) + ")"
_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_LAST_LABEL = "[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*"
_HOST = rf"({_LABEL}\.)*{_LAST_LABEL}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[a-zA-Z]{{2,}}"

_PATH_CHARACTER = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_QUERY = rf"(\?({_PATH_CHARACTER}|[/?])*)?(#({_PATH_CHARACTER}|[/?])*)?"
_PORT = "(:([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_AUTHORITY = f"([a-zA-Z0-9._~:-]+@)?({_HOST}|{_IPV4}){_PORT}"
_PATH = f"(/{_PATH_CHARACTER}*)*"
# A bare `a:` is a URI, but not one that a field for a URL takes.
_URI = f"([a-zA-Z][a-zA-Z0-9+.-]*://{_AUTHORITY}|file://|(mailto|urn|tel|data):{_PATH_CHARACTER}+){_PATH}{_QUERY}"
_REFERENCE = f"{_URI}|[a-zA-Z0-9._~-]*(/{_PATH_CHARACTER}+)*/?{_QUERY}"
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
    "uri": _URI,
    "url": _URI,
    "iri": _URI,
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "json-pointer": "(/([^/~]|~[01])*)*",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _BASE64,
    "byte": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
}

# No label of a host name may be longer, and a name this short has none that is.
LONGEST = {"hostname": 63, "idn-hostname": 63}

# These say how a string is used, and nothing of what it holds.
DESCRIPTIVE_FORMATS = frozenset(
    {"binary", "password", "path", "file-path", "directory-path", "int32", "int64", "float", "double"}
)
