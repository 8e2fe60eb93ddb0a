"""Summarise how answers ended, from batch results or a request log.

It prints a summary and writes one self-contained HTML page. Both lead with the groups of rows, by any column or by
caller, whose truncation rates differ most. Exit status: 0, or 3 when the truncation rate is above --max-truncation, 1
for an error, 2 for bad flags.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import sys
from fractions import Fraction
from pathlib import Path

from service.commands.report.wording import visible
from service.settings import whole_number

TOO_MANY_TRUNCATED = 3


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="RESULTS", help="results of `stopline batch`, or request logs")
    add("--max-truncation", type=_rate, metavar="RATE", help="fail above this truncation rate, as in 1%% or 0.01")
    add("--by", action="append", metavar="COLUMN", help="add a table of truncation by this column; repeatable")
    add("--json", action="store_true", help="print the summary as JSON")
    add("--samples", type=whole_number(0, 100), default=6, metavar="N", help="outputs on the page (default: 6)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--html", type=Path, metavar="FILE", help="the page (default: NAME.report.html in this folder)")
    add("--no-html", action="store_true", help="write no page")
    group = parser.add_argument_group("score")
    add = group.add_mutually_exclusive_group().add_argument
    add("--score", metavar="FIELD", help="where a row's score is (default: score)")
    add("--match", choices=("exact", "contains"), help="score each answer against its row's `expected` instead")
    group.add_argument("--score-range", type=_range, default=(0.0, 1.0), metavar="LOW:HIGH", help="default: 0:1")


def run(flags: argparse.Namespace) -> int:
    from service.commands.prompts import BadInput
    from service.commands.report import findings
    from service.commands.report.contrasts import compare
    from service.commands.report.groups import UnknownColumn
    from service.commands.report.rows import read_rows
    from service.commands.report.scores import ScoreTally
    from service.commands.report.tally import Tally
    from service.commands.terminal import Terminal

    page = None if flags.no_html else flags.html or Path(f"{flags.files[0].stem}.report.html")
    if page and not _may_replace(page):
        return _fail(f"{page} exists and is not an HTML page: pass another --html")
    tally = Tally(ScoreTally(flags.score or "score", flags.match, *flags.score_range), flags.samples, flags.by or ())
    try:
        for path in flags.files:
            for row in read_rows(path):
                tally.add(row)
    except BadInput as error:
        return _fail(str(error))
    if not tally.all.rows:
        return _fail(f"there are no results in {', '.join(map(str, flags.files))}")
    if (flags.score or flags.match) and not tally.scores.rows:
        return _fail(tally.scores.first_unreadable or f"no row has a field named {flags.score or 'expected'}")
    try:
        comparison = compare(tally.groups)
    except UnknownColumn as error:
        return _fail(str(error))

    gate = None if flags.max_truncation is None else findings.judge(tally, flags.max_truncation)
    for warning in findings.warnings(tally):
        print(f"warning: {warning}", file=sys.stderr)
    if page:
        from service.commands.report.page import render

        try:
            page.write_text(render(tally, comparison, [path.name for path in flags.files], gate), "utf-8", "replace")
        except OSError as error:
            return _fail(f"cannot write {page}: {error.strerror}; pass --html FILE or --no-html")
    if flags.json:
        print(json.dumps(findings.as_json(tally, comparison, gate), indent=2))
    else:
        # A value in a table may hold a character that the terminal's encoding lacks.
        Terminal().answer(findings.as_text(tally, comparison, gate) + "\n")
    if page:
        print(f"wrote {page}", file=sys.stderr)
    return {"passed": 0, "failed": TOO_MANY_TRUNCATED, "undecided": 1}[gate.outcome] if gate else 0


def _fail(cause: str) -> int:
    print(f"error: {visible(cause)}", file=sys.stderr)
    return 1


def _may_replace(page: Path) -> bool:
    """Only an HTML page or an empty file is overwritten, so that a mistyped --html cannot destroy the results."""
    try:
        if not page.is_file():
            return True
        with page.open("rb") as file:
            return file.read(15).lower() in (b"", b"<!doctype html>")
    except OSError:
        return True


def _rate(value: str) -> Fraction:
    if found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", value):
        rate = Fraction(found[1]) / (100 if found[2] else 1)
        # A bare 1 is likelier a slip for 1% than a gate that lets everything through.
        if rate < 1 or (found[2] and rate == 1):
            return rate
    raise argparse.ArgumentTypeError(f"{value!r} is not a rate: write a percentage such as 1%, or 0.01")


def _range(value: str) -> tuple[float, float]:
    try:
        low, high = map(float, value.split(":"))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise argparse.ArgumentTypeError(f"{value!r} is not LOW:HIGH, such as 0:100")
    return low, high
