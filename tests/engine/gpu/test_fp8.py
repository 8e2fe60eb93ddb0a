"""FP8 weights, with torch's own conversions as the oracle."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

pytest.importorskip("triton")

import torch

from engine.backend import CannotServe
from engine.gpu import checks, experts, fallback, fp8, opening
from engine.gpu.linear import Linear
from engine.gpu.loader import ALL_WIDENED, Fp8Weights, Loader, device_bytes, find_fp8
from engine.gpu.model import DeviceModel
from engine.gpu.reading import read_stored
from engine.gpu.support import FailedCheck
from engine.models.spec import Projection, Weight
from engine.ranks import Ranks
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import TensorSource
from tests.engine.gpu.device import DEVICE, KERNEL_TOLERANCE, ON_GPU
from tests.engine.gpu.shapes import gemma, mixture, shape

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8")
WHOLE = 1 << 20


@dataclass
class InMemory(TensorSource):
    values: np.ndarray
    dtype: str = "F32"

    @property
    def shape(self):
        return self.values.shape

    def read(self, first=0, end=None):
        return self.values[first:end]


def random_fp8(size, tile):
    """A tensor with every finite code and a different scale in each tile, and the weights that it stands for."""
    tile = tuple(map(min, tile, size))
    codes = (torch.randint(127, size) + 128 * torch.randint(2, size)).to(torch.uint8)
    scales = (0.1 + torch.rand([math.ceil(a / b) for a, b in zip(size, tile, strict=True)])) / 500
    each = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: size[0], : size[1]]
    tensor = Fp8Tensor(size, InMemory(codes.numpy(), "F8_E4M3"), InMemory(scales.numpy()), tile)
    return tensor, codes.view(torch.float8_e4m3fn).float() * each


def tensors_for(spec, plain=()):
    """Every projection is in FP8, routers included, but for those in `plain`."""
    torch.manual_seed(0)
    tensors = {weight.name: InMemory(torch.randn(weight.shape).numpy()) for weight in spec.weights()}
    for projection in {each: None for layer in spec.layers for each in layer.projections if each not in plain}:
        tensors[projection.weight.name] = random_fp8(projection.weight.shape, (32, 32))[0]
    return tensors


def held_bytes(model):
    storages, waiting = {}, [model]
    for each in waiting:
        if isinstance(each, torch.Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        elif isinstance(each, list | tuple):
            waiting += each
        elif type(each).__module__.startswith("engine.gpu"):
            waiting += [getattr(each, name) for name in getattr(each, "__slots__", None) or vars(each)]
    return sum(storages.values())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("inputs", "parts", "rows"),
    [
        (1100, [(40, (WHOLE, WHOLE)), (24, (1, WHOLE)), (9, (16, 128))], 3),
        (72, [(20, (WHOLE, WHOLE)), (50, (WHOLE, WHOLE))], 513),
        (100, [(70, (7, 24))], 17),
        slow(1280, [(256, (128, 128)), (128, (128, 128))], 1),
        slow(300, [(200, (128, 128)), (72, (128, 128))], 200),
        slow(300, [(200, (128, 128)), (72, (1, 32))], 600),
        slow(1024, [(130, (1, WHOLE))], 512),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16), slow(torch.float16)])
def test_joined_projections_multiply_as_their_widened_weights_do(inputs, parts, rows, dtype):
    torch.manual_seed(0)
    made = [random_fp8((outputs, inputs), tile) for outputs, tile in parts]
    narrow = {Weight(str(index), tensor.shape): tensor for index, (tensor, _) in enumerate(made)}
    weights, x = torch.cat([widened for _, widened in made]).to(dtype), torch.randn(rows, inputs).to(dtype)
    first, *others = narrow
    bias = torch.randn(first.shape[0]).to(dtype)
    loader = Loader(lambda _: bias, DEVICE, dtype, Fp8Weights(narrow, weights.numel()))
    linear = Linear(loader, Projection(first, Weight("bias", bias.shape)), *map(Projection, others))
    out = torch.full((rows + 1, len(weights)), torch.nan, dtype=dtype, device=DEVICE)
    linear(x.to(DEVICE), out[:rows])

    want = x.double() @ weights.double().T
    want[:, : len(bias)] += bias
    assert linear.matrix.values.element_size() == 1
    assert (out[:rows].cpu() - want).abs().max() < max(KERNEL_TOLERANCE, torch.finfo(dtype).eps) * want.abs().max()
    assert out[rows].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("spec", [shape(), gemma(), mixture()], ids=["llama", "gemma", "experts"])
def test_the_memory_asked_for_is_the_memory_held(spec, dtype):
    # As after merging an adapter into the queries, which takes the keys and values that are joined to them along.
    tensors = tensors_for(spec, plain=[spec.attentions[0].query])
    read, sizes = partial(read_stored, tensors, device=DEVICE, dtype=dtype), []
    for narrow in (find_fp8(spec, tensors), ALL_WIDENED):
        sizes.append(device_bytes(spec, dtype, narrow))
        assert sizes[-1] == held_bytes(DeviceModel(spec, read, DEVICE, dtype, narrow=narrow))
    assert sizes[0] != sizes[1]


class Others(Ranks):
    """Other ranks, which fail the check with the given index."""

    def __init__(self, failing=None):
        self.said, self._failing = [], failing

    def all_agree(self, passed):
        self.said.append(passed)
        return passed and len(self.said) - 1 != self._failing


@pytest.fixture
def start(monkeypatch):
    """Opens a model as far as its weights. Returns the bytes that it holds, and the news."""
    monkeypatch.setattr(opening, "check_kernels", lambda *_: None)
    monkeypatch.setattr(opening, "TritonBackend", lambda model, *_: model)
    monkeypatch.setattr(fallback, "gigabytes", str)

    def opened(spec, ranks, tensors=None, dtype=torch.bfloat16):
        news = []
        model = opening.open_backend(spec, tensors or tensors_for(spec), DEVICE, 32, 1, news.append, dtype, ranks)
        return held_bytes(model), [line for line in news if "FP8" in line]

    return opened


def test_fp8_that_passes_its_check_stays_in_8_bits(start):
    spec, ranks = shape(), Others()
    size, news = start(spec, ranks)
    assert news == [f"FP8 weights stay in 8 bits, and the weights take {size}"]
    assert size < device_bytes(spec, torch.bfloat16, ALL_WIDENED)
    assert ranks.said == [True] * 3


def test_fp8_that_is_joined_to_wider_weights_is_widened_and_counted(start, monkeypatch):
    monkeypatch.setattr(opening, "check_fp8", lambda *_: None)
    spec = shape()
    size, news = start(spec, Others(), tensors_for(spec, plain=[spec.attentions[0].query]))
    assert news == [f"2 of 6 FP8 matrices are widened to 16 bits, and the weights take {size}"]


def misscaled(matrix):
    return matrix if matrix.scales is None else replace(matrix, scales=matrix.scales.flip(0))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("older GPU", "this GPU has 8.6"),
        ("another rank", "on another rank"),
        ("few rows", "differs"),
        ("many rows", "differs"),
        slow("experts", "experts' product differs"),
    ],
)
def test_fp8_that_cannot_be_used_is_widened_on_every_rank_with_its_memory_stated(fault, cause, start, monkeypatch):
    spec, ranks = mixture() if fault == "experts" else shape(), Others(1 if fault == "another rank" else None)
    multiply, widen, mix = fp8.multiply, fp8.widen, experts.mix
    match fault:
        case "older GPU":
            monkeypatch.setattr(fallback, "_capability", lambda _: (8, 6))
        case "another rank":
            monkeypatch.setattr(opening, "check_fp8", lambda *_: None)
        case "few rows":
            monkeypatch.setattr(fp8, "multiply", lambda x, matrix, *rest: multiply(x, misscaled(matrix), *rest))
        case "many rows":
            monkeypatch.setattr(fp8, "widen", lambda matrix, scratch: widen(misscaled(matrix), scratch))
        case "experts":
            monkeypatch.setattr(experts, "mix", lambda *given: mix(*given[:-1], misscaled(given[-1])))
    size, [line] = start(spec, ranks)
    assert size == device_bytes(spec, torch.bfloat16, ALL_WIDENED)
    assert line.startswith("warning: FP8 products cannot be used")
    assert cause in line
    assert line.endswith(f"widened to 16 bits and take {size}")
    assert ranks.said == [True, fault == "another rank", True]


def test_a_rank_without_fp8_asks_the_others_the_same_questions(start):
    spec, ranks = shape(), Others()
    assert start(spec, ranks, tensors_for(spec, plain=spec.layers[0].projections))[1] == []
    assert ranks.said == [True] * 3


@pytest.mark.parametrize(("failing", "error"), [(0, FailedCheck), (2, CannotServe)], ids=["kernels", "memory"])
def test_what_stops_one_rank_stops_all_at_the_same_question(failing, error, start, monkeypatch):
    monkeypatch.setattr(opening, "check_fp8", lambda *_: None)
    bystander, culprit = Others(failing), Others()
    with pytest.raises(error, match="on another rank"):
        start(shape(), bystander)
    monkeypatch.setattr(opening, *(("free_on", lambda _: 0) if failing else ("check_kernels", lambda *_: 1 / 0)))
    with pytest.raises(error, match=r"the weights need|division by zero"):
        start(shape(), culprit)
    assert len(bystander.said) == len(culprit.said) == failing + 1


@pytest.mark.slow
def test_experts_in_8_bits_match_their_widened_weights(start, monkeypatch):
    monkeypatch.setattr(checks, "TOLERANCE", KERNEL_TOLERANCE)
    spec = mixture(hidden=200, inner=72)
    _, news = start(spec, Others(), tensors_for(spec, plain=[spec.layers[0].mlp.router]), torch.float32)
    assert news[0].startswith("FP8 weights stay in 8 bits")
