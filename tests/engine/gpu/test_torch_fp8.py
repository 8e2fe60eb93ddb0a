"""FP8 weights on the torch back end, against float32 transformers on the widened weights."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from engine import loading, torch_weights
from engine.backend import CannotServe
from engine.checkpoint import open_checkpoint
from engine.choosing import Chooser
from engine.gpu import experts, fallback, fp8, products
from engine.gpu.matrix import Matrix
from engine.ranks import Ranks
from engine.torch_weights import TorchWeights
from engine.transformers.backend import TorchBackend
from engine.weights.fp8 import Fp8Tensor
from tests.engine.driving import error, in_chunks, logits_of, random_tokens, reference
from tests.engine.gpu.device import DEVICE, LOGIT_TOLERANCE, ON_GPU
from tests.engine.gpu.test_fp8 import Others
from tests.engine.hybrids import HYBRIDS
from tests.engine.weights.quantizing import quantize
from tests.random_models import build

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8")
FAMILIES = HYBRIDS | {"mixtral": {"num_local_experts": 4}, "ministral3": {"head_dim": 16}, "qwen2": {}}
TOKENS = random_tokens(12)


def in_fp8(folder, family, tile=(16, 16), skipped="none", widened="none"):
    """As transformers quantizes it. `folder / "plain"` has the weights that it stands for."""
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=tile))

    def convert(name, weight):
        parts = Fp8Quantize(owner).convert({name: weight})
        meant = Fp8Dequantize(owner)._dequantize_one(*parts.values(), torch.float32)
        return parts, meant.bfloat16() if widened in name else meant

    def chosen(name):
        ends = ("_proj", "_qkv", "_z", ".w1", ".w2", ".w3")
        return name.endswith(tuple(f"{end}.weight" for end in ends)) and skipped not in name

    quantize(build(folder, family, **FAMILIES[family]), owner.quantization_config.to_dict(), convert, chosen)
    checkpoint = open_checkpoint(folder)
    return TorchWeights(folder, checkpoint.config, checkpoint.tensors, DEVICE, torch.float32)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return in_fp8(tmp_path_factory.mktemp("fp8"), "qwen3_5_moe_text")


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(products, "check_products", lambda *_: None)


def assert_right(weights, model):
    got = in_chunks(allocated(model), TOKENS, (9, 1), company=False)
    assert error(got, logits_of(reference(weights.folder / "plain"), TOKENS)) < LOGIT_TOLERANCE


def allocated(model):
    backend = TorchBackend(model, DEVICE)
    backend.allocate(8, states=4)
    return backend


def test_the_widened_weights_are_never_read_or_held_and_the_memory_asked_for_is_the_memory_held(
    mixture, unchecked, monkeypatch
):
    asked, matrices, at_load, news = [], [], [], []
    stack, load = fp8.stack, torch_weights.load_model

    def measured(*arguments):
        model, left_over = load(*arguments)
        at_load.extend(each.untyped_storage().nbytes() for each in model.parameters())
        return model, left_over

    monkeypatch.setattr(Fp8Tensor, "read", lambda *_: pytest.fail("widened"))
    monkeypatch.setattr(torch_weights, "load_model", measured)
    monkeypatch.setattr(torch_weights.machine, "require_memory", lambda _, size, *rest: asked.append(size))
    monkeypatch.setattr(fp8, "stack", lambda *arguments: matrices.append(stack(*arguments)) or matrices[-1])
    model, left_over = mixture.in_8_bits(news.append)
    rest = sum(each.nbytes for each in model.parameters())
    scratch = 4 * max(each.count for each in mixture.tensors.values() if isinstance(each, Fp8Tensor))
    assert sum(at_load) == rest + 4 * len(matrices)
    assert asked == [rest + scratch + sum(each.values.nbytes + each.scales.nbytes for each in matrices)]
    assert not left_over
    assert [line.partition(",")[0] for line in news] == ["FP8 weights stay in 8 bits"]
    tokens = torch.tensor([TOKENS], device=DEVICE)
    got = model(tokens, use_cache=False).logits[0].detach().cpu().numpy()
    assert error(got, logits_of(reference(mixture.folder / "plain"), TOKENS)) < LOGIT_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tile"),
    [("qwen3_5_text", (16, 16)), ("qwen3_5_moe_text", (16, 16)), ("ministral3", None), ("mixtral", (16, 32))],
)
def test_it_passes_its_check_and_gives_the_widened_models_logits(family, tile, tmp_path):
    weights, news = in_fp8(tmp_path, family, tile), []
    assert_right(weights, weights.in_8_bits(news.append)[0])
    assert news[0].startswith("FP8 weights stay in 8 bits")


@pytest.mark.slow
def test_biases_are_added_and_the_type_is_the_checkpoints_unless_one_is_asked_for(tmp_path):
    weights = in_fp8(tmp_path, "qwen2")
    assert_right(weights, weights.in_8_bits(lambda _: None)[0])
    model, _ = replace(weights, dtype=None).in_8_bits(lambda _: None)
    assert model.dtype == torch.bfloat16
    got = in_chunks(allocated(model), TOKENS, (9, 1), company=False)
    assert error(got, logits_of(reference(tmp_path / "plain"), TOKENS)) < 0.05


@pytest.mark.slow
def test_a_layers_experts_are_widened_if_one_of_them_is_not_in_fp8(tmp_path, unchecked):
    layer = "layers.0.block_sparse_moe.experts"
    weights, news = in_fp8(tmp_path, "mixtral", skipped=f"{layer}.2.w3", widened=layer), []
    assert_right(weights, weights.in_8_bits(news.append)[0])
    assert news[0].startswith("11 of 31 FP8 matrices are widened to 32 bits")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("old", "they need compute capability 8.9, and this GPU has 8.6"),
        ("product", "differs from the plain path"),
        pytest.param("experts", "the experts' product differs", marks=pytest.mark.slow),
        ("reader", "has no attribute 'weight'"),
        (0, "on another rank"),
        pytest.param(2, "on another rank", marks=pytest.mark.slow),
    ],
)
def test_the_weights_are_left_to_be_widened_if_the_products_cannot_be_used(fault, cause, mixture, monkeypatch):
    news, multiply, mix = [], fp8.multiply, experts.mix_gated
    if fault == "old":
        monkeypatch.setattr(fallback, "_capability", lambda _: (8, 6))
    elif fault == "product":
        monkeypatch.setattr(fp8, "multiply", lambda *arguments: multiply(*arguments).roll(1, 1))
    elif fault == "experts":
        monkeypatch.setattr(experts, "mix_gated", lambda *arguments: 1.1 * mix(*arguments))
    else:
        monkeypatch.setattr(products, "check_products", lambda *_: None)
    if fault == "reader":
        mlp = "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeMLP.forward"
        monkeypatch.setattr(mlp, lambda self, x: x @ self.up_proj.weight.T @ self.down_proj.weight.T)
    assert replace(mixture, ranks=Others(fault)).in_8_bits(news.append) is None
    assert news[-1].startswith("warning: FP8 products cannot be used")
    assert cause in news[-1]


def test_every_row_may_choose_one_expert_twice():
    x, first, second = (torch.randn(*size, device=DEVICE) for size in ((3, 16), (32, 16), (32, 16)))
    chosen, shares = torch.zeros(3, 2, dtype=torch.long, device=DEVICE), torch.ones(3, 2, device=DEVICE)
    chosen[0, 0] = 1
    got = experts.mix_gated(2, torch.relu, x, chosen, shares, Matrix(first), Matrix(second))
    each = (x @ first.view(2, 16, 16).mT).relu() @ second.view(2, 16, 16).mT
    torch.testing.assert_close(got, each[0] + each[chosen[:, 0], range(3)], rtol=1e-4, atol=1e-4)


def test_weights_that_do_not_fit_even_in_8_bits_are_refused(mixture, unchecked, monkeypatch):
    monkeypatch.setattr(torch_weights, "free_on", lambda _: 1000)
    with pytest.raises(CannotServe, match="the weights need"):
        mixture.in_8_bits(lambda _: None)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_on_a_gpu_each_rank_keeps_its_part_in_8_bits_and_only_the_leader_samples(rank, mixture, unchecked, monkeypatch):
    """The other rank adds nothing to the sums, so the part is compared with the same part widened."""
    ranks, news = Ranks(), []
    ranks.rank, ranks.size = rank, 2
    monkeypatch.setattr(loading, "_has_cuda", lambda: True)
    monkeypatch.setattr("engine.gpu.checks.check_sampling", lambda *_: None)
    # Any name but "cpu" is taken for a GPU's.
    monkeypatch.setattr(loading, "_take_gpu", lambda *_: f"{DEVICE}:0")
    monkeypatch.setattr(fallback, "_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch_weights, "free_on", lambda _: 1 << 30)
    settings = {"backend": "torch", "dtype": "float32", "threads": 1, "max_running": 2}
    folders = mixture.folder, mixture.folder / "plain"
    both = [loading.load_backend(loading.Options(str(each), **settings), news.append, ranks) for each in folders]
    assert sum(line.startswith("FP8 weights stay in 8 bits") for line in news) == 1
    assert not [line for line in news if line.startswith("warning")]
    for backend in both:
        assert isinstance(backend, Chooser) == (rank == 0)
        backend.allocate(8, states=4)
    assert error(*(in_chunks(backend, TOKENS, (9, 1), company=False) for backend in both)) < LOGIT_TOLERANCE
