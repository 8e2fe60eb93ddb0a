"""Check that a model's answers can end: its end tokens, its configs, and a few probe chats.

With --model it reads the checkpoint, then probes a private server. With --server it can only probe. Exit status: 0 for
no finding, 3 for a finding, 1 for an error, 2 for bad flags.
"""

from __future__ import annotations

import argparse
import json
import shlex

from service.commands import connection
from service.commands.start_flags import text
from service.commands.terminal import RED, Terminal
from service.settings import whole_number

FOUND = 3
KINDS = (
    "no-such-token",
    "no-end-token",
    "ordinary-token",
    "turn-closer-missing",
    "end-token-missing",
    "template-fails",
    "turn-closer-not-special",
    "turn-closer-not-a-token",
    "will-not-stop",
    "spells-end-marker",
    "invents-next-turn",
    "says-nothing",
    "end-token-is-bos",
    "no-pre-tokenizer",
    "end-token-untrained",
    "added-token-not-saved",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--static", action="store_true", help="read the configs only, and do not run the model")
    add("--chat-template", metavar="FILE|TEXT", help="a Jinja chat template, in place of the model's own")
    add("--system", type=text, metavar="TEXT", help="a system message for the probe chats")
    add("--probe-tokens", type=whole_number(1, 2**24), default=256, metavar="N", help="a probe's budget (default: 256)")
    add("--accept", choices=KINDS, action="append", metavar="KIND", help="show it, but do not fail on it; repeatable")
    add("--json", action="store_true", help="print the result as JSON")
    connection.add_connection_flags(parser, embedded=True)
    parser.set_defaults(refuse=parser.error)


def run(flags: argparse.Namespace) -> int:
    if flags.static and not flags.model:
        flags.refuse("--static needs --model: a running server does not give out its files")
    if flags.chat_template is not None:
        if not flags.model:
            flags.refuse("--chat-template needs --model: a running server has its template")
        flags.serve_flags += " " + shlex.quote(f"--chat-template={flags.chat_template}")
    connection.check_connection_flags(flags)

    from service.commands.doctor.examination import examine
    from service.commands.doctor.summary import as_json, as_text

    terminal, result = Terminal(), examine(flags)
    if flags.json:
        terminal.answer(json.dumps(as_json(result), indent=2) + "\n")
    elif result.error is None or result.end_tokens or result.findings:
        terminal.answer(as_text(result) + "\n")
    if result.error is not None:
        terminal.line(f"error: {result.error}", RED)
        return 1
    return 0 if result.passed else FOUND
