"""Writes the calls' output as an OpenAI completion or chat completion, or as its stream of chunks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from service.calls.validation import Request
from service.errors import CallError
from service.http.errors import Unfinished
from service.http.long_json import joined, json_list
from service.http.protocol import KEEP_ALIVE, AcceptedChoice, Json, event
from service.http.translating.logprobs import Columns, TextOffsets, chat_logprobs, completion_logprobs, prompt_logprobs
from service.http.translating.outputs import ended_in_calls, finish_json, openai_error, started_json
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    chat: bool
    # The name by which the caller asked for the model.
    model: str | None
    n: int
    stream: bool
    include_usage: bool
    # Whether each chunk has its choice's usage so far.
    running_usage: bool
    echo: bool
    strict: bool


class _Echo(NamedTuple):
    text: str
    logprobs: Columns


class CompletionWriter:
    def __init__(
        self, options: ReplyOptions, starts: Sequence[pb.Start], choices: Sequence[AcceptedChoice], loaded: LoadedModel
    ) -> None:
        self._options, self._starts, self._choices = options, starts, choices
        self._vocabulary = loaded.model.vocabulary
        kind = "chat.completion" + ".chunk" * options.stream if options.chat else "text_completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if options.chat else 'cmpl'}-{choices[0].started.request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": options.model or loaded.name,
            "system_fingerprint": loaded.fingerprint,
        } | ({"usage": None} if options.include_usage else {})
        # For each choice that has had its first part.
        self._offsets: dict[int, TextOffsets] = {}
        self._echoes: dict[tuple[int, int], _Echo] = {}
        self._written, self._calls_sent = [0] * len(choices), [0] * len(choices)
        self._usages = [pb.Usage()] * len(choices)

    def whole(self, deltas: Sequence[pb.Delta], finishes: Sequence[pb.Finish]) -> Json:
        choices = [self._choice(index, delta, "message") for index, delta in enumerate(deltas)]
        for index, (choice, delta) in enumerate(zip(choices, deltas, strict=True)):
            choice |= self._end(index, finishes[index])
            if self._options.chat:
                # OpenAI's schema requires it.
                choice["message"]["refusal"] = None
            if delta.tool_calls:
                choice.get("message", choice)["tool_calls"] = list(map(_call, delta.tool_calls))
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: pb.Delta, finish: pb.Finish | None) -> bytes:
        """Returns no event if the new tokens gave nothing to show, as when their text is held back."""
        self._written[index] += len(delta.token_ids)
        echoes = index not in self._offsets and self._choices[index].prompt_scores.rows
        news = delta.text or delta.reasoning_text or delta.logprobs or delta.eos_probabilities or echoes
        if not (news or delta.tool_calls) and finish is None:
            return b""
        head, parts = self._head, []
        if self._options.running_usage:
            head = head | {"usage": _counts(len(self._choices[index].request.tokens), self._written[index])}
        if self._options.chat and index not in self._offsets:
            # The role goes alone, as OpenAI sends it: its SDK counts the logprobs of a first chunk twice.
            parts.append(self._choice(index, pb.Delta()))
        if news or not delta.tool_calls:
            parts.append(self._choice(index, delta))
        # Some clients read only the first call of a chunk, and others none in the chunk that has a finish_reason.
        parts += [self._call_chunk(index, call) for call in delta.tool_calls]
        if finish is not None:
            if delta.tool_calls:
                parts.append(self._choice(index, pb.Delta()))
            parts[-1] |= self._end(index, finish)
        return b"".join([event(head | {"choices": [part]}) for part in parts])

    def last_chunks(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()}) if self._options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def keep_alive(self) -> bytes:
        # Only a tool call causes a long silence. Without tools, the reader may be a simple one that fails on comments.
        return KEEP_ALIVE if self._choices[0].request.rules.tools else b""

    def error_event(self, error: CallError) -> bytes:
        return event(error_body(error))

    def _choice(self, index: int, delta: pb.Delta, key: str = "delta") -> Json:
        accepted, first = self._choices[index], index not in self._offsets
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if first:
            self._offsets[index] = self._start_offsets(accepted.request)
            choice["started"] = started_json(accepted)
        if delta.eos_probabilities:
            choice["eos_probabilities"] = json_list(delta.eos_probabilities)
        trace = {"reasoning_content": delta.reasoning_text} if delta.reasoning_text else {}
        if not self._options.chat:
            return choice | trace | self._completion(index, delta, echo=first and self._options.echo)
        if accepted.request.logprobs:
            choice["logprobs"] = chat_logprobs(self._vocabulary, delta.logprobs)
        # Null, so that a message of nothing but calls has no content, also once a client has joined its chunks.
        only_calls = delta.tool_calls if key == "message" else accepted.request.rules.tools
        content = None if only_calls and not delta.text else delta.text
        return choice | {key: ({"role": "assistant"} if first else {}) | {"content": content} | trace}

    def _call_chunk(self, index: int, call: pb.ToolCall) -> Json:
        """Clients use `index` as a position in this reply's list, so it starts from 0 even after a resume."""
        choice = self._choice(index, pb.Delta())
        choice.get("delta", choice)["tool_calls"] = [{"index": self._calls_sent[index]} | _call(call)]
        self._calls_sent[index] += 1
        return choice

    def _start_offsets(self, request: Request) -> TextOffsets:
        resume = request.resume
        if not (resume and request.logprobs):
            return TextOffsets(self._vocabulary, request.tokens)
        # This part's text begins with what the last one held back.
        offsets = TextOffsets(self._vocabulary, request.prompt, -resume.answer_sent - resume.trace_sent)
        offsets.spell(resume.tokens)
        return offsets

    def _completion(self, index: int, delta: pb.Delta, echo: bool) -> Json:
        request, prompt = self._choices[index].request, self._echo(index) if echo else _Echo("", {})
        if echo:
            self._offsets[index] = TextOffsets(self._vocabulary, request.prompt, len(prompt.text))
        if not request.logprobs:
            return {"text": prompt.text + delta.text}
        own = completion_logprobs(self._vocabulary, delta.logprobs, self._offsets[index].spell(delta.token_ids)[1])
        logprobs = {key: joined(prompt.logprobs[key], column) for key, column in own.items()} if echo else own
        return {"text": prompt.text + delta.text, "logprobs": logprobs}

    def _echo(self, index: int) -> _Echo:
        """The echoed prompt, made once for all of its choices."""
        accepted, number = self._choices[index], index // self._options.n
        tokens, rows = accepted.request.prompt, accepted.prompt_scores.rows
        if (key := (number, len(rows))) not in self._echoes:
            spelled, offsets = TextOffsets(self._vocabulary).spell(tokens, with_special=True)
            text = self._starts[index].prompt or spelled
            # The tokenizer may have put a BOS or a space before the caller's text.
            added = max(spelled.rfind(text), 0)
            offsets = [min(max(offset - added, 0), len(text)) for offset in offsets]
            logprobs = prompt_logprobs(self._vocabulary, tokens, rows, offsets) if accepted.request.logprobs else {}
            self._echoes[key] = _Echo(text, logprobs)
        return self._echoes[key]

    def _end(self, index: int, finish: pb.Finish) -> Json:
        self._usages[index] = finish.usage
        unfinished = finish.truncated or (self._options.strict and finish.reasoning_open)
        reason = "tool_calls" if self._options.chat and ended_in_calls(finish) else "length" if unfinished else "stop"
        return {"finish_reason": reason, "finish": finish_json(finish)}

    def _usage(self) -> Json:
        usages, prompts = self._usages, self._usages[:: self._options.n]
        read, written = sum(usage.prompt_tokens for usage in prompts), sum(usage.completion_tokens for usage in usages)
        return _counts(read, written) | {
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_prompt_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
        }


def error_body(error: CallError) -> Json:
    # Within `error`, since that is all that the SDKs' exceptions keep.
    replaced = {key: error.reply[key] for key in ("choices", "usage")} if isinstance(error, Unfinished) else {}
    return {"error": openai_error(error) | replaced}


def _call(call: pb.ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _counts(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
