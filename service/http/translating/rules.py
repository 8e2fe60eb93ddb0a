"""Reads the sampling and stopping options, under vLLM's names where it has them."""

from __future__ import annotations

import re
from collections.abc import Container

from service.calls.validation import MAX_PRIORITY
from service.http.errors import refuse
from service.http.fields import Fields, check_length, checked, checked_list, shown
from service.http.options import OPTIONS
from service.http.translating.translation import Translation
from stopline.v1 import generation_pb2 as pb

_OWN_FORMS = ("seed", "top_k", "logit_bias", "max_tokens", "stop_strings", "include_stop")
# Fields that go into a Start as they are, and where.
PATHS = {key: path for key, path in OPTIONS.items() if key not in _OWN_FORMS}
PATHS["include_stop_str_in_output"] = "stopping.include_stop"


def read_options(body: Fields, into: Translation, but: Container[str] = ()) -> None:
    """Read all options but `max_tokens` and the stop strings. `but` lists keys that the protocol reads itself."""
    for key, path in PATHS.items():
        if key not in but:
            body.take_into(key, into.rules, path)
    _read_sampling(body, into.rules)
    into.rules.priority = body.take_count("priority", -MAX_PRIORITY, MAX_PRIORITY) or 0


def read_stop(body: Fields, into: Translation, key: str = "stop") -> None:
    into.names["stopping.stop_strings"] = key
    if (stop := body.take_any(key)) is not None:
        if not isinstance(stop, str | list):
            raise refuse(key, f"is {shown(stop)} but must be a string or a list")
        check_length(key, "stop_strings", stop)
        into.rules.stopping.stop_strings.extend(checked_list(key, [stop] if isinstance(stop, str) else stop, str))


def read_thinking_budget(body: Fields, into: Translation, thinks: bool) -> None:
    key, start = "thinking_token_budget", into.rules
    # To vLLM's callers, -1 is no limit.
    if (budget := body.take_count(key, -1, 2**32 - 1)) is None:
        return
    if start.reasoning.HasField("max_tokens") and start.reasoning.max_tokens != budget:
        raise refuse(key, f"is {budget} but reasoning.max_tokens is {start.reasoning.max_tokens}: give one of them")
    if budget < 0:
        return
    if not start.HasField("reasoning"):
        if not thinks:
            # A resume may repeat its first request's fields, and the token has whatever budget that one had.
            resumed = "resume_token carries the first request's rules" if "resume_token" in body else None
            into.warnings.append(f"{key} does nothing, since {resumed or 'this model has no known reasoning markers'}")
            return
        into.names["reasoning"] = key
    start.reasoning.max_tokens, into.names["reasoning.max_tokens"] = budget, key


def _read_sampling(body: Fields, start: pb.Start) -> None:
    if (seed := body.take_count("seed", -(2**63), 2**64 - 1)) is not None:
        start.sampling.seed = seed % 2**64
    # To vLLM's callers, -1 is off.
    if (top_k := body.take_count("top_k", -1, 2**32 - 1)) is not None:
        start.sampling.top_k = max(top_k, 0)
    biases = body.take("logit_bias", dict) or {}
    check_length("logit_bias", "logit_bias", biases)
    for token, bias in biases.items():
        if not re.fullmatch("[0-9]{1,9}", token):
            raise refuse("logit_bias", f"has the key {shown(token)} but each must be a token's id")
        start.sampling.logit_bias[int(token)] = checked(f"logit_bias[{token}]", bias, float)
