"""Catching up with what the caller of a lost server had received."""

import queue
import threading

import outcome
import pytest
import trio

from service.calls.replay import Replay, catch_up, stoppable
from stopping import Generation, InvalidRequest, Reason, Rules, Snapshot
from tests.service.loading import begin
from tests.stopping.playing import model_with


def replayed(loaded, text, text_length, interventions=(), **stopping):
    replay = {"token_ids": loaded.tokenizer.encode(text).ids, "text_length": text_length}
    replay |= {"fingerprint": loaded.fingerprint, "interventions": interventions}
    request, generation = begin(loaded, prompt="go", sampling={"seed": 1}, stopping=stopping, replay=replay)
    return catch_up(generation, request.replay), generation


def test_held_text_is_held_again_also_for_a_steered_stop(loaded):
    progress, generation = replayed(loaded, "abc", 2, [{"position": 1, "steer": {"add_stop_strings": ["cd"]}}])
    assert (progress.text, progress.finish) == ("ab", None)
    assert generation.advance(loaded.tokenizer.encode("d").ids).finish.matched_text == "cd"


@pytest.mark.parametrize(("limits", "reason"), [({}, Reason.CANCELLED), ({"max_time_ms": 9}, Reason.TIME)])
def test_a_caller_who_has_the_held_text_had_seen_the_end(loaded, limits, reason):
    progress, _ = replayed(loaded, "abc", 3, stop_strings=["cd"], **limits)
    assert (progress.text, progress.finish.reason) == ("abc", reason)


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        (("abc", 4), "replay.text_length"),
        (("abxc", 0), "replay"),
        (("ab", 0, [{"position": 1, "refused_token_id": 9}]), "replay.interventions"),
    ],
)
def test_a_replay_that_cannot_have_been_is_refused(loaded, arguments, field):
    with pytest.raises(InvalidRequest) as caught:
        replayed(loaded, *arguments, stop_strings=["x"])
    assert caught.value.field == field


@pytest.mark.parametrize("resumed", [False, True])
async def test_a_replay_stops_when_its_caller_leaves(resumed):
    model, has_left, outcomes = model_with(), threading.Event(), queue.SimpleQueue()
    snapshot = Snapshot(tokens=(100,) * 50, stop_strings=(), answer_sent=0, trace_sent=0)

    def replay():
        with stoppable():
            generation = Generation(model, Rules(), [9], resume=snapshot if resumed else None)
        return generation if resumed else catch_up(generation, Replay(snapshot.tokens, 0, 0, (), Reason.CANCELLED))

    def work():
        trio.from_thread.run_sync(scope.cancel)
        has_left.wait()
        outcomes.put(outcome.capture(replay))

    with trio.CancelScope() as scope:
        await trio.to_thread.run_sync(work, abandon_on_cancel=True)
    has_left.set()
    assert isinstance((await trio.to_thread.run_sync(outcomes.get)).error, trio.Cancelled)
