"""Stream one answer from a running server, and say why it ended.

The answer goes to standard output and all else to standard error. Exit status: 0 for a complete answer, 3 for a
truncated one, 1 for an error, 2 for bad flags. At a terminal, Ctrl-C cancels, and these lines steer: "wrap",
"budget N", "stop TEXT".
"""

from __future__ import annotations

import argparse
import os
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from service.commands.start_flags import add_start_flags, read_file, read_text, start_from, text
from service.commands.terminal import RED, YELLOW, Terminal
from service.settings import DEFAULT_PORT, some_seconds, whole_number

if TYPE_CHECKING:
    from stopline.v1 import generation_pb2 as pb

TRUNCATED = 3


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", type=text, help="the user's message; - reads standard input")
    server = os.environ.get("STOPLINE_SERVER") or f"127.0.0.1:{DEFAULT_PORT}"
    add("--server", default=server, metavar="HOST:PORT", help="or STOPLINE_SERVER (default: %(default)s)")
    add("--system", type=text, metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="send the prompt as it is, with no chat template")
    add("--thinking", action=argparse.BooleanOptionalAction, help="the chat template's switch for reasoning")
    add("--timeout", type=some_seconds, metavar="SECONDS", help="the call's deadline; the text so far is kept")
    add("--save-resume", type=Path, metavar="FILE", help="write a resume token here if the answer is truncated")
    add("--resume", type=read_file, metavar="FILE", help="go on from a resume token, in place of a prompt")
    add("--json", action="store_true", help="print each reply as a line of JSON")
    add("--trace-eos", action="store_true", help="show each token's probability of ending")
    add("--logprobs", type=whole_number(0), metavar="N", help="with --json: log probabilities, and the N likeliest")
    add_start_flags(parser)
    parser.set_defaults(refuse=parser.error)


def run(flags: argparse.Namespace) -> int:
    import grpc

    from stopline.v1 import generation_pb2 as pb
    from stopline.v1.generation_pb2_grpc import GenerationServiceStub

    if (flags.prompt is None) == (flags.resume is None):
        flags.refuse("give a prompt or --resume, and not both")
    if (flags.raw or flags.resume is not None) and (flags.system is not None or flags.thinking is not None):
        flags.refuse("--system and --thinking are for a chat, so they cannot go with --raw or --resume")
    if flags.logprobs is not None and not flags.json:
        flags.refuse("--logprobs needs --json")
    if flags.save_resume and (flags.save_resume.is_dir() or not os.access(flags.save_resume.parent, os.W_OK)):
        flags.refuse(f"--save-resume: cannot write {flags.save_resume}")
    terminal = Terminal()
    requests: queue.SimpleQueue[pb.GenerateRequest | None] = queue.SimpleQueue()
    finish = None
    with grpc.insecure_channel(flags.server, [("grpc.max_receive_message_length", -1)]) as channel:
        stub = GenerationServiceStub(channel)
        try:
            chats = not flags.raw and stub.Describe(pb.DescribeRequest(), timeout=10).has_chat_template
            requests.put(pb.GenerateRequest(start=_start(flags, chats)))
            _pass_on_steering(requests, terminal, reads_lines=flags.prompt != "-")
            for reply in stub.Generate(iter(requests.get, None), timeout=flags.timeout):
                _show(reply, flags, terminal)
                finish = reply.finish if reply.HasField("finish") else finish
        except grpc.RpcError as error:
            if finish is None:
                terminal.line(f"error: {_explain_error(error, flags.server)}", RED)
                return 1
        finally:
            requests.put(None)
    assert finish is not None
    terminal.ending(finish)
    if flags.save_resume and finish.resume_token:
        flags.save_resume.write_bytes(finish.resume_token)
        terminal.line(f"go on with: stopline generate --resume {flags.save_resume}")
    return TRUNCATED if finish.truncated else 0


def _start(flags: argparse.Namespace, chats: bool) -> pb.Start:
    start = start_from(flags)
    start.resumable, start.trace_eos = flags.save_resume is not None, flags.trace_eos
    if flags.logprobs is not None:
        start.logprobs.SetInParent()
        start.logprobs.top = flags.logprobs
    if flags.resume is not None:
        start.resume_token = flags.resume
        return start
    try:
        prompt = read_text(sys.stdin.buffer.read(), "standard input") if flags.prompt == "-" else flags.prompt
    except argparse.ArgumentTypeError as error:
        flags.refuse(str(error))
    if not chats and flags.system is None and flags.thinking is None:
        start.prompt = prompt
        return start
    if flags.system is not None:
        start.chat.messages.add(role="system", content=flags.system)
    start.chat.messages.add(role="user", content=prompt)
    if flags.thinking is not None:
        start.chat.enable_thinking = flags.thinking
    return start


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
                    requests.put(pb.GenerateRequest(steer=pb.Steer(add_stop_strings=[stop])))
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


def _show(reply: pb.GenerateResponse, flags: argparse.Namespace, terminal: Terminal) -> None:
    if flags.json:
        from google.protobuf.json_format import MessageToJson

        print(MessageToJson(reply, preserving_proto_field_name=True, indent=None), flush=True)
        return
    for warning in reply.started.warnings:
        terminal.line(f"warning: {warning}", YELLOW)
    terminal.aside(reply.delta.reasoning_text)
    terminal.answer(reply.delta.text)
    for token, probability in zip(reply.delta.token_ids, reply.delta.eos_probabilities, strict=False):
        terminal.line(f"token {token}: probability of ending {probability:.4f}")


def _explain_error(error: Any, server: str) -> str:
    status, details = error.code().name, error.details() or ""
    if status == "UNAVAILABLE" and ("connect" in details or "resolv" in details):
        return f"no server answers at {server}: start one with `stopline serve`, or pass --server"
    return f"{status}: {details}"
