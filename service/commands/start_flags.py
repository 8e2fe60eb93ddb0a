"""Flags for every field of a `Start` except its tools.

A field of `Sampling`, `Stopping`, `Reasoning` or `Format` needs only its line in `add_start_flags`: `rules_from` finds
the flag's value by the field's name, as `destination` spells it.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from service.decoding import decode_text
from service.settings import whole_number

if TYPE_CHECKING:
    from google.protobuf.descriptor import FieldDescriptor

    from stopline.v1 import generation_pb2 as pb

_count = whole_number(0)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def read_text(data: bytes, source: str) -> str:
    """UTF-8, or what a byte order mark says it is, with any line ends."""
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{source} is not UTF-8 at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:
        raise argparse.ArgumentTypeError(f"{source} has NUL bytes, as UTF-16 has: save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def read_file(name: str) -> bytes:
    try:
        return Path(name).expanduser().read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None


def text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"{value!r} is not UTF-8") from None
    return value


def escaped(value: str) -> str:
    return re.sub(r"\\([ntr\\])", lambda found: _ESCAPES[found[1]], text(value))


def _file_text(name: str) -> str:
    return read_text(read_file(name), name)


def _schema(value: str) -> str:
    return text(value) if value.lstrip().startswith("{") else _file_text(value)


def _priority(value: str) -> int:
    if not re.fullmatch(r"[-+]?([0-9]{1,2}|100)", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a whole number from -100 to 100")
    return int(value)


def _numbers(metavar: str, **readers: Callable[[str], float]) -> dict[str, Any]:
    """For a flag that holds a whole message. `readers` has the message's fields, in the order of `metavar`."""

    def read(value: str) -> dict[str, float]:
        try:
            words = re.split("[:=]", value)
            return {name: readers[name](word) for name, word in zip(readers, words, strict=True)}
        except (ValueError, argparse.ArgumentTypeError):
            raise argparse.ArgumentTypeError(f"{value!r} is not {metavar}") from None

    return {"type": read, "metavar": metavar}


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", type=text, metavar="TEXT", help="a system message")
    add("--thinking", action=argparse.BooleanOptionalAction, help="the chat template's switch for reasoning")


def add_start_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--priority", type=_priority, metavar="N", help="-100 to 100: a caller's lower calls go first")
    add = parser.add_argument_group("stopping").add_argument
    tokens: dict[str, Any] = {"type": _count, "metavar": "N"}
    add("--max-tokens", **tokens, help="the most tokens to generate (default: the server's cap)")
    add("--min-tokens", **tokens, help="no end or stop within this many tokens")
    add_many = partial(add, action="append")
    add_many(
        "--stop", dest="stop_strings", type=escaped, metavar="TEXT", help=r"a stop string, with \n \t \r \\; repeatable"
    )
    add_many("--stop-token", dest="stop_token_ids", type=_count, metavar="ID", help="a stop token; repeatable")
    add_many("--stop-pattern", dest="stop_patterns", type=text, metavar="REGEX", help="a stop pattern; repeatable")
    add("--include-stop", action="store_true", help="keep the stop in the text")
    add("--ignore-eos", action="store_true", help="go on past end tokens")
    add("--land-within", **tokens, help="in the last N tokens, end at a sentence's end")
    repetition = _numbers("PERIOD:REPEATS", max_period=_count, repeats=_count)
    add("--repetition", **repetition, help="end when a block repeats")
    add("--eos-bias", type=float, metavar="X", help="added to each end token's logit")
    ramp = _numbers("START:TARGET:BIAS", start_tokens=_count, target_tokens=_count, bias=float)
    add("--eos-ramp", **ramp, help="a bias that rises with the length")
    add("--max-time-ms", **tokens, help="end after this long, keeping the text")
    add("--land-on-time", action="store_true", help="end within the time, on a sentence's end or a closed format")
    add("--fail-on-truncation", action=argparse.BooleanOptionalAction, help="have the server give OUT_OF_RANGE")

    group = parser.add_argument_group("format")
    add = group.add_mutually_exclusive_group().add_argument
    add("--json-schema", type=_schema, metavar="FILE|JSON", help="answer in JSON that fits this schema")
    add("--regex", type=text, help="answer in text that matches")
    add("--grammar", type=_file_text, metavar="FILE", help="answer in text of this grammar")
    group.add_argument("--no-landing", action="store_true", help="let a limit cut the format open")

    add = parser.add_argument_group("reasoning").add_argument
    add("--reasoning", action="store_true", help="look for reasoning even if the chat template has no markers")
    add("--reasoning-open", type=escaped, metavar="TEXT", help="the open marker (default: the model's)")
    add("--reasoning-close", type=escaped, metavar="TEXT", help="the close marker (default: the model's)")
    add("--reasoning-already-open", action="store_true", help="the prompt ends inside the reasoning")
    add("--reasoning-max-tokens", **tokens, help="the thinking budget")
    add(
        "--answer-reserve",
        dest="reasoning_answer_reserve",
        **tokens,
        help="tokens that thinking must leave for the answer",
    )

    add = parser.add_argument_group("sampling (default: the server's)").add_argument
    add("--temperature", type=float, metavar="X", help="0 is greedy")
    add("--top-k", **tokens)
    for name in ("top-p", "min-p", "repetition-penalty", "presence-penalty", "frequency-penalty"):
        add(f"--{name}", type=float, metavar="X")
    add("--logit-bias", **_numbers("ID=BIAS", key=_count, value=float), action="append", help="repeatable")
    add("--seed", type=whole_number(0, 2**64 - 1), metavar="N")


