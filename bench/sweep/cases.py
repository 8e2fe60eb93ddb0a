"""Builds the sweep's requests.

Each field is tried at its own limit, and also at the size that fills a whole message.
"""

import json
import re
from typing import NamedTuple

from bench.sweep.fields import Field, keys_of, value_at, with_value
from bench.sweep.limits import BYTES, COUNTING, Limit, wide, wide_json
from bench.sweep.models import CONTEXT
from service.calls.validation import MAX_MESSAGE_BYTES
from service.grpc.parsing import FIELDS_A_TOKEN, MAX_FIELDS, MAX_NUMBERS
from service.http.openai.requests import MAX_CHOICES
from service.json_text import MAX_PARTS, MAX_VALUES

MULTIPLYING = ("/v1/completions", "/v1/chat/completions")
_NUMBERS = ("ids", "token_ids", "stop_token_ids", "tokens")
_MOST_FIELDS = MAX_FIELDS + FIELDS_A_TOKEN * CONTEXT - 100


class Case(NamedTuple):
    field: Field
    limit: Limit

    @property
    def name(self):
        return f"{self.field.route} {self.field.name}: {self.limit.shape}"

    @property
    def fills(self):
        """Whether the limit is the message's size. Exceeding that is tried once for each route, not for each field."""
        return not self.limit.where

    @property
    def size_past(self):
        return max(self.limit.most + 1, round(self.limit.most * self.limit.past))

    def body(self, size):
        route, path, kind, body = self.field
        given = value_at(body, path)
        body = with_value(body, path, self.limit.make(size, "" if given is None and kind is str else given))
        for other, value in self.limit.also.items():
            if other == "BUDGET" and re.match(COUNTING, f"{route} "):
                continue
            body = with_value(
                body, _budget(route) if other == "BUDGET" else other, value(size) if callable(value) else value
            )
        return body

    def multiplied(self, body, size):
        """The same with as many choices, and as many prompts, as a body of this size may have."""
        most = min(MAX_CHOICES, MAX_MESSAGE_BYTES // size)
        if self.field.route not in MULTIPLYING or most < 2 or "resume_token" in body:
            return
        prompt = body.get("prompt")
        prompts = len(prompt) if isinstance(prompt, list) and isinstance(prompt[0], str | list) else 1
        if most // prompts > 1:
            yield f"n={most // prompts}", body | {"n": most // prompts}
        if prompt == "hi" and not self.fills:
            yield f"{most} prompts", body | {"prompt": [f"hi {index}" for index in range(most)]}


def make_cases(fields, limits):
    """The cases, and a line for each limit that fits no field."""
    plainest = {field.route: field.specimen for field in reversed(fields) if field.name in ("model", "prompt")}
    headers = [Field(route, "headers", dict, specimen) for route, specimen in plainest.items()]
    cases = [Case(field, limit) for field in fields for limit in _filling(field)]
    gaps = []
    for limit in limits:
        fitting = [field for field in (*fields, *headers) if re.fullmatch(limit.where, f"{field.route} {field.name}")]
        cases += [Case(field, limit) for field in fitting]
        gaps += [] if fitting else [f"the limit on {limit.where} fits no field"]
    return list({case.name: case for case in reversed(cases)}.values())[::-1], gaps


def _filling(field):
    def filled(shape, most, make):
        return Limit("", shape, most, make, may_be_refused=True)

    given, is_http = value_at(field.specimen, field.path), field.route.startswith("/")
    if field.kind is list or isinstance(given, list):
        items = given or [9 if keys_of(field.path)[-1] in _NUMBERS else "a"]
        text = json.dumps(items[-1], separators=(",", ":"))
        parts = text.count('"') // 2 + text.count("{") + text.count("[")
        most = (MAX_PARTS - 200) // parts if parts else MAX_VALUES - 200
        most = most if is_http else _MOST_FIELDS // (1 + text.count(":")) if parts else MAX_NUMBERS - 10
        if field.name != "steers":
            yield filled(
                "full of items", min(most, BYTES // (len(text) + is_http)), lambda size, _: items + items[-1:] * size
            )
    elif field.kind is dict:
        most, key = (MAX_PARTS - 200, str) if is_http else (_MOST_FIELDS // 3, int)
        yield filled("full of keys", most, lambda size, _: (given or {}) | dict.fromkeys(map(key, range(size)), 1))
    elif field.kind is bytes:
        yield filled("full of bytes", BYTES, lambda size, _: bytes(size))
    else:
        yield filled("full of text", BYTES, wide_json if is_http else wide)


def _budget(route):
    return {"/v1/responses": "max_output_tokens"}.get(route, "max_tokens" if "/" in route else "stopping.max_tokens")
