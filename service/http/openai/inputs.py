"""The `prompt` of a completion, in any of its four forms."""

from __future__ import annotations

from service.http.errors import refuse
from service.http.fields import checked, checked_list
from stopline.v1 import generation_pb2 as pb

MAX_PROMPTS = 128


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
        return pb.Start(tokens=pb.TokenIds(ids=checked_list(name, given, int)))
    return pb.Start(prompt=checked(name, given, str))
