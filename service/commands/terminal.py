"""Showing a generation: the answer on standard output, and everything else on standard error."""

from __future__ import annotations

import io
import json
import os
import re
import sys
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from stopline.v1 import generation_pb2 as pb

DIM, YELLOW, RED = "2", "1;33", "1;31"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# JSON allows these in a string, but some readers end a line at them.
LINE_SEPARATORS = {ord(separator): f"\\u{ord(separator):04x}" for separator in "\x85\u2028\u2029"}
_CUT_CHARACTERS_SHOWN = 200
_CAUSES = {
    "EOS": "the model ended its answer",
    "STOP_STRING": "stop string",
    "STOP_TOKEN": "stop token",
    "STOP_PATTERN": "stop pattern matched",
    "FORMAT_COMPLETE": "the format is complete",
    "TOOL_CALL": "the one call allowed is complete",
    "MAX_TOKENS": "the budget ran out",
    "CONTEXT": "the context is full",
    "TIME": "the time ran out",
    "REPETITION": "the model was repeating itself",
    "CANCELLED": "cancelled",
    "SHUTDOWN": "the server shut down",
}


class Terminal:
    """Writes to both streams, and ends a line that one left open before the other writes."""

    def __init__(self) -> None:
        self._open_line: TextIO | None = None
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A file or a pipe gets the exact text, whatever the locale. A terminal gets what it can show.
            sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")

    def answer(self, text: str) -> None:
        self._write(sys.stdout, text)

    def aside(self, text: str) -> None:
        """Show reasoning text, dimmed."""
        self._write(sys.stderr, text, DIM)

    def beside_calls(self, text: str) -> None:
        """Show the answer's text on standard error, since on standard output it could be mistaken for a tool call."""
        self._write(sys.stderr, text)

    def call(self, call: pb.ToolCall) -> None:
        """One line of JSON. The arguments are not parsed and written again, which could change a number."""
        arguments = re.sub("[\r\n]", " ", call.arguments).translate(LINE_SEPARATORS)
        line = f'{{"id": {json.dumps(call.id)}, "name": {json.dumps(call.name)}, "arguments": {arguments}}}\n'
        self._write(sys.stdout, line)

    def line(self, text: str, style: str = DIM) -> None:
        self._end_line()
        self._write(sys.stderr, text + "\n", style)

    def ending(self, finish: pb.Finish) -> None:
        if finish.HasField("cut_call"):
            name, text = finish.cut_call.name, finish.cut_call.text
            shown = repr(text[:_CUT_CHARACTERS_SHOWN]) + "..." * (len(text) > _CUT_CHARACTERS_SHOWN)
            self.line(f"a call{f' of {name}' if name else ''} was cut, and is left out: {shown}", YELLOW)
        self.line(f"[{explain(finish)}]", YELLOW if finish.truncated or finish.reasoning_open else DIM)

    def _write(self, stream: TextIO, text: str, style: str = "") -> None:
        if not text:
            return
        if self._open_line is not stream:
            self._end_line()
        self._open_line = None if text.endswith("\n") else stream
        if stream.isatty():
            # A model's text must not be able to drive the terminal.
            text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
            if style and not os.environ.get("NO_COLOR"):
                text = f"\x1b[{style}m{text}\x1b[0m"
        stream.write(text)
        stream.flush()

    def _end_line(self) -> None:
        # On standard error, so that a file of the answer holds the answer alone.
        if self._open_line is not None:
            print(file=sys.stderr, flush=True)
        self._open_line = None


def explain(finish: pb.Finish) -> str:
    """Why a generation ended, as one line for a person."""
    from service.telemetry.finishes import reason_name

    reason = reason_name(finish)
    cause = _CAUSES.get(reason, "")
    if finish.matched_text:
        cause += f" {finish.matched_text!r}"
    elif reason == "STOP_TOKEN":
        cause += f" {finish.matched_token_id}"
    notes = {
        "landed on a clean end": finish.landed,
        f"first cut at {finish.cut_pointer or 'the root'}": finish.HasField("cut_pointer"),
        "the thinking was cut": finish.reasoning_cut,
        "the thinking never closed, so there is no answer": finish.reasoning_open,
        f"{finish.tool_calls} tool call{'s' * (finish.tool_calls != 1)}": finish.tool_calls > 0,
    }
    count = finish.usage.completion_tokens
    parts = [
        f"{reason}: {cause}",
        *(note for note, holds in notes.items() if holds),
        f"{count} token{'s' * (count != 1)}",
    ]
    return ("TRUNCATED by " if finish.truncated else "") + "; ".join(parts)
