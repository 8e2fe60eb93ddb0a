"""The limits on open calls and on waiting tokens, as callers share them."""

import pytest

from actors.link import Link
from engine.interface import Standing
from service.calls.admission import Admission
from service.errors import CallError, Status
from service.settings import Settings
from tests.service.calls.traffic import Visit


def limited(**settings):
    return Admission(Settings(model="", **settings), Link())


def admit(admission, caller, tokens=10, group=0, admitted=False):
    call = Visit(Standing(caller, 0, group))
    if not admitted:
        admission.check(caller)
    admission.enter(call)
    admission.enqueue(call, tokens, None, admitted)
    return call


def fill(admission, caller, tokens=10):
    """Admit calls until one is refused."""
    calls = []
    with pytest.raises(CallError, match="the server is full"):  # noqa: PT012
        for _ in range(1000):
            calls.append(admit(admission, caller, tokens))
    return calls


def test_past_the_waiting_tokens_a_caller_gets_in_up_to_an_equal_share_and_the_overshoot_is_bounded():
    admission = limited(max_waiting_tokens=120)
    assert [len(fill(admission, caller)) for caller in "abcdefghijka"] == [12, 6, 4, 3, 3, 2, 2, 2, 2, 1, 0, 0]


def test_one_prompt_far_past_the_waiting_tokens_keeps_out_only_its_own_caller():
    admission = limited(max_waiting_tokens=120)
    assert [len(fill(admission, "a", 5000)), len(fill(admission, "b", 5000)), len(fill(admission, "c"))] == [1, 1, 4]


def test_a_group_counts_as_its_next_choice():
    admission = limited(max_waiting_tokens=100)
    choices = [admit(admission, "a", 60 + index, 7, admitted=bool(index)) for index in range(20)]
    admission.leave(admit(admission, "a"))
    counted = [admission.waiting_tokens]
    for change, index in [(admission.dequeue, 0), (admission.leave, 2), (admission.leave, 1), (admission.leave, 0)]:
        change(choices[index])
        counted.append(admission.waiting_tokens)
    assert counted == [60, 61, 61, 63, 63]


def test_at_the_limit_on_calls_a_newcomer_pushes_out_the_youngest_of_the_caller_with_most():
    admission = limited(max_requests=9)
    few, many = [admit(admission, "few") for _ in range(2)], fill(admission, "many")
    admission.dequeue(many[-1])
    assert len(fill(admission, "new")) == 3
    assert [call for call in few + many if call.error] == many[3:6]
    assert (many[3].error.status, many[3].error.retry_after) == (Status.RESOURCE_EXHAUSTED, 0.1)
    admission.leave(many[3])
    assert (admission.waiting_tokens, fill(admission, "many")) == (80, [])


def test_a_call_that_has_a_token_is_never_pushed_out():
    admission = limited(max_requests=4)
    for call in fill(admission, "a"):
        admission.dequeue(call)
    assert fill(admission, "b") == []


def test_asking_for_room_pushes_nobody_out_and_counts_every_choice():
    admission = limited(max_requests=8)
    calls = fill(admission, "a")
    admission.check("b", 4)
    with pytest.raises(CallError, match="8 calls are open"):
        admission.check("b", 5)
    assert not any(call.error for call in calls)


def test_a_call_that_was_pushed_out_while_it_was_read_is_not_queued():
    admission = limited(max_requests=2)
    admit(admission, "a")
    admission.enter(late := Visit(Standing("a")))
    admit(admission, "b")
    with pytest.raises(CallError, match="another needed one"):
        admission.enqueue(late, 10, None, admitted=False)
    assert admission.waiting_tokens == 20


def test_nothing_is_kept_of_calls_that_have_left():
    admission = limited(max_requests=6, max_wait=100)
    calls = [admit(admission, "a", group=7, admitted=bool(index)) for index in range(6)] + fill(admission, "b")
    admission.dequeue(calls[1])
    for call in calls:
        admission.leave(call)
    kept = [*vars(admission).values(), admission._waits._running]
    assert not any(value for value in kept if isinstance(value, dict))
    assert admission.waiting_tokens == admission._crowd == 0
