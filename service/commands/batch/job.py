"""A run from start to end: survey the input, check the results so far, and answer the rows that are left.

Threads make the calls, and only the main thread writes. Only the rows in flight are held in memory. Every other row
takes nine bytes, for its digest and whether it is done, and one more hash if it has a `custom_id` or tool calls.
"""

from __future__ import annotations

import argparse
import queue
import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tqdm import tqdm

from service.commands.batch.calls import RefusedRow, RowRunner
from service.commands.batch.results import BAD_ROW, JobFailed, ResultsFile, RowDigests, digest
from service.commands.connection import connect
from service.commands.prompts import BadInput, Prompt, read_prompts
from service.commands.prompts.own_settings import SettingsFound

TRUNCATED, ROWS_LEFT_OUT = 3, 4
_MOST_WARNINGS = 10

_EndedRow = tuple[int, Prompt, dict[str, Any] | RefusedRow | Exception]


def run_job(flags: argparse.Namespace) -> int:
    try:
        surveyed = _survey(flags)
        digests = surveyed.all
        with ResultsFile(flags.output, surveyed, flags.row_settings) as results, connect(flags) as client:
            runner = RowRunner(client, flags)
            results.begin(runner.settings())
            if results.count:
                _say(f"{results.count:,} of {len(digests):,} rows are in {flags.output} already")
            try:
                _answer_all(flags, digests, runner, results)
            except (KeyboardInterrupt, JobFailed, BadInput):
                if results.count or sys.exc_info()[0] is KeyboardInterrupt:
                    _say(f"stopped with {results.count:,} of {len(digests):,} rows saved: the same command carries on")
                raise
            finally:
                runner.cancel()
                results.sync()
    except (BadInput, JobFailed) as error:
        _say(f"error: {error}")
        return 1
    left_out = len(digests) - results.count
    _say(f"{results.count:,} of {len(digests):,} rows are in {flags.output}; {results.truncated:,} truncated")
    if results.cut_calls:
        _say(f"{results.cut_calls:,} ended inside a tool call, which is in cut_call and not among their tool_calls")
    if results.unanswered:
        _say(f"{results.unanswered:,} ended while thinking, and so have no answer")
    if unfinished := results.truncated + results.unanswered:
        _say(f"see why with: stopline report {shlex.quote(str(flags.output))}")
    if left_out:
        _say(f"{left_out:,} left out: mend the lines named above, and the same command runs only those")
        return ROWS_LEFT_OUT
    return TRUNCATED if flags.fail_on_truncation and unfinished else 0


def _say(line: str) -> None:
    tqdm.write(line, file=sys.stderr)


def _survey(flags: argparse.Namespace) -> RowDigests:
    """Read the whole input once, and return each row's digest. Bad rows are named now, before a model is loaded."""
    if flags.input.exists() and not flags.input.is_file():
        raise JobFailed(f"{flags.input} is not a regular file: it is read twice, so save the prompts in one")
    if flags.input.exists() and flags.output.exists() and flags.input.samefile(flags.output):
        raise JobFailed(f"{flags.output} is the input: write the results to another file")
    digests, found = RowDigests(), SettingsFound(flags.input, flags)
    for prompt in read_prompts(flags.input, flags):
        if isinstance(prompt, BadInput):
            _say(f"error: {prompt}")
        else:
            found.add(prompt)
        digests.add(prompt)
    if not any(digests.all):
        raise JobFailed(f"no row of {flags.input} can be run")
    if warning := found.warning():
        _say(warning)
    return digests


def _waiting(flags: argparse.Namespace, digests: Sequence[int], results: ResultsFile) -> Iterator[tuple[int, Prompt]]:
    prompts = read_prompts(flags.input, flags)
    for row, known in enumerate(digests, 1):
        prompt = next(prompts, None)
        if known != BAD_ROW and not results.has(row):
            if not isinstance(prompt, Prompt) or digest(prompt) != known:
                raise JobFailed(f"{flags.input} changed during the run, at row {row}")
            yield row, prompt


def _answers(runner: RowRunner, rows: Iterator[tuple[int, Prompt]], concurrency: int) -> Iterator[_EndedRow]:
    """Run `concurrency` rows at once, and yield each as its answer ends."""
    ended: queue.SimpleQueue[_EndedRow] = queue.SimpleQueue()

    def answer(row: int, prompt: Prompt) -> None:
        try:
            ended.put((row, prompt, runner.answer(row, prompt)))
        except Exception as error:
            ended.put((row, prompt, error))

    running = 0
    while True:
        for item in islice(rows, concurrency - running):
            # Ctrl-C must not wait for a server that has gone silent.
            threading.Thread(target=answer, args=item, daemon=True).start()
            running += 1
        if not running:
            return
        yield ended.get()
        running -= 1


def _answer_all(flags: argparse.Namespace, digests: Sequence[int], runner: RowRunner, results: ResultsFile) -> None:
    warned: set[str] = set()
    hidden = None if flags.progress is None else not flags.progress
    total = sum(known != BAD_ROW for known in digests)
    with tqdm(total=total, initial=results.count, unit="row", disable=hidden, dynamic_ncols=True) as bar:
        for row, prompt, answer in _answers(runner, _waiting(flags, digests, results), flags.concurrency):
            if isinstance(answer, Exception):
                raise answer
            if not isinstance(answer, RefusedRow):
                results.add(row, prompt, answer)
                for warning in answer["warnings"]:
                    if warning not in warned and len(warned) <= _MOST_WARNINGS:
                        warned.add(warning)
                        _say(f"warning: {flags.input}:{prompt.line}: {warning}")
                        if len(warned) > _MOST_WARNINGS:
                            _say(f"further warnings are not shown: each result in {flags.output} lists its own")
            elif answer.blames_settings and not results.count:
                raise JobFailed(f"the server refuses the settings, at {flags.input}:{prompt.line}: {answer.cause}")
            else:
                _say(f"error: {flags.input}:{prompt.line}: {answer.cause}")
            bar.set_postfix_str(f"{results.truncated:,} truncated", refresh=False)
            bar.update()
