"""Stream one answer from a server, and say why it ended.

If the server is still loading its model, this waits.
The answer goes to standard output and all else to standard error. With --tools, standard output has the calls alone,
each a line of JSON. Exit status: 0 for a complete answer, 3 for a truncated one or none, 1 for an error, 2 for bad
flags. At a terminal, Ctrl-C cancels, and these lines steer: "wrap", "budget N", "stop TEXT".
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import os
import queue
import shlex
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from service.commands import connection
from service.commands.start_flags import (
    add_chat_flags,
    add_start_flags,
    check_start_flags,
    escaped,
    read_file,
    read_text,
    start_from,
    text,
)
from service.commands.terminal import RED, YELLOW, Terminal
from service.commands.tool_flags import add_tool_flags, check_tool_flags, tools_from
from service.settings import some_seconds, whole_number

if TYPE_CHECKING:
    from stopline.v1 import generation_pb2 as pb

TRUNCATED = 3
# gRPC takes a deadline that overflows its clock for one that has passed.
LONGEST_TIMEOUT = 1e8


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", type=text, help="the user's message; - reads standard input")
    add_chat_flags(parser)
    add("--raw", action="store_true", help="send the prompt as it is, with no chat template")
    add("--timeout", type=some_seconds, metavar="SECONDS", help="the deadline, with any wait for the model to load")
    add("--save-resume", type=Path, metavar="FILE", help="write a resume token here if the answer is truncated")
    add("--resume", type=_resume_token, metavar="FILE", help="go on from a resume token, in place of a prompt")
    add("--json", action="store_true", help="print each reply as a line of JSON")
    add("--trace-eos", action="store_true", help="show each token's probability of ending")
    add("--logprobs", type=whole_number(0), metavar="N", help="with --json: log probabilities, and the N likeliest")
    connection.add_connection_flags(parser)
    add_start_flags(parser)
    add_tool_flags(parser)


def check_flags(flags: argparse.Namespace) -> None:
    if (flags.prompt is None) == (flags.resume is None):
        flags.refuse("give a prompt or --resume, and not both")
    if (flags.raw or flags.resume is not None) and (flags.system is not None or flags.thinking is not None):
        flags.refuse("--system and --thinking are for a chat, so they cannot go with --raw or --resume")
    if flags.logprobs is not None and not flags.json:
        flags.refuse("--logprobs needs --json")
    check_start_flags(flags)
    check_tool_flags(flags)
    if (path := flags.save_resume) and (
        path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        flags.refuse(f"--save-resume: cannot write {path}")
    connection.check_connection_flags(flags)


def run(flags: argparse.Namespace) -> int:
    check_flags(flags)

    import grpc

    from stopline.v1 import generation_pb2 as pb
    from stopline.v1.generation_pb2_grpc import GenerationServiceStub

    terminal, metadata = Terminal(), connection.metadata()
    timeout = flags.timeout and min(flags.timeout, LONGEST_TIMEOUT)
    requests: queue.SimpleQueue[pb.GenerateRequest | None] = queue.SimpleQueue()
    finish = failure = None
    served, waited = connection.wait_for_model(flags, [flags.server], timeout)
    with connection.open_channel(flags) as channel:
        stub = GenerationServiceStub(channel)
        try:
            start = start_from(flags, not flags.raw and served.has_chat_template, tools_from(flags))
            may_call = _may_call(start)
            requests.put(pb.GenerateRequest(start=start))
            _pass_on_steering(requests, terminal, reads_lines=flags.prompt != "-")
            for reply in stub.Generate(iter(requests.get, None), timeout and timeout - waited, metadata):
                _show(reply, flags, terminal, may_call)
                finish = reply.finish if reply.HasField("finish") else finish
        except grpc.RpcError as error:
            # Once the Finish is here, a lost connection has cost nothing.
            if finish is None or error.code() is grpc.StatusCode.OUT_OF_RANGE:
                failure = f"error: {connection.explain(error.code(), error.details() or '', flags.server)}"
        finally:
            requests.put(None)
    if finish is not None:
        terminal.ending(finish)
    if failure or finish is None:
        terminal.line(failure or "error: the call ended with no Finish", RED)
    if finish is None or (flags.save_resume and not _save(finish.resume_token, flags, terminal)):
        return 1
    return TRUNCATED if finish.truncated or finish.reasoning_open else 0


def _may_call(start: pb.Start) -> bool:
    """Whether the model may call a tool, in which case standard output is kept for the calls."""
    import msgpack
    from google.protobuf.message import DecodeError

    from stopline.v1 import generation_pb2 as pb

    if start.resume_token:
        # The token carries the tools. It is opened by hand because the server's reader is slow to import, and a damaged
        # token is left for the server to refuse.
        with contextlib.suppress(msgpack.UnpackException, DecodeError, ValueError, TypeError, LookupError):
            start = pb.Start.FromString(msgpack.unpackb(msgpack.unpackb(start.resume_token)["body"])["start"])
    return start.HasField("tools") and start.tools.choice != pb.TOOL_CHOICE_NONE


def _resume_token(name: str) -> bytes:
    """A token's bytes, or their base64 as JSON output has it."""
    data = read_file(name)
    try:
        return base64.b64decode("".join(read_text(data, name).split()).strip('"'), validate=True)
    except (ValueError, argparse.ArgumentTypeError):
        return data


