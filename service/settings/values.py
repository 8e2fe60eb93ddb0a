"""Readers that turn a setting's text into its value. Each raises `argparse.ArgumentTypeError` with the cause."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, get_args, get_origin, get_type_hints

_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9_.-]+|\[[0-9a-f:]+\])(:(?P<port>[1-9][0-9]{0,4}))?/?"
)


def whole_number(least: int, most: int = 2**32 - 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.strip().isascii() and text.strip().isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return read


def seconds(text: str, above_zero: bool = False) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf or (above_zero and not value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds{' above 0' if above_zero else ''}")
    return value


def some_seconds(text: str) -> float:
    return seconds(text, above_zero=True)


def switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return word in ("1", "true", "yes", "on")


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.strip() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.strip()

    return read


def any_case(*choices: str) -> Callable[[str], str]:
    return lambda text: one_of(*choices)(text.lower())


def dtype(text: str) -> str:
    """vLLM and torch also call the two types `half` and `float`."""
    name = {"half": "float16", "float": "float32"}.get(text.strip(), text)
    return one_of("auto", "bfloat16", "float16", "float32")(name)


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of auto, cpu, cuda, or a GPU's index like cuda:1")
    return text.strip()


def path(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("the file's name is empty")
    return Path(text).expanduser()


def adapter_name(text: str) -> str:
    """Refuses an empty name, so that an unset shell variable does not serve the base model in place of a fine-tune."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the name is empty: give a folder or a hub name, or drop the flag")
    return text


def url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]+/?", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not like http://collector:4317")
    return text.strip()


def words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def origins(text: str) -> tuple[str, ...]:
    return tuple(map(_origin, words(text)))


def _origin(word: str) -> str:
    """The origin as a browser sends it: in lower case, and without its scheme's default port."""
    if word == "*":
        return word
    found = _ORIGIN.fullmatch(word.lower())
    if not found or int(found["port"] or 0) > 65535:
        way_out = "give an exact scheme, host and port, like https://app.example or http://localhost:3000, or * for any"
        raise argparse.ArgumentTypeError(f"{word!r} is not an origin: {way_out}")
    is_default = found["port"] in (None, {"http": "80", "https": "443"}.get(found["scheme"]))
    return f"{found['scheme']}://{found['host']}" + ("" if is_default else f":{found['port']}")


def sampling(text: str) -> tuple[tuple[str, float], ...]:
    # Imported here because it is slow, and --help does not need it.
    from engine.interface import Sampling

    hints = get_type_hints(Sampling, include_extras=True)
    known = {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Annotated}
    options: dict[str, float] = {}
    for word in words(text):
        spelled, equals, number = (part.strip() for part in word.partition("="))
        if not equals:
            raise argparse.ArgumentTypeError(f"{word!r} is not like temperature=0.2,top_p=0.9")
        if (name := spelled.replace("-", "_")) not in known:
            raise argparse.ArgumentTypeError(f"{spelled!r} is not one of {', '.join(known)}")
        if name in options:
            raise argparse.ArgumentTypeError(f"{name} is given twice: keep one")
        kind, (least, most) = known[name]
        try:
            # vLLM and model cards switch top_k off with -1.
            options[name] = 0 if (name, number) == ("top_k", "-1") else kind(number)
        except ValueError:
            options[name] = math.nan
        if not least <= options[name] <= most:
            what = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{name} is {number!r} but must be {what} from {least} to {most:.10g}")
    return tuple(options.items())
