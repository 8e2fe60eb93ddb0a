"""Recommend a budget and an end-token bias for a file of prompts, or compare two models' endings.

Each prompt is answered under the stopping and sampling flags given, with --max-tokens (1024 by default) as the cap on
its length. Exit status: 0 if every recommendation could be made, 3 if there is too little data for one, 1 for an
error, 2 for bad flags.
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from service.commands import connection
from service.commands.prompts import BadInput, Prompt, add_prompt_flags, read_prompts
from service.commands.prompts.own_settings import SettingsFound, check_rule_flags
from service.commands.start_flags import add_start_flags, escaped
from service.commands.terminal import RED, YELLOW, Terminal
from service.commands.tool_flags import add_tool_flags
from service.settings import whole_number

if TYPE_CHECKING:
    from stopline import Client

UNSUPPORTED = 3
DEFAULT_CAP = 1024
DEFAULT_TRUNCATION = 0.05
MOST_BAD_ROWS_SHOWN = 10


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", type=Path, metavar="PROMPTS", help="a file of prompts, in any form that `stopline batch` reads")
    add("--against", metavar="HOST:PORT", help="compare how answers end with a second server's model instead")
    add(
        "--target-truncation",
        type=_share,
        default=DEFAULT_TRUNCATION,
        metavar="RATE",
        help="the share of answers that the budget may cut, as 1%% or 0.01 (default: 5%%)",
    )
    add("--confidence", type=_share, default=0.95, metavar="LEVEL", help="of every interval (default: 95%%)")
    add("--target-length", type=whole_number(1), metavar="N", help="find the eos_bias for this mean length in tokens")
    add("--try-stop", type=escaped, action="append", metavar="TEXT", help="count what a stop would cut; repeatable")
    add("--concurrency", type=whole_number(1, 1024), default=32, metavar="N", help="calls at once (default: 32)")
    add("--json", action="store_true", help="print the result as JSON")
    add_prompt_flags(parser)
    connection.add_connection_flags(parser, embedded=True)
    add_start_flags(parser)
    add_tool_flags(parser)
    parser.set_defaults(refuse=parser.error, max_tokens=DEFAULT_CAP)


def run(flags: argparse.Namespace) -> int:
    _check_flags(flags)
    terminal = Terminal()
    prompts, problems = _read(flags)
    if problems:
        # Leaving rows out would calibrate for other prompts than the user's.
        for problem in problems[:MOST_BAD_ROWS_SHOWN]:
            terminal.line(f"error: {problem}", RED)
        if (more := len(problems) - MOST_BAD_ROWS_SHOWN) > 0:
            terminal.line(f"and {more} more", RED)
        return 1
    found = SettingsFound(flags.prompts, flags)
    for prompt in prompts:
        found.add(prompt)
    if warning := found.warning():
        terminal.line(warning, YELLOW)
    return (_calibrate if flags.against is None else _compare)(prompts, flags, terminal)


def _calibrate(prompts: list[Prompt], flags: argparse.Namespace, terminal: Terminal) -> int:
    from service.commands.calibrate.calibration import calibrate
    from service.commands.calibrate.summary import as_json, as_text
    from service.commands.calibrate.trials import TrialFailed

    try:
        with connection.connect(flags) as client:
            result = calibrate(client, prompts, flags)
    except TrialFailed as error:
        terminal.line(f"error: {error}", RED)
        return 1
    terminal.answer((json.dumps(as_json(result), indent=2) if flags.json else as_text(result)) + "\n")
    return 0 if result.answered else UNSUPPORTED


def _compare(prompts: list[Prompt], flags: argparse.Namespace, terminal: Terminal) -> int:
    from service.commands.calibrate.comparing.comparison import compare
    from service.commands.calibrate.comparing.summary import as_json, as_text
    from service.commands.calibrate.trials import TrialFailed

    try:
        # Connect to --against first, so that a wrong address fails before a private server has loaded its model.
        with _connect_to_other(flags) as other, connection.connect(flags) as reference:
            result = compare(reference, other, prompts, flags)
    except TrialFailed as error:
        terminal.line(f"error: {error}", RED)
        return 1
    terminal.answer((json.dumps(as_json(result), indent=2) if flags.json else as_text(result)) + "\n")
    if result.failures:
        terminal.line(f"error: {len(result.failures)} calls failed, so the figures cover only the rest", RED)
        return 1
    return UNSUPPORTED if result.unsupported else 0


@contextmanager
def _connect_to_other(flags: argparse.Namespace) -> Iterator[Client]:
    running = {"server": flags.against, "model": None, "adapter": None, "serve_flags": ""}
    aimed = argparse.Namespace(**vars(flags) | running)
    with ExitStack() as stack:
        try:
            client = stack.enter_context(connection.connect(aimed))
        except connection.NoServer as error:
            raise connection.NoServer(f"--against: {str(error).replace('--server', 'the address')}") from None
        yield client


def _check_comparison_flags(flags: argparse.Namespace) -> None:
    if not flags.against.strip() or "/" in flags.against or flags.against.lower().endswith(".gguf"):
        flags.refuse(
            "--against is a running server's gRPC HOST:PORT, not a URL or a model: `stopline serve` starts one"
        )
    recommending = {
        # By identity, since a 5% that was typed would be ignored as much as any other rate.
        "--target-truncation": flags.target_truncation is not DEFAULT_TRUNCATION,
        "--target-length": flags.target_length,
        "--try-stop": flags.try_stop,
    }
    for name, given in recommending.items():
        if given:
            flags.refuse(f"{name} is for calibrating one model, and --against compares two: drop one")
    if flags.max_time_ms is not None or flags.land_on_time:
        flags.refuse("--max-time-ms and --land-on-time would compare the servers' speeds: drop them, or --against")


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.against is not None:
        _check_comparison_flags(flags)
    if not flags.max_tokens:
        flags.refuse("--max-tokens is the cap on the trial, so it must be at least 1")
    if flags.ignore_eos:
        flags.refuse("--ignore-eos leaves no natural length to measure: drop it")
    if flags.fail_on_truncation:
        flags.refuse("--fail-on-truncation would hide the answers that are being counted: drop it")
    if flags.target_length and flags.target_length >= flags.max_tokens:
        flags.refuse(f"--target-length is {flags.target_length} but --max-tokens is {flags.max_tokens}: raise the cap")
    if flags.target_length and flags.tools and flags.tool_choice != "none":
        flags.refuse("--target-length finds a bias for end tokens, which cannot end a call: drop it, or --tools")
    for stop in flags.try_stop or ():
        if not stop:
            flags.refuse("--try-stop is empty")
        if applied := next((applied for applied in flags.stop_strings or () if applied and applied in stop), None):
            flags.refuse(f"--try-stop {stop!r} could never be seen, since --stop {applied!r} is applied: drop one")
    check_rule_flags(flags)
    connection.check_connection_flags(flags)


def _read(flags: argparse.Namespace) -> tuple[list[Prompt], list[str]]:
    try:
        rows = list(read_prompts(flags.prompts, flags))
    except BadInput as error:
        return [], [str(error)]
    return [row for row in rows if isinstance(row, Prompt)], [str(row) for row in rows if isinstance(row, BadInput)]


def _share(text: str) -> float:
    word = text.strip()
    try:
        value = float(word.removesuffix("%")) / (100 if word.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 1e-9 <= value <= 1 - 1e-9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share between 0 and 1: write it as 5% or 0.05")
    return value
