import pytest

from engine.backend import BLOCK
from engine.blocks import BlockPool
from engine.scheduler import Scheduler
from engine.sequence import Sequence


def add(scheduler, length, first=0, **fields):
    sequence = Sequence(list(range(first, first + length)), settled=length, credit=1, **fields)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Run a plan, and give whoever was sampled a token and new credit."""
    plan = scheduler.plan()
    for sequence, count in plan:
        assert len(sequence.blocks) * BLOCK >= sequence.computed + count
        sequence.computed += count
        if sequence.computed == len(sequence.tokens):
            sequence.tokens.append(0)
            sequence.settled = len(sequence.tokens)
    return dict(plan)


def pause(sequence):
    sequence.credit, sequence.paused = 0, True


def test_a_long_prompt_is_chunked_and_never_stops_a_decoder():
    scheduler = Scheduler(64, 32, 8)
    decoder = add(scheduler, 4)
    step(scheduler)
    long = add(scheduler, 70, 1000)
    assert [step(scheduler) for _ in range(3)] == [{decoder: 1, long: count} for count in (31, 31, 8)]


@pytest.mark.parametrize(("decoders", "room"), [(0, 256), (1, 255), (2, 126), (4, 60), (16, 48), (100, 100), (250, 64)])
def test_the_more_are_decoding_the_less_a_prompt_holds_them_up(decoders, room):
    scheduler = Scheduler(2048, 256, 256, short_step_tokens=64)
    running = [add(scheduler, 1, index) for index in range(decoders)]
    while not all(sequence.computed for sequence in running):
        step(scheduler)
    long = add(scheduler, 300, 1000)
    assert step(scheduler) == dict.fromkeys(running, 1) | {long: room}


def test_a_draft_is_never_split_over_two_steps():
    scheduler = Scheduler(64, 32, 8)
    sequence = add(scheduler, 34)
    sequence.credit = 4
    assert scheduler.plan() == [(sequence, 34)]


def test_nobody_overtakes_a_prompt_that_waits_for_blocks():
    scheduler = Scheduler(4, 256, 8)
    first = add(scheduler, 20)
    step(scheduler)
    long, _short = add(scheduler, 60, 1000), add(scheduler, 2, 2000)
    assert list(step(scheduler)) == [first]
    scheduler.remove(first)
    assert list(step(scheduler)) == [long]


@pytest.mark.parametrize("answer", [16, 128, 400])
def test_a_long_queue_is_served_with_little_computed_twice(answer):
    scheduler = Scheduler(1024, 256, 256)
    waiting, computed = {add(scheduler, 128, 1000 * index) for index in range(300)}, 0
    while waiting:
        plan = step(scheduler)
        computed += sum(plan.values())
        for sequence in plan:
            if len(sequence.tokens) == 128 + answer:
                scheduler.remove(sequence)
                waiting.remove(sequence)
    assert computed < (1.02 if answer <= 128 else 1.2) * 300 * (127 + answer)


def test_the_youngest_gives_way_when_blocks_run_out():
    scheduler = Scheduler(3, 256, 8)
    old, young = add(scheduler, BLOCK), add(scheduler, BLOCK, 1000)
    step(scheduler)
    assert (list(step(scheduler)), young.blocks, scheduler.preemptions) == ([old], [], 1)


def test_a_paused_sequence_gives_way_before_the_youngest():
    scheduler = Scheduler(3, 256, 8)
    old, young = add(scheduler, BLOCK), add(scheduler, BLOCK, 1000)
    step(scheduler)
    pause(old)
    for _ in range(BLOCK + 1):
        assert list(step(scheduler)) == [young]
    assert old.blocks == []


def test_sequences_that_wake_together_do_not_overfill_a_step():
    scheduler, sequences = Scheduler(64, 256, 2), []
    for index in range(5):
        sequences.append(add(scheduler, 4, index))
        step(scheduler)
        pause(sequences[-1])
    for sequence in sequences:
        sequence.credit, sequence.paused = 1, False
    assert list(step(scheduler)) == sequences[:2]


def test_a_released_prefix_is_found_again_short_of_the_token_to_be_sampled_from():
    scheduler = Scheduler(64, 256, 8)
    first = add(scheduler, 3 * BLOCK)
    step(scheduler)
    scheduler.remove(first)
    assert scheduler.used_blocks == 0
    others = [add(scheduler, 3 * BLOCK, **fields) for fields in ({}, {"salt": b"x"}, {"scored_from": 0})]
    step(scheduler)
    assert [other.cached for other in others] == [2 * BLOCK, 0, 0]


def test_an_unheld_prefix_is_worn_away_from_its_end():
    pool = BlockPool(3)
    blocks = [pool.take(), pool.take()]
    for block, name in zip(blocks, (b"a", b"b"), strict=True):
        pool.name(block, name)
    pool.give_back(blocks)
    pool.take()
    pool.take()
    assert (pool.find(b"a"), pool.find(b"b"), pool.free) == (blocks[0], None, 1)


def test_a_shared_block_is_free_only_when_its_last_holder_lets_go():
    pool = BlockPool(1)
    pool.share(block := pool.take())
    pool.give_back([block])
    assert pool.free == 0
    pool.give_back([block])
    assert pool.free == 1