def _save(token: bytes, flags: argparse.Namespace, terminal: Terminal) -> bool:
    path: Path = flags.save_resume
    try:
        if token:
            # Only its owner may read it, since a token holds the prompt and the answer.
            with open(path, "wb", opener=lambda name, mode: os.open(name, mode, 0o600)) as file:
                file.write(token)
            words = ["--server", flags.server, "--resume", str(path), "--save-resume", str(path)]
            terminal.line(f"go on with: stopline generate {shlex.join(words)}")
        elif path.is_file() and path.read_bytes() == flags.resume:
            # The answer is complete, and resuming from the old token again would repeat its last part.
            path.unlink()
    except OSError as error:
        terminal.line(f"error: --save-resume: cannot write {path}: {error.strerror}", RED)
        return False
    return True


def _pass_on_steering(
    requests: queue.SimpleQueue[pb.GenerateRequest | None], terminal: Terminal, reads_lines: bool
) -> None:
    from stopline.v1 import generation_pb2 as pb

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        requests.put(pb.GenerateRequest(cancel=pb.Cancel()))

    def read_lines() -> None:
        # Unbuffered, because a thread that holds sys.stdin's lock breaks the interpreter's exit.
        while line := os.read(0, 4096):
            match line.decode(errors="replace").rstrip("\n").split(" ", 1):
                case ["wrap"]:
                    requests.put(pb.GenerateRequest(steer=pb.Steer(wrap_up=True)))
                case ["budget", count] if count.isascii() and count.isdigit() and len(count) < 10:
                    requests.put(pb.GenerateRequest(steer=pb.Steer(max_tokens=int(count))))
                case ["stop", stop] if stop:
                    requests.put(pb.GenerateRequest(steer=pb.Steer(add_stop_strings=[escaped(stop)])))
                case words if words != [""]:
                    terminal.line('to steer, type "wrap", "budget N" or "stop TEXT"', YELLOW)

    signal.signal(signal.SIGINT, cancel)
    if reads_lines and _owns_terminal():
        threading.Thread(target=read_lines, daemon=True).start()


def _owns_terminal() -> bool:
    try:
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _show(reply: pb.GenerateResponse, flags: argparse.Namespace, terminal: Terminal, may_call: bool) -> None:
    if flags.json:
        from google.protobuf.json_format import MessageToJson

        print(MessageToJson(reply, preserving_proto_field_name=True, indent=None), flush=True)
        return
    for warning in reply.started.warnings:
        terminal.line(f"warning: {warning}", YELLOW)
    terminal.aside(reply.delta.reasoning_text)
    (terminal.beside_calls if may_call else terminal.answer)(reply.delta.text)
    for call in reply.delta.tool_calls:
        terminal.call(call)
    for token, probability in zip(reply.delta.token_ids, reply.delta.eos_probabilities, strict=False):
        terminal.line(f"token {token}: probability of ending {probability:.4f}")
