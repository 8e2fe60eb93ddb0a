"""What a flag or a config file's key means. Both are read here, so that a key works exactly as its flag does.

A name here has dashes between its words and none before them, like `max-model-len`.
"""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from service.settings import vllm
from service.settings.table import SETTINGS, SWITCHES
from service.settings.values import switch

_SETTING_OF = {name.replace("_", "-"): name for name in SETTINGS} | vllm.SAME
_SETTING_OF |= {f"no-{name}": setting for name, setting in _SETTING_OF.items() if setting in SWITCHES}


class Given(NamedTuple):
    setting: str
    # As our own flag would take it.
    text: str
    value: Any


def is_vllms(name: str) -> bool:
    """Whether this spelling shows that the line or file was written for vLLM."""
    return name.removeprefix("no-") in ("served-model-name", *vllm.SAME, *vllm.REFUSED)


def setting_of(name: str, dashes: str = "") -> str:
    """Raises `argparse.ArgumentTypeError` with the way out, where `dashes` go before a suggested name."""
    if name in _SETTING_OF:
        return _SETTING_OF[name]
    if advice := vllm.REFUSED.get(name.removeprefix("no-")):
        raise argparse.ArgumentTypeError(advice)
    known = [*_SETTING_OF, *["config"] * bool(dashes)]
    spelled = name.lower().removeprefix("stopline-")
    if close := difflib.get_close_matches(spelled, known, n=1, cutoff=0.8):
        raise argparse.ArgumentTypeError(f"there is no such setting: did you mean {dashes}{close[0]}?")
    raise argparse.ArgumentTypeError("there is no such setting: drop it, or see `stopline serve --help`")


def read_value(name: str, text: str) -> list[Given]:
    """What a name that `setting_of` knows sets with this text. Raises `argparse.ArgumentTypeError`."""
    if (setting := _SETTING_OF[name]) in SWITCHES:
        is_on = switch(text) != name.startswith("no-")
        return [Given(setting, str(is_on), is_on)]
    if setting == "kv_cache_dtype" and text.startswith("fp8"):
        raise argparse.ArgumentTypeError("there is no 8-bit KV cache: drop it, and plan for twice the cache's memory")
    texts = vllm.translate(name, text) if name in vllm.SAME else [(setting, text)]
    return [Given(each, its_text, SETTINGS[each].metadata["read"](its_text)) for each, its_text in texts]


def join_items(items: Sequence[str]) -> str:
    """Several values as the text of one list. Raises `argparse.ArgumentTypeError`."""
    for item in items:
        if "," in item:
            raise argparse.ArgumentTypeError(f"{item!r} has a comma, which an item of a list cannot hold")
    return ",".join(items)
