import gc
import weakref

import pytest

from service.calls.memory import MB, Memory, Use
from service.errors import CallError, Status


def fill(memory, caller, megabytes, use=Use.SETTING_UP):
    """How many requests of this size get in."""
    for count in range(1000):
        try:
            memory.hold(caller).grow(megabytes * MB, "it", use)
        except CallError as error:
            return count, error.status, error.retry_after
    raise AssertionError("nothing was refused")


def test_large_requests_leave_room_for_small_ones_and_a_caller_for_others():
    memory = Memory(200)
    assert fill(memory, "a", 20) == (3, Status.RESOURCE_EXHAUSTED, 1)
    assert fill(memory, "a", 1)[0] == 19
    assert fill(memory, "b", 1)[0] == 16
    assert memory.held <= 100 * MB


def test_a_running_answer_may_grow_when_new_requests_are_refused():
    memory = Memory(200)
    answer = memory.hold("a")
    fill(memory, "a", 1)
    answer.grow(40 * MB, "the output", Use.RUNNING)
    with pytest.raises(CallError, match="leaves no room for the output"):
        answer.grow(40 * MB, "the output", Use.RUNNING)


def test_one_callers_running_answers_shut_out_no_new_request():
    memory = Memory(200)
    assert fill(memory, "a", 1, Use.RUNNING)[0] == 159
    assert fill(memory, "b", 1)[0] == 32


def test_messages_leave_room_for_setting_up():
    memory = Memory(200)
    assert (fill(memory, "a", 1, Use.MESSAGES)[0], fill(memory, "a", 1)[0]) == (39, 40)


def test_a_request_that_could_never_fit_is_not_told_to_retry():
    with pytest.raises(CallError, match="with its scores the request needs over 44 MB") as caught:
        Memory(200).hold("a").grow(45 * MB, "its scores")
    assert (caught.value.status, caught.value.retry_after) == (Status.INVALID_ARGUMENT, None)


def test_a_closed_hold_counts_nothing_whatever_its_calls_still_do():
    memory = Memory(None)
    with memory.hold("a") as hold:
        hold.grow(5, "it")
    hold.shrink(3)
    hold.grow(7, "it")
    assert memory.held == 0


def test_the_cycles_that_large_requests_leave_are_freed_before_more_is_taken():
    class Cycle:
        pass

    memory, garbage = Memory(None), Cycle()
    garbage.itself, left = garbage, weakref.ref(garbage)
    gc.collect()
    with memory.hold("a") as hold:
        hold.grow(100 * MB, "it")
    del garbage
    memory.hold("a").grow(1, "it")
    assert left() is None


def test_what_requests_share_is_counted_once_for_so_many_uses_and_until_the_last_has_closed():
    memory = Memory(200)
    holds = [memory.hold(caller) for caller in "abc"]
    for hold in (holds[0], *holds):
        hold.share("schema", MB, "it", most_uses=3)
    held = [memory.held]
    for hold in holds:
        hold.close()
        held.append(memory.held)
    holds[0].share("schema", MB, "it", most_uses=3)
    assert (held, memory.held) == ([2 * MB, 2 * MB, MB, 0], 0)
    with pytest.raises(CallError, match="with it the request needs over"):
        memory.hold("a").share("schema", 100 * MB, "it", most_uses=3)
