"""The Triton back end's steps: launched behind one another, followed by other ranks, and checked at start-up."""

from functools import partial

import pytest

pytest.importorskip("triton")

import torch

from engine.backend import Chunk
from engine.core import Engine
from engine.gpu import backend, drawing, graphs, sampling
from engine.gpu.model import DeviceModel
from engine.gpu.reading import read_stored
from engine.interface import Sampling
from engine.models.families import read_config, read_spec
from engine.ranks import ALONE, Ranks
from engine.scheduler import Scheduler
from engine.weights.safetensors import list_tensors
from tests import random_models
from tests.engine.driving import engine_for, tokens_of
from tests.engine.gpu.device import DEVICE
from tests.engine.test_overlap import admit, serve

SETTINGS = [Sampling(0.8, top_p=0.9, presence_penalty=-2, seed=1), Sampling(0, repetition_penalty=0.3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    return random_models.build(tmp_path_factory.mktemp("steps"), max_position_embeddings=32, **small)


def load(folder, report, ranks=ALONE):
    tensors = list_tensors(folder)
    spec = read_spec(read_config(folder), tensors, False)
    model = DeviceModel(spec, partial(read_stored, tensors), DEVICE, torch.float32, ranks)
    served = backend.TritonBackend(model, 32, 1, report)
    served.allocate(32)
    return served


def answers(engine):
    for request, settings in enumerate(SETTINGS):
        admit(engine, request, [9, 8, 7, 6][request:], settings)
    return [tokens_of(outputs) for outputs in serve(engine, {0: 3, 1: 5}).values()]


def test_tokens_that_are_fed_on_the_device_are_those_of_plain_steps(folder, replays, step_checks, monkeypatch):
    engine, fed, feed = Engine(load(folder, pytest.fail), Scheduler(32, 32, 2), 32), [], sampling.DeviceSampler.feed
    monkeypatch.setattr(sampling.DeviceSampler, "feed", lambda *given: fed.append(feed(*given)))
    assert answers(engine) == answers(engine_for(folder, "torch", max_context=32))
    assert len(fed) == 4


@pytest.mark.parametrize(
    ("part", "name", "warning"),
    [
        (drawing, "draw", "warning: sampling on the device failed its check"),
        pytest.param(
            sampling.DeviceSampler, "feed", "warning: overlapping steps failed its check", marks=pytest.mark.slow
        ),
    ],
)
def test_a_bad_fast_path_is_dropped_with_a_warning(part, name, warning, folder, replays, step_checks, monkeypatch):
    # A draw that wrote nothing could leave an earlier test's right answer in the reused memory.
    monkeypatch.setattr(part, name, lambda *given: given[-1].zero_() if name == "draw" else None)
    news = []
    engine = Engine(load(folder, news.append), Scheduler(32, 32, 2), 32)
    assert [line.split(" (")[0] for line in news] == [warning]
    assert not engine.overlaps
    assert answers(engine) == answers(engine_for(folder, "torch", max_context=32))


class NotedRanks(Ranks):
    """One of two. The other's answer is no at the given question."""

    size = 2

    def __init__(self, rank, no_at=None):
        self.rank, self.calls, self._no_at = rank, [], no_at

    def sum(self, tensor):
        self.calls.append(tuple(tensor.shape))
        return tensor

    def all_agree(self, passed):
        self.calls.append("agree")
        return passed and self.calls.count("agree") != self._no_at


def test_ranks_make_the_same_collective_calls_when_a_graph_fails_on_one(folder, replays, monkeypatch):
    leader, other, news = NotedRanks(0, no_at=2), NotedRanks(1), []
    served = load(folder, news.append, leader)
    record = graphs.Graphs.record
    monkeypatch.setattr(graphs.Graphs, "record", lambda *given: record(*given) or 1 / 0)
    following = load(folder, news.append, other)
    served.forward([Chunk([1], 0, [0], 1)])
    following.follow([Chunk([1], 0, [0], 1)])
    assert leader.calls == other.calls
    assert [line.split(" (")[0] for line in news] == ["warning: CUDA graphs failed their check"] * 2
    assert not replays
    assert not served.overlaps
