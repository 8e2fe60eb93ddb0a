"""Run a file of prompts, and write each result with the way it ended.

IN is JSON Lines, an OpenAI batch file, CSV or plain text. OUT is JSON Lines, for `stopline report`. After an
interruption, the same command carries on. Exit status: 0 when every row has a result, 4 when bad rows were left out,
3 under --fail-on-truncation for a result that is truncated or has no answer, 1 for an error, 2 for bad flags, 130
after Ctrl-C.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from service.commands import connection
from service.commands.prompts import add_prompt_flags
from service.commands.prompts.own_settings import check_rule_flags
from service.commands.start_flags import add_start_flags
from service.commands.tool_flags import add_tool_flags
from service.settings import whole_number


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="the prompts")
    add("output", type=Path, metavar="OUT", help="the results file, which is appended to and never overwritten")
    add("--concurrency", type=whole_number(1, 1024), default=16, metavar="N", help="rows at once (default: 16)")
    add("--trace-eos", action="store_true", help="record each token's probability of ending")
    add("--thinking", action=argparse.BooleanOptionalAction, help="the chat template's switch for reasoning")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: at a terminal)")
    add_prompt_flags(parser)
    connection.add_connection_flags(parser, embedded=True)
    add_start_flags(parser)
    add_tool_flags(parser)


def run(flags: argparse.Namespace) -> int:
    if flags.raw and flags.thinking is not None:
        flags.refuse("--thinking is for a chat, so it cannot go with --raw")
    check_rule_flags(flags)

    from service.commands.batch.job import run_job

    return run_job(flags)
