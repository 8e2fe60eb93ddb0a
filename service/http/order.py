"""What one HTTP request asks for, and how to speak of its fields to the caller."""

from __future__ import annotations

import re
from dataclasses import dataclass

from service.errors import CallError, Status
from service.http.errors import Refusal
from stopline.v1 import generation_pb2 as pb

_SAMPLING = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_STOPPING = ("min_tokens", "stop_token_ids", "stop_patterns", "ignore_eos", "fail_on_truncation", "land_within")
_MORE_STOPPING = ("repetition", "eos_bias", "eos_ramp", "max_time_ms")
# Fields that go into a Start as they are, and where.
PATHS = {
    **{key: f"sampling.{key}" for key in _SAMPLING},
    **{key: f"stopping.{key}" for key in (*_STOPPING, *_MORE_STOPPING)},
    **{key: key for key in ("reasoning", "format", "resumable", "trace_eos", "cache_salt")},
    "include_stop_str_in_output": "stopping.include_stop",
}


@dataclass(frozen=True, slots=True)
class Order:
    chat: bool
    model: str | None
    # `n` for the first prompt, then `n` for the next.
    starts: tuple[pb.Start, ...]
    n: int
    stream: bool
    include_usage: bool
    # Whether each chunk has its choice's usage so far.
    running_usage: bool
    echo: bool
    # The caller's names for fields of a Start, where they differ by more than a prefix.
    names: dict[str, str]

    def rename(self, message: str, choice: int) -> str:
        """One of the front's messages, with its fields named as this caller knows them."""
        prompt = f"prompt[{choice // self.n}]" if len(self.starts) > self.n else "prompt"
        names = self.names | {"tokens.ids": prompt, "chat.messages": "messages", "chat:": "messages:"}
        # What is in quotes is the caller's own text.
        pattern = r"""(?<!\w)(['"]).*?\1|^prompt\b|(?:sampling|stopping)\.(?!stop_strings|include_stop|max_tokens)|"""
        return re.sub(
            pattern + "|".join(map(re.escape, names)),
            lambda found: found[0] if found[1] else prompt if found[0] == "prompt" else names.get(found[0], ""),
            message,
        )

    def reword(self, error: CallError, choice: int) -> CallError:
        if error.status is not Status.INVALID_ARGUMENT:
            return error
        message = self.rename(str(error), choice)
        first = re.match(r"(?:the (?:number|length) of )?((\w+)[\w.\[\]]*)", message)
        known = {*PATHS, "prompt", "messages", "logit_bias", "top_k", "resume_token"}
        known |= {name.partition(".")[0] for name in self.names.values()}
        # Callers shorten their history when they see OpenAI's code for this.
        too_long = re.match(r"[^'\"]* the model's context is \d+: shorten", message)
        code = "context_length_exceeded" if too_long else "invalid_argument"
        return Refusal(message, code=code, param=first[1] if first and first[2] in known else None)
