"""Chat at the terminal, and see why each answer ended.

Ctrl-C stops an answer. /more continues one that was cut, /undo takes back your last message, /new starts afresh, and
/quit or Ctrl-D leaves. A line that ends with a backslash goes on in the next.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from service.commands import connection
from service.commands.start_flags import (
    add_chat_flags,
    add_start_flags,
    check_start_flags,
    read_standard_input,
    rules_from,
    text,
)
from service.commands.terminal import RED, YELLOW, Terminal

if TYPE_CHECKING:
    from stopline import Client, Stream
    from stopline.v1 import generation_pb2 as pb

COMMANDS = ("/more", "/undo", "/new", "/quit")
HELP = f"Ctrl-C stops an answer. Commands: {', '.join(COMMANDS)}."


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_chat_flags(parser)
    connection.add_connection_flags(parser, embedded=True)
    add_start_flags(parser)


def run(flags: argparse.Namespace) -> int:
    check_start_flags(flags)
    terminal, typed = Terminal(), bool(sys.stdin and sys.stdin.isatty())
    lines = _typed_lines(terminal) if typed else _piped_lines(flags)
    with connection.connect(flags, patience=5) as client:
        served = client.describe(timeout=20)
        if not served.has_chat_template:
            terminal.line(f"error: {served.model} has no chat template: use `stopline generate`", RED)
            return 1
        if typed:
            terminal.line(f"{served.model}. {HELP}")
        chat = Conversation(client, flags, terminal)
        for line in lines:
            match line.lower().split():
                case []:
                    pass
                case ["/quit" | "/exit"]:
                    break
                case ["/more"]:
                    chat.go_on()
                case ["/undo"]:
                    chat.undo()
                case ["/new"]:
                    chat.forget()
                case [word, *rest] if word in COMMANDS or (not rest and re.fullmatch(r"/[a-z?]*", word)):
                    terminal.line(HELP, YELLOW)
                    chat.failed = True
                case _:
                    chat.ask(line)
            # Stop a piped chat, since its later lines may depend on the one that failed.
            if chat.failed and not typed:
                break
        chat.settle()
    return int(chat.failed and not typed)


class Conversation:
    """The chat's history, and the resume token with which /more continues the last answer."""

    def __init__(self, client: Client, flags: argparse.Namespace, terminal: Terminal) -> None:
        self._client, self._flags, self._terminal = client, flags, terminal
        self._turns: list[tuple[str, str]] = []
        # Set while the last answer can be continued. Held text is an end of it that may be the start of a stop.
        self._resume_token, self._held = b"", ""
        self._warned: set[str] = set()
        self.failed = False

    def ask(self, question: str) -> None:
        self.settle()
        start = self._start()
        if self._flags.system is not None:
            start.chat.messages.add(role="system", content=self._flags.system)
        for asked, answered in self._turns:
            start.chat.messages.add(role="user", content=asked)
            start.chat.messages.add(role="assistant", content=answered)
        start.chat.messages.add(role="user", content=question)
        if self._flags.thinking is not None:
            start.chat.enable_thinking = self._flags.thinking
        if (answer := self._answer(start)) is not None:
            self._turns.append((question, answer))

    def go_on(self) -> None:
        if not self._resume_token:
            self._terminal.line("there is no cut answer to continue", YELLOW)
            return
        start = self._start()
        start.resume_token = self._resume_token
        if (rest := self._answer(start)) is not None:
            question, answer = self._turns.pop()
            self._turns.append((question, answer + rest))

    def settle(self) -> None:
        """Give up continuing the last answer. Its held text can no longer become a stop, so it joins the answer."""
        if self._resume_token:
            question, answer = self._turns.pop()
            self._turns.append((question, answer + self._held))
            if not sys.stdout.isatty():
                self._terminal.answer(self._held + "\n")
        self._resume_token, self._held = b"", ""

    def undo(self) -> None:
        self.settle()
        self._terminal.line(f"took back: {self._turns.pop()[0]}" if self._turns else "there is nothing to take back")

    def forget(self) -> None:
        self.settle()
        self._turns = []
        self._terminal.line("a new chat")

    def _start(self) -> pb.Start:
        start = rules_from(self._flags)
        # A resumable answer cannot land (close cleanly at a limit), so flags that ask for landing switch off /more.
        closes = start.HasField("format") and not start.format.no_landing
        lands = start.stopping.land_within or start.stopping.land_on_time
        start.resumable = not (closes or lands or start.reasoning.answer_reserve)
        return start

    def _answer(self, start: pb.Start) -> str | None:
        """Show one call. None if it failed, which leaves the chat as it was."""
        from stopline import Error

        terminal, failure = self._terminal, ""
        try:
            with self._client.generate(start) as stream, _cancelling_on_ctrl_c(stream):
                for delta in stream:
                    self._warn(stream)
                    terminal.aside(delta.reasoning_text)
                    terminal.answer(delta.text)
        except Error as error:
            failure = f"error: {connection.explain(error.code, error.details, self._flags.server)}"
        except KeyboardInterrupt:
            failure = "the call was dropped"
        self.failed = bool(failure)
        answer = None if stream.finish is None else stream.text + self._end(stream.finish)
        self._warn(stream)
        if failure:
            terminal.line(failure, RED)
        return answer

    def _end(self, finish: pb.Finish) -> str:
        """Show an ending. Returns any held text that it has released."""
        from stopline.v1 import generation_pb2 as pb

        full = finish.reason == pb.FINISH_REASON_CONTEXT
        goes_on = bool(finish.resume_token) and not full
        self._resume_token, self._held = (finish.resume_token, finish.held_text) if goes_on else (b"", "")
        if not goes_on:
            self._terminal.answer(finish.held_text + "\n")
        self._terminal.ending(finish)
        if goes_on:
            held = f"; {self._held!r} is held back, since it may begin a stop" if self._held else ""
            self._terminal.line(f"/more continues it{held}")
        elif full:
            self._terminal.line("/undo or /new makes room")
        return "" if goes_on else finish.held_text

    def _warn(self, stream: Stream) -> None:
        for warning in stream.started.warnings if stream.started else ():
            if warning not in self._warned:
                self._warned.add(warning)
                self._terminal.line(f"warning: {warning}", YELLOW)


@contextlib.contextmanager
def _cancelling_on_ctrl_c(stream: Stream) -> Iterator[None]:
    """A second Ctrl-C raises, for a server that does not answer."""

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # In a thread, because the code that was interrupted may hold the stream's lock.
        threading.Thread(target=stream.cancel).start()

    before = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _piped_lines(flags: argparse.Namespace) -> list[str]:
    return [line.replace("\\\n", "\n") for line in re.split(r"(?<!\\)\n", read_standard_input(flags))]


def _typed_lines(terminal: Terminal) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline

        # So that several pasted lines are one message.
        readline.parse_and_bind("set enable-bracketed-paste on")
    while True:
        try:
            message = _read_line("> ")
            while message.endswith("\\"):
                message = f"{message[:-1]}\n{_read_line('. ')}"
            message = text(message)
        except (argparse.ArgumentTypeError, UnicodeDecodeError):
            terminal.line("error: that line is not UTF-8", RED)
        except KeyboardInterrupt:
            terminal.line("\nCtrl-D or /quit leaves")
        except EOFError:
            terminal.line("")
            return
        else:
            yield message


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    # The prompt goes to standard error, so that redirected output holds only the answers.
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
