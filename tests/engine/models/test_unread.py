"""A tensor that bears on the logits is read, or the checkpoint is refused in a line that names it."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.backend import CannotServe
from engine.models.families import read_config, read_spec
from engine.models.spec import Unsupported
from engine.weights.safetensors import list_tensors
from tests.engine.driving import BACKENDS, backend_for, in_chunks, random_tokens
from tests.engine.models.test_families import edit_config
from tests.random_models import build

LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj"
HARMLESS = [
    f"{LAYER}.self_attn.rotary_emb.inv_freq",
    f"{LAYER}.self_attn.rotary_emb.cos_cached",
    f"{LAYER}.self_attn.masked_bias",
    f"{LAYER}.self_attn.bias",
    f"{LAYER}.self_attn.k_scale",
    "model.vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight",
    "model.mm_projector.0.weight",
    "multi_modal_projector.linear_1.bias",
    "mtp.fc.weight",
    "model.layers.2.eh_proj.weight",
    "v_head.summary.weight",
]


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "copy")


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | changes(tensors), path, metadata={"format": "pt"})


def assert_refused(folder, name):
    # Both kinds of kernels take their model from `read_spec`.
    with pytest.raises(Unsupported, match=re.escape(name)):
        read_spec(read_config(folder), list_tensors(folder), False)
    for backend in (*BACKENDS, "auto"):
        with pytest.raises(CannotServe, match=rf"\A.*{re.escape(name)}.*\Z"):
            backend_for(folder, backend)


@pytest.mark.parametrize("quantization", [None, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv", None])
def test_quantized_weights_are_not_served_without_their_scales(folder, quantization, dtype, scale):
    scales = {f"{DOWN}.{scale}": torch.tensor(0.01)} if scale else {}
    edit_tensors(folder, lambda old: {f"{DOWN}.weight": (old[f"{DOWN}.weight"] * 100).to(dtype)} | scales)
    if quantization:
        edit_config(folder, quantization_config=quantization)
    assert_refused(folder, f"{DOWN}.{scale or 'weight'}")


@pytest.mark.parametrize("scale", ["activation_scale", "input_scale", "output_scale", "k_scale"])
def test_a_scale_for_activations_is_not_taken_for_the_weights_own(folder, scale):
    scales = {f"{DOWN}.{scale}": torch.tensor(0.01)}
    edit_tensors(folder, lambda old: {f"{DOWN}.weight": old[f"{DOWN}.weight"].to(torch.float8_e4m3fn)} | scales)
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    with pytest.raises(CannotServe, match=f"{DOWN}.weight is stored as F8_E4M3 and has no scale"):
        backend_for(folder, "auto")


def test_scales_that_a_known_method_leaves_unread_are_not_blamed_on_the_config(folder, monkeypatch):
    monkeypatch.setattr("engine.transformers.loading.knows_quantization", lambda method: True)
    edit_tensors(folder, lambda _: {f"{DOWN}.weight_scale": torch.tensor(0.01)})
    edit_config(folder, quantization_config={"quant_method": "other"})
    with pytest.raises(CannotServe, match="weight_scale, which would go unread: use a 16-bit checkpoint"):
        backend_for(folder, "auto")


@pytest.mark.parametrize(
    "name",
    [
        f"{DOWN}.bias",
        f"{DOWN}.weight_scale",
        f"{DOWN}.lora_A.weight",
        f"{LAYER}.input_layernorm.bias",
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.self_attn.sinks",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "unheard.of",
    ],
)
def test_a_tensor_that_would_go_unread_is_named(folder, name):
    edit_tensors(folder, lambda _: {name: torch.ones(64)})
    assert_refused(folder, name)


@pytest.mark.parametrize("part", ["bias", "weight_scale", "weight_offset"])
def test_a_tensor_beside_an_experts_weights_is_not_lost_when_they_are_fused(tmp_path, part):
    folder = build(tmp_path, "mixtral", num_local_experts=2)
    edit_tensors(folder, lambda _: {f"{LAYER}.block_sparse_moe.experts.0.w2.{part}": torch.ones(64)})
    with pytest.raises(CannotServe, match=rf"\A.*experts.*{part}.*\Z"):
        backend_for(folder, "auto")


@pytest.mark.parametrize("backend", BACKENDS)
def test_tensors_that_text_does_not_need_change_nothing(folder, backend):
    before = in_chunks(backend_for(folder, backend), random_tokens(8), ())
    extra = {name: torch.ones(8) for name in HARMLESS} | {"model.norm.bias": torch.zeros(64)}
    edit_tensors(folder, lambda _: extra | {"visual.proj.weight": torch.ones(8).to(torch.float8_e4m3fn)})
    edit_config(folder, num_nextn_predict_layers=1)
    assert (in_chunks(backend_for(folder, backend), random_tokens(8), ()) == before).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_head_that_is_stored_though_the_config_ties_it_is_read(folder, backend):
    before = in_chunks(backend_for(folder, backend), random_tokens(8), ())
    edit_config(folder, tie_word_embeddings=True)
    assert (in_chunks(backend_for(folder, backend), random_tokens(8), ()) == before).all()
    edit_tensors(folder, lambda old: {"lm_head.weight": old["model.embed_tokens.weight"].clone()})
    assert (in_chunks(backend_for(folder, backend), random_tokens(8), ()) != before).any()
