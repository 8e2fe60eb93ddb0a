"""Gemma 3 and mixtures of experts on the Triton kernels, and what those refuse."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from engine.backend import CannotServe, Chunk
from engine.checkpoint import open_checkpoint
from engine.gpu import checks, experts, fused, opening, reading
from engine.gpu.attention import attend, tile_rows
from engine.gpu.batch import StepTensors, lay_out
from engine.gpu.matrix import Matrix
from engine.gpu.support import SILU, check_spec
from engine.models.spec import Rope, Unsupported, Weight
from tests.engine import scenarios
from tests.engine.driving import edit_config, error, in_chunks, logits_of, random_tokens, reference
from tests.engine.gpu.device import DEVICE, LOGIT_TOLERANCE, ON_GPU
from tests.engine.gpu.shapes import gemma, mixture, shape
from tests.gguf_files import convert
from tests.random_models import DELTA, EXPERTS, GEMMA3, build

# The interpreter's time goes by the number of programs, which heads and a long context multiply.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
SCALED_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MODELS = {
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_parameters": SCALED_ROPE}),
    "gemma3-wide-heads": ("gemma3_text", GEMMA3 | {"head_dim": 256, "query_pre_attn_scalar": 168}),
    "experts": ("qwen3_moe", EXPERTS),
    "some-experts": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0], "head_dim": 24}),
}
# One layer of each kind, for tests of hundreds of steps.
FEW_LAYERS = {
    "gemma3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "experts": {"num_hidden_layers": 1},
}
TOKENS = random_tokens(40)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def built(folder, name, **changes):
    family, config = MODELS[name]
    folder.mkdir(exist_ok=True)
    return build(folder, family, **FEW_HEADS | config | changes)


def opened(path, dtype=torch.float32, news=None):
    def report(line):
        assert not line.startswith("warning"), line
        if news is not None:
            news.append(line)

    checkpoint = open_checkpoint(path)
    check_spec(spec := checkpoint.spec(False))
    return opening.open_backend(spec, checkpoint.tensors, DEVICE, 96, 1, report, dtype)


@pytest.fixture
def unchecked(monkeypatch):
    """Opening stops at the model, without the checks."""
    monkeypatch.setattr(opening, "check_kernels", lambda *_: None)
    monkeypatch.setattr(opening, "TritonBackend", lambda model, *_: model)


def logits_from(model):
    """Of a prompt, and then of a decoded token with a draft."""
    model.allocate(3)
    rows = []
    for chunk in (Chunk(TOKENS[:38], 0, [2, 0, 1], 38), Chunk(TOKENS[38:], 38, [2, 0, 1], 2)):
        arrays = lay_out([chunk], tile_rows(model.spec.attentions[0]))
        rows.append(model.run(StepTensors(**{name: torch.from_numpy(a).to(DEVICE) for name, a in arrays.items()})))
    return torch.cat(rows).float().cpu().numpy()


@pytest.mark.parametrize("name", ["gemma3", "some-experts", slow("gemma3-wide-heads"), slow("experts")])
def test_logits_are_those_of_transformers(name, tmp_path, unchecked, monkeypatch):
    monkeypatch.setattr(reading, "SLAB", 1000)
    folder = built(tmp_path, name)
    assert error(logits_from(opened(folder)), logits_of(reference(folder), TOKENS)) < LOGIT_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "experts"])
@pytest.mark.parametrize(("stored", "tolerance"), [("F32", LOGIT_TOLERANCE), ("Q8_0", 0.1)])
def test_a_gguf_file_gives_the_logits_of_its_source(name, stored, tolerance, tmp_path, unchecked):
    family, config = MODELS[name]
    # A file does not state the scale of its queries, and is quantized in blocks of 32.
    sizes = {"head_dim": 32, "query_pre_attn_scalar": 32, "moe_intermediate_size": 32}
    folder = build(tmp_path, family, **FEW_HEADS | config | {key: sizes[key] for key in sizes.keys() & config.keys()})
    keys = {"gemma3.attention.sliding_window_pattern": 2} if name == "gemma3" else {}
    checkpoint = open_checkpoint(convert(folder, tmp_path / "model.gguf", stored, keys=keys))
    model = opening.open_backend(checkpoint.spec(False), checkpoint.tensors, DEVICE, 96, 1, print, torch.float32)
    errors = map(error, logits_from(model), logits_of(reference(folder), TOKENS))
    # Quantizing can change a row's experts.
    assert np.quantile(list(errors), 1 if stored == "F32" else 0.5) < tolerance


@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8")
@pytest.mark.slow
@pytest.mark.parametrize(("name", "tile"), [("gemma3", None), ("gemma3", (8, 16)), ("experts", (16, 16))])
def test_fp8_that_transformers_wrote_stays_in_8_bits_in_graphs_too(name, tile, tmp_path, replays):
    plain = built(tmp_path / "plain", name, moe_intermediate_size=32)
    folder = shutil.copytree(plain, tmp_path / "fp8")
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=tile))
    stored, meant = (load_file(plain / "model.safetensors") for _ in range(2))
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        stored |= (parts := Fp8Quantize(owner).convert({key: stored[key]}))
        meant[key] = Fp8Dequantize(owner)._dequantize_one(*parts.values(), torch.float32)
    for place, tensors in ((plain, meant), (folder, stored)):
        save_file({key: each.contiguous().clone() for key, each in tensors.items()}, place / "new")
    for place in (plain, folder):
        (place / "new").replace(place / "model.safetensors")
    edit_config(folder, quantization_config=owner.quantization_config.to_dict())
    news = []
    served = opened(folder, news=news)
    assert any(line.startswith("FP8 weights stay in 8 bits") for line in news)
    served.allocate(4)
    replays.clear()
    got = in_chunks(served, TOKENS[:16], (13, 1), company=False)
    assert error(got, logits_of(reference(plain), TOKENS[:16])) < LOGIT_TOLERANCE
    assert replays == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", scenarios.SCENARIOS, ids=lambda scenario: scenario.__name__)
@pytest.mark.parametrize("name", ["gemma3", "experts"])
def test_however_a_sequence_comes_about_it_is_scored_as_by_transformers(name, scenario, tmp_path, replays, monkeypatch):
    monkeypatch.setattr(opening, "check_kernels", lambda *_: None)
    monkeypatch.setattr(scenarios, "load_backend", lambda options, _: opened(Path(options.path)))
    scenario(scenarios.Subject(built(tmp_path, name, **FEW_LAYERS[name]), "triton", tolerance=LOGIT_TOLERANCE))
    assert replays


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("gemma3", "bfloat16"), ("experts", "bfloat16"), ("experts", "float16")])
def test_16_bits_pass_the_checks_and_err_about_as_much_as_in_transformers(name, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "TritonBackend", lambda model, *_: model)
    folder, dtype = built(tmp_path, name), getattr(torch, dtype)
    theirs = reference(folder)
    want = logits_of(theirs, TOKENS)
    with torch.no_grad():
        rounded = theirs.to(dtype)(torch.tensor([TOKENS])).logits[0].float().numpy()
    # The median row, since a near tie between two experts can go either way.
    ours, allowed = (
        np.median(np.linalg.norm(got - want, axis=1)) for got in (logits_from(opened(folder, dtype)), rounded)
    )
    assert ours < 1.5 * allowed


def test_gemma_is_refused_in_float16():
    with pytest.raises(CannotServe, match=r"--dtype is float16.*Gemma 3.*bfloat16"):
        opening.open_backend(gemma(), {}, DEVICE, 32, 1, print, torch.float16)


@pytest.mark.parametrize("fault", ["output norm", "activation", "scale", "experts"])
def test_the_start_up_check_notices_a_fault_in(fault, monkeypatch):
    add_and_norm, gate, mix = fused.add_and_norm, fused.gate, experts.mix
    spec = mixture(heads=2, kv_heads=1) if fault == "experts" else gemma(heads=2, kv_heads=1, hidden=256)
    match fault:
        case "output norm":
            monkeypatch.setattr(fused, "add_and_norm", lambda a, b, _, *rest: add_and_norm(a, b, None, *rest))
        case "activation":
            monkeypatch.setattr(fused, "gate", lambda joined, _: gate(joined, SILU))
        case "scale":
            monkeypatch.setattr(checks.attention, "attend", lambda a, *rest: attend(replace(a, scale=0.25), *rest))
        case "experts":
            monkeypatch.setattr(experts, "mix", lambda spec, x, chosen, *rest: mix(spec, x, chosen.flip(1), *rest))
    with pytest.raises(checks.Mismatch):
        checks.check_kernels(spec, DEVICE, torch.float32)


def test_rows_that_crowd_one_expert_or_are_not_finite_harm_no_other_row(monkeypatch):
    monkeypatch.setattr(experts, "SHARE", 64)
    spec, random = mixture(hidden=24, inner=16, experts=4).layers[0].mlp, checks.Random(DEVICE, torch.float32)
    x, logits, first, second = random(70, 24), random(70, 4), random(4 * 32, 24), random(4 * 24, 16)
    logits[:, 1], logits[:, 2] = 9, -9
    x[0] = logits[0] = torch.nan
    routing = experts.route(spec, logits)
    got = experts.mix(spec, x, *routing, Matrix(first), Matrix(second))
    assert got[0].isnan().all()
    checks.require_close("the mixture", got[1:], checks.plain.mix(spec, x, *routing, first, second)[1:])


def with_last_attention(spec, **changes):
    last = replace(spec.layers[-1], attention=replace(spec.attentions[-1], **changes))
    return replace(spec, layers=(*spec.layers[:-1], last))


def test_what_the_kernels_do_not_compute_is_refused(tmp_path):
    layer = mixture().layers[0]
    expert = layer.mlp.experts[0]
    biased = replace(expert, down=replace(expert.down, bias=Weight("bias", (64,))))
    refused = {
        "recurrent layers": open_checkpoint(build(tmp_path, "qwen3_5_text", **DELTA)).spec(False),
        "gated": with_last_attention(gemma(), gated=True),
        "only part of each head": with_last_attention(gemma(), rope=Rope(np.ones(4, np.float32), 1.0)),
        "differs from layer to layer": with_last_attention(gemma(), kv_heads=1),
        "experts have biases": replace(shape(), layers=(replace(layer, mlp=replace(layer.mlp, experts=(biased,))),)),
    }
    for reason, spec in refused.items():
        with pytest.raises(Unsupported, match=reason):
            check_spec(spec)
