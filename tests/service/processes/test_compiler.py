"""Patterns and formats are compiled in workers that are shared, cached, and killed when nobody waits."""

import signal
import sys
from functools import partial

import pytest
import trio
import trio.testing

from service.calls.weights import rule_bytes
from service.heap import allocated_bytes
from service.processes import compiler as module
from service.processes.compiler import Compiler
from service.processes.workers import MEMORY_BYTES, WORKERS, Workers
from stopping import Format, InvalidRequest, Rules

DIGITS = Rules(stop_patterns=("[0-9]+;",))


async def test_plain_rules_need_no_worker(compiler, workers):
    assert await compiler.compile(Rules(stop_strings=("a",))) == (None, None, ())
    assert not workers


async def test_a_burst_of_one_pattern_is_compiled_once(compiler, workers):
    results = []

    async def ask():
        results.append(await compiler.compile(DIGITS))

    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(ask)
    assert len(workers) == len(set(map(id, results))) == 1


async def test_a_refusal_comes_back_and_the_worker_goes_on(workers, monkeypatch):
    monkeypatch.setattr(module, "MOST_CACHED_BYTES", 0)
    compiler = Compiler()
    with pytest.raises(InvalidRequest, match=r"format\.regex") as caught:
        await compiler.compile(Rules(format=Format("regex", "(")))
    assert caught.value.field == "format.regex"
    assert await compiler.compile(DIGITS) is not await compiler.compile(DIGITS)
    assert len(workers) == 1
    await compiler.aclose()


async def test_a_cancelled_call_kills_its_worker_and_fails_no_other(compiler, workers):
    workers.signal = signal.SIGSTOP
    async with trio.open_nursery() as nursery:
        nursery.start_soon(compiler.compile, DIGITS)
        while not workers:  # noqa: ASYNC110
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    assert workers[0].returncode == -signal.SIGKILL
    workers.signal = None
    assert (await compiler.compile(DIGITS)).patterns


async def test_a_worker_that_runs_out_of_time_means_a_refusal(compiler, workers):
    workers.signal = signal.SIGSTOP
    async with trio.open_nursery() as nursery:

        @nursery.start_soon
        async def run_out_of_time():
            await trio.sleep(0.2)
            while not workers:  # noqa: ASYNC110
                await trio.sleep(0.01)
            for number in (signal.SIGPROF, signal.SIGCONT):
                workers[0].send_signal(number)

        with pytest.raises(InvalidRequest, match=r"stopping\.stop_patterns is too costly"):
            await compiler.compile(DIGITS)


async def test_a_worker_that_died_while_idle_is_replaced(compiler, workers):
    await compiler.compile(DIGITS)
    workers[0].kill()
    await workers[0].wait()
    assert (await compiler.compile(Rules(stop_patterns=("b+c",)))).patterns


async def test_one_callers_slow_schemas_hold_up_no_other_even_for_the_same_one(compiler, workers):
    workers.signal = signal.SIGSTOP
    async with trio.open_nursery() as nursery:
        for rules in [DIGITS, *(Rules(stop_patterns=(f"a{number}",)) for number in range(8))]:
            nursery.start_soon(compiler.compile, rules, "greedy")
        while len(workers) < WORKERS - 1:  # noqa: ASYNC110
            await trio.sleep(0.01)
        await trio.testing.wait_all_tasks_blocked(0.1)
        workers.signal = None
        with trio.fail_after(30):
            assert (await compiler.compile(DIGITS, "modest")).patterns
        nursery.cancel_scope.cancel()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")
async def test_a_job_that_wants_too_much_memory_is_too_costly_and_the_next_is_done():
    pool = Workers()
    async with pool.batch([partial(bytearray, MEMORY_BYTES + (64 << 20)), partial(bytes, 200_000)], "") as batch:
        assert [(await batch.next()).result for _ in range(2)] == [None, bytes(200_000)]
    await pool.aclose()


@pytest.mark.skipif(not allocated_bytes(), reason="only glibc says what it has handed out")
async def test_a_short_grammar_with_a_huge_matcher_is_charged_for_it_or_refused(compiler):
    def doubled(times):
        terminals = "".join(f"T{number + 1}: T{number} T{number}\n" for number in range(times))
        return Rules(format=Format("grammar", f'start: T{times}\nT0: "ab"\n{terminals}'))

    assert rule_bytes(doubled(20), await compiler.compile(doubled(20)))[0] > 10 << 20
    with pytest.raises(InvalidRequest, match=r"format\.grammar (needs \d+ MiB|is too costly)"):
        await compiler.compile(doubled(23))
