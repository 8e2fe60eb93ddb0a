"""What calls give back, as OpenAI's JSON."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from service.calls.call import Call
from service.calls.validation import Request
from service.http.logprobs import Speller, chat_logprobs, completion_logprobs
from service.http.order import Order
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb

Json = dict[str, Any]

# All ASCII: some readers of an event stream would take U+2028 for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def encode(value: Json) -> bytes:
    return _encode(value).encode()


def event(value: Json) -> bytes:
    return f"data: {_encode(value)}\n\n".encode()


class Replies:
    """Use it only once every call has started."""

    def __init__(self, order: Order, calls: Sequence[Call], served: LoadedModel) -> None:
        self._order, self._calls, self._vocabulary = order, calls, served.model.vocabulary
        kind = "chat.completion" + ".chunk" * order.stream if order.chat else "text_completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if order.chat else 'cmpl'}-{calls[0].id}",
            "object": kind,
            "created": int(time.time()),
            "model": order.model or served.name,
            "system_fingerprint": served.fingerprint,
        } | ({"usage": None} if order.include_usage else {})
        # For each choice that has had its first part.
        self._spellers: dict[int, Speller] = {}
        self._written = [0] * len(calls)

    def whole(self, deltas: Sequence[pb.Delta]) -> Json:
        choices = [self._choice(index, delta) | self._ending(index) for index, delta in enumerate(deltas)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: pb.Delta, last: bool) -> bytes:
        """Nothing, where all that has come is held text."""
        self._written[index] += len(delta.token_ids)
        news = delta.text or delta.reasoning_text or delta.logprobs or delta.eos_probabilities or delta.prompt_logprobs
        if not (news or last):
            return b""
        head, opening = self._head, b""
        if self._order.running_usage:
            head = head | {"usage": _counts(len(self._calls[index].request.tokens), self._written[index])}
        if self._order.chat and index not in self._spellers:
            # The role goes alone, as OpenAI sends it: its SDK counts the logprobs of a first chunk twice.
            opening = event(head | {"choices": [self._choice(index, pb.Delta())]})
        choice = self._choice(index, delta)
        return opening + event(head | {"choices": [choice | self._ending(index) if last else choice]})

    def last_chunks(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()}) if self._order.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _choice(self, index: int, delta: pb.Delta) -> Json:
        call, first = self._calls[index], index not in self._spellers
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if first:
            assert call.started is not None
            self._spellers[index] = self._speller(call.request)
            warnings = [self._order.rename(warning, index) for warning in call.started.warnings]
            choice["started"] = _exactly(call.started) | {"seed": call.started.seed, "warnings": warnings}
        if delta.eos_probabilities:
            choice["eos_probabilities"] = list(delta.eos_probabilities)
        trace = {"reasoning_content": delta.reasoning_text} if delta.reasoning_text else {}
        if not self._order.chat:
            return choice | trace | self._completion(index, delta, echo=first and self._order.echo)
        if call.request.logprobs:
            choice["logprobs"] = chat_logprobs(self._vocabulary, delta.logprobs)
        message = ({"role": "assistant"} if first else {}) | {"content": delta.text} | trace
        return choice | {"delta" if self._order.stream else "message": message}

    def _speller(self, request: Request) -> Speller:
        resume = request.resume
        if not (resume and request.logprobs):
            return Speller(self._vocabulary, request.tokens)
        # This part's text begins with what the last one held back.
        speller = Speller(self._vocabulary, request.prompt, -resume.answer_sent - resume.trace_sent)
        speller.spell(resume.tokens)
        return speller

    def _completion(self, index: int, delta: pb.Delta, echo: bool) -> Json:
        request = self._calls[index].request
        prompt, offsets = self._echo(index) if echo else ("", [])
        if not request.logprobs:
            return {"text": prompt + delta.text}
        offsets += self._spellers[index].spell(delta.token_ids)[1]
        scores, first = [*delta.prompt_logprobs, *delta.logprobs], request.prompt[0] if echo else None
        return {"text": prompt + delta.text, "logprobs": completion_logprobs(self._vocabulary, scores, offsets, first)}

    def _echo(self, index: int) -> tuple[str, list[int]]:
        tokens = self._calls[index].request.prompt
        spelled, offsets = Speller(self._vocabulary).spell(tokens, with_special=True)
        text = self._order.starts[index].prompt or spelled
        self._spellers[index] = Speller(self._vocabulary, tokens, len(text))
        # The tokenizer may have put a BOS or a space before the caller's text.
        added = max(spelled.rfind(text), 0)
        return text, [min(max(offset - added, 0), len(text)) for offset in offsets]

    def _ending(self, index: int) -> Json:
        finish = self._calls[index].finish
        assert finish is not None
        return {"finish_reason": "length" if finish.truncated else "stop", "finish": _exactly(finish)}

    def _usage(self) -> Json:
        usages = [call.finish.usage for call in self._calls if call.finish is not None]
        prompts = usages[:: self._order.n]
        read, written = sum(usage.prompt_tokens for usage in prompts), sum(usage.completion_tokens for usage in usages)
        return _counts(read, written) | {
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_prompt_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
        }


def _counts(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _exactly(message: Message) -> Json:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
