import random
from contextlib import suppress
from typing import get_args

import msgpack
import pytest
import trio
import trio.testing

from actors import messages as m
from actors.link import BatcherLost, Link
from actors.wire import BadFrame, Decoder, Wire, encode
from engine.interface import Capabilities, Constraint, Failed, Sampled, Sampling, Score, Scoring, Standing

SCORE = Score(-0.1, ((4, -0.1), (5, float("-inf"))), 0.25)
FRAME = [
    m.Admit(
        1,
        (1, 70_000),
        1,
        Sampling(0.7, 5, 0.9, 0, 1, 0, 0, ((3, -2.5),), 2**64 - 1),
        Scoring(top=2),
        b"\0",
        Standing("a", -1, 2),
    ),
    m.Grant(1, 2, (3,), (4,), (Constraint(b"\xff\x01", (1,), ((2, 0.5),)), Constraint(), 7)),
    m.Extend((1, 2)),
    m.Pause(1),
    m.Release(2**40),
    Sampled(1, (4,), (True,), (SCORE,), (SCORE.pack(), SCORE.pack()), 16),
    Sampled(1, (4,), (False,), (), (), 0),
    Failed(1, "é"),
    m.Load(1, 2, 3, 4),
    m.Measure(),
    m.Limits(1, 2, 3, 4),
    m.Step(1, 0.5, 2.5, 3, ((4, 5),), (("a", 6),)),
    m.Loading("news"),
    m.LoadFailed("cause"),
    m.Beat(True),
    m.Stopped("rank 1 has exited"),
    m.Ready("torch", "cpu", 9, 8, 7, 6, b"digest", Capabilities(6, False, True)),
]
DATA = encode(FRAME[:2]) + encode([]) + encode(FRAME[2:])


def test_every_kind_of_message_survives_every_chunking():
    assert {type(message) for message in FRAME} == set(get_args(m.Message))
    chunkings = [[DATA[:cut], DATA[cut:]] for cut in range(len(DATA))] + [[bytes([byte]) for byte in DATA]]
    for chunks in chunkings:
        decoder = Decoder()
        # A repr also tells a named tuple from a plain one.
        assert repr([message for chunk in chunks for message in decoder.feed(chunk)]) == repr(FRAME)


def test_damaged_frames_raise_nothing_but_bad_frame():
    rng = random.Random(0)

    def anything(depth):
        if depth and rng.random() < 0.7:
            return [anything(depth - 1) for _ in range(rng.randrange(7))]
        return rng.choice([None, True, rng.randrange(12), -1, 1.5, "x", b"\x01", {"a": 1}, msgpack.ExtType(1, b"")])

    for _ in range(3000):
        damaged = bytearray(DATA)
        for _ in range(rng.randint(1, 4)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        shaped = msgpack.packb([[rng.randrange(12), *(anything(2) for _ in range(rng.randrange(7)))]])
        for data in (damaged, rng.randbytes(rng.randrange(40)), shaped, b"\x91" * rng.randrange(2000)):
            with suppress(BadFrame):
                Decoder().feed(data)


async def test_a_receive_cancelled_in_the_middle_of_a_frame_loses_nothing(autojump_clock):
    ours, theirs = trio.testing.memory_stream_pair()
    wire, data = Wire(ours), encode(FRAME)
    await theirs.send_all(data[:20])
    with trio.move_on_after(1):
        await wire.receive()
    await theirs.send_all(data[20:])
    await theirs.aclose()
    assert [frame async for frame in wire] == [FRAME]


async def test_an_unreadable_frame_is_the_loss_of_the_batcher():
    ours, theirs = trio.testing.memory_stream_pair()
    await theirs.send_all(b"\xc1")
    with pytest.raises(BatcherLost, match="unreadable"):
        await Link().run(wire := Wire(ours), wire)