def check_start_flags(flags: argparse.Namespace) -> None:
    if flags.no_landing and flags.json_schema is flags.regex is flags.grammar is None:
        flags.refuse("--no-landing needs --json-schema, --regex or --grammar")


def start_from(flags: argparse.Namespace, chats: bool, tools: dict[str, Any] | None = None) -> pb.Start:
    """The request that `generate` sends. With `chats`, the prompt is sent as a user's message."""
    start = rules_from(flags, tools)
    start.resumable, start.trace_eos = flags.save_resume is not None, flags.trace_eos
    if flags.logprobs is not None:
        start.logprobs.SetInParent()
        start.logprobs.top = flags.logprobs
    if flags.resume is not None:
        start.resume_token = flags.resume
        return start
    prompt = read_standard_input(flags) if flags.prompt == "-" else flags.prompt
    if not chats and flags.system is None and flags.thinking is None:
        start.prompt = prompt
        return start
    if flags.system is not None:
        start.chat.messages.add(role="system", content=flags.system)
    # A file's last newline is not part of a message. A plain prompt keeps it, since the model continues from there.
    start.chat.messages.add(role="user", content=prompt.rstrip() if flags.prompt == "-" else prompt)
    if flags.thinking is not None:
        start.chat.enable_thinking = flags.thinking
    return start


def read_standard_input(flags: argparse.Namespace) -> str:
    try:
        prompt = read_text(sys.stdin.buffer.read() if sys.stdin else b"", "standard input")
    except argparse.ArgumentTypeError as error:
        flags.refuse(str(error))
    if not prompt:
        flags.refuse("standard input is empty: pipe a prompt into it")
    return prompt


def rules_from(flags: argparse.Namespace, tools: dict[str, Any] | None = None) -> pb.Start:
    """A `Start` with no input, and with `tools` and all that the flags of `add_start_flags` say."""
    from stopline.v1 import generation_pb2 as pb

    reasoning = _given(flags, pb.Reasoning.DESCRIPTOR.fields)
    return pb.Start(
        sampling=_given(flags, pb.Sampling.DESCRIPTOR.fields),
        stopping=_given(flags, pb.Stopping.DESCRIPTOR.fields),
        reasoning=reasoning if reasoning or flags.reasoning else None,
        format=_given(flags, pb.Format.DESCRIPTOR.fields) or None,
        tools=tools,
        priority=flags.priority,
    )


def destination(field: FieldDescriptor) -> str:
    """The `dest` of a field's flag. `Reasoning`'s have a prefix, since `Stopping` has a `max_tokens` too."""
    return f"reasoning_{field.name}" if field.full_name.startswith("stopline.v1.Reasoning.") else field.name


def _given(flags: argparse.Namespace, fields: Iterable[Any]) -> dict[str, Any]:
    values = {}
    for field in fields:
        value = getattr(flags, destination(field))
        # A switch that is off leaves its field unset, unless the field distinguishes false from unset.
        if value is not None and (value is not False or field.has_presence):
            is_map = field.message_type and field.message_type.GetOptions().map_entry
            values[field.name] = {entry["key"]: entry["value"] for entry in value} if is_map else value
    return values
