"""The `prompt` of a completion, in any of its four forms."""

from __future__ import annotations

from service.http.errors import refuse
from service.http.fields import checked, checked_list
from stopline.v1 import generation_pb2 as pb

MAX_PROMPTS = 128
IDS_AT_ONCE = 1 << 15


def read_prompts(given: object) -> list[pb.Start]:
    if given is None or given == []:
        raise refuse("prompt", "is missing: give a string, a list of token ids, or a list of either")
    if not (isinstance(given, list) and isinstance(given[0], str | list)):
        return [_read_prompt("prompt", given)]
    if len(given) > MAX_PROMPTS:
        raise refuse("prompt", f"has {len(given)} prompts but the limit is {MAX_PROMPTS}: send fewer at once")
    return [_read_prompt(f"prompt[{index}]", prompt) for index, prompt in enumerate(given)]


def _read_prompt(name: str, given: object) -> pb.Start:
    if isinstance(given, list):
        start, ids = pb.Start(), checked_list(name, given, int)
        start.tokens.SetInParent()
        # Protobuf holds the GIL for as long as one list takes.
        for at in range(0, len(ids), IDS_AT_ONCE):
            start.tokens.ids.extend(ids[at : at + IDS_AT_ONCE])
        return start
    return pb.Start(prompt=checked(name, given, str))
