"""Judges of string formats and multiples that share nothing with the product. Each raises for an invalid value."""

import base64
import re
import uuid
import warnings
from collections.abc import Callable
from email.headerregistry import Address
from fractions import Fraction
from functools import partial
from urllib.parse import quote

import email_validator
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from pydantic import IPvAnyAddress, NameEmail, TypeAdapter

LONGEST_EMAIL_PART = 63


def _by_jsonschema(name: str, text: str) -> None:
    # jsonschema passes any text for a format whose package is not installed.
    assert name in Draft202012Validator.FORMAT_CHECKER.checkers, f"jsonschema has no checker for {name}"
    Draft202012Validator.FORMAT_CHECKER.check(text, name)


def _iri(name: str, text: str) -> None:
    """As the URI that it maps to. The package that checks IRIs would add over a second to each import of jsonschema."""
    _by_jsonschema(name, "".join(character if character.isascii() else quote(character) for character in text))


def _uri_template(text: str) -> None:
    literals, *expressions = text.split("{")
    for expression in expressions:
        inside, after = expression.split("}")
        literals += after
        for variable in inside[inside[0] in "+#./;?&" :].split(","):
            name, colon, length = variable.removesuffix("*").partition(":")
            assert not colon or 0 < int(length) < 10_000
            assert all(part.replace("_", "a").replace("%", "a").isalnum() for part in name.split("."))
    assert not set(literals) & set(' "<>\\^`|}')


def _regex(text: str) -> None:
    # Python warns that it may one day give && in a class a meaning.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        re.compile(text)


def _email(text: str) -> None:
    """jsonschema looks only for an @. The format bounds no part's length, so a long address is held to the grammar."""
    assert Address(addr_spec=text).addr_spec == text
    if len(text) <= LONGEST_EMAIL_PART:
        email_validator.validate_email(text, check_deliverability=False, strict=True)


def _name_email(text: str) -> None:
    _email(address := text.rpartition(" <")[2].removesuffix(">"))
    TypeAdapter(NameEmail).validate_python(text.replace(address, "ada@example.com"))


def _versioned_uuid(version: int, text: str) -> None:
    _by_jsonschema("uuid", text)
    assert uuid.UUID(text).version == version


def _base64url(text: str) -> None:
    assert not {"+", "/"} & set(text)
    base64.b64decode(text, altchars="-_", validate=True)


_STANDARD = "date time date-time duration hostname idn-hostname ipv4 ipv6 uri uri-reference json-pointer uuid"
CHECKERS: dict[str, Callable[[str], object]] = {
    **{name: partial(_by_jsonschema, name) for name in _STANDARD.split()},
    "relative-json-pointer": partial(_by_jsonschema, "relative-json-pointer"),
    "host-name": partial(_by_jsonschema, "hostname"),
    "ip-address": partial(_by_jsonschema, "ipv4"),
    "iri": partial(_iri, "uri"),
    "iri-reference": partial(_iri, "uri-reference"),
    "uri-template": _uri_template,
    "regex": _regex,
    "url": partial(_by_jsonschema, "uri"),
    "email": _email,
    "idn-email": _email,
    "name-email": _name_email,
    "ipvanyaddress": TypeAdapter(IPvAnyAddress).validate_python,
    **{f"uuid{version}": partial(_versioned_uuid, version) for version in range(1, 9)},
    "base64": partial(base64.b64decode, validate=True),
    "byte": partial(base64.b64decode, validate=True),
    "base64url": _base64url,
}


def _passes(name: str, value: object) -> bool:
    if isinstance(value, str):
        CHECKERS[name](value)
    return True


FORMAT_CHECKER = FormatChecker(())
"""The same judges, for jsonschema to apply within a document."""
for _name in CHECKERS:
    FORMAT_CHECKER.checks(_name, raises=Exception)(partial(_passes, _name))


def _decimal_multiple(validator, step, value, schema):
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


DecimalValidator = validators.extend(Draft202012Validator, {"multipleOf": _decimal_multiple})
"""jsonschema's own `multipleOf` divides floats, and so finds that 5.6 is no multiple of 0.1."""
