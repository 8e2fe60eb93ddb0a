"""Gemma 3, Qwen3-MoE and Qwen3.5 from GGUF files, where the converter changes much and leaves much unsaid."""

import numpy as np
import pytest

from engine.backend import CannotServe
from engine.models.gguf import read_gguf
from engine.models.gguf.architectures import ARCHITECTURES
from engine.models.gguf.keys import Keys, read_config
from engine.models.spec import DeltaSpec
from engine.weights.gguf_shards import digest_shards, read_shards
from tests.engine.driving import TOLERANCE, backend_for, error, in_chunks, logits_of, random_tokens, reference
from tests.gguf_files import WIDE, convert, write
from tests.random_models import build

GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
FAMILIES = {
    "gemma3": {"model_type": "gemma3_text", "num_hidden_layers": 7, "head_dim": 32, "query_pre_attn_scalar": 32}
    | {"sliding_window": 21, "rope_parameters": GEMMA_ROPE},
    "qwen3moe": {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"norm_topk_prob": True, "head_dim": 32},
    "qwen35": {"model_type": "qwen3_5_text", "num_hidden_layers": 3, "head_dim": 32, "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp(name), **config) for name, config in FAMILIES.items()}


@pytest.fixture
def converted(folders, tmp_path):
    """`keys` are under the architecture's name."""

    def file(architecture, keys=None, **changes):
        own = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.gguf"
        return convert(folders[architecture], path, keys=own, **changes)

    return file


def arrays_of(file):
    return {name: stored.floats() for name, stored in read_shards(file).tensors.items()}


def assert_same_weights(file, other):
    assert digest_shards(read_gguf(file).tensors) == digest_shards(read_gguf(other).tensors)


def logits(file):
    return in_chunks(backend_for(file, "auto"), random_tokens(100), (50, 1))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_each_architecture_gives_transformers_logits(folders, converted, architecture):
    expected = logits_of(reference(folders[architecture]), random_tokens(100))
    assert error(logits(converted(architecture)), expected) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_quantized_file_gives_the_logits_of_its_dequantized_weights(tmp_path, architecture):
    # With every expert chosen, rounding cannot change the choice.
    experts = {"moe_intermediate_size": 256, "num_experts_per_tok": 6} if architecture == "qwen3moe" else {}
    folder = build(tmp_path, **FAMILIES[architecture] | WIDE | experts)
    file = convert(folder, tmp_path / "packed.gguf", lambda name: "Q6_K" if "down" in name else "Q8_0")
    header = read_shards(file)
    wide = write(tmp_path / "wide.gguf", header.metadata, {n: (t.floats(), None) for n, t in header.tensors.items()})
    assert error(logits(file), logits(wide)) < 0.08


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({}, [21, 21, 21, 21, 21, 512, 21]),
        ({"attention.sliding_window_pattern": 3}, [21, 21, 512, 21, 21, 512, 21]),
        ({"attention.sliding_window_pattern": [False, True] * 3 + [False]}, [512, 21, 512, 21, 512, 21, 512]),
        ({"attention.sliding_window": None}, [512] * 7),
    ],
)
def test_gemmas_layers_with_a_window_have_their_own_unscaled_rope(converted, keys, windows):
    attentions = read_gguf(converted("gemma3", keys | {"rope.freq_base_swa": None})).spec.attentions
    assert [attention.window for attention in attentions] == windows
    expected = [1e4**-0.5 if window == 21 else 5000**-0.5 / 8 for window in windows]
    assert [attention.rope.frequencies[8] for attention in attentions] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("layers", "hidden", "heads", "head_size", "scalar"),
    [(62, 5376, 32, 128, 168), (40, 5376, 32, 128, 168), (48, 3840, 16, 256, 256), (62, 3840, 16, 256, 256)],
)
def test_gemma_27b_has_its_own_query_scale_at_any_depth(layers, hidden, heads, head_size, scalar):
    own = {"block_count": layers, "embedding_length": hidden, "attention.head_count": heads, "context_length": 99}
    own |= {"attention.key_length": head_size, "feed_forward_length": 8, "attention.layer_norm_rms_epsilon": 1e-6}
    keys = Keys({f"gemma3.{key}": value for key, value in own.items()}, "gemma3")
    spec = ARCHITECTURES["gemma3"].read_spec(keys, read_config(keys, False), ())
    assert {attention.scale for attention in spec.attentions} == {scalar**-0.5}


@pytest.mark.parametrize("dtype", ["F32", "Q8_0"])
def test_experts_gates_and_ups_may_be_one_tensor(converted, dtype):
    arrays, names = arrays_of(converted("qwen3moe")), ["blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"]
    fused = dict.fromkeys(names) | {"blk.1.ffn_gate_up_exps.weight": np.concatenate([arrays[n] for n in names], 1)}
    assert_same_weights(converted("qwen3moe", dtype=dtype, tensors=fused), converted("qwen3moe", dtype=dtype))


def test_keys_that_only_state_what_qwen3_moe_does_are_accepted(converted):
    keys = {"expert_shared_feed_forward_length": 0, "expert_weights_norm": True, "expert_group_count": 1}
    assert read_gguf(converted("qwen3moe", keys)).spec.layers[0].mlp.normalized


def test_qwen3_5s_gated_queries_keys_and_values_may_be_one_tensor(converted):
    arrays, names = arrays_of(plain := converted("qwen35")), [f"blk.1.attn_{part}.weight" for part in "qkv"]
    fused = dict.fromkeys(names) | {"blk.1.attn_qkv.weight": np.concatenate([arrays[name] for name in names])}
    assert_same_weights(converted("qwen35", tensors=fused), plain)


def test_an_older_qwen3_5_file_gives_its_layers_by_an_interval(converted):
    spec = read_gguf(converted("qwen35", {"attention.recurrent_layers": None, "full_attention_interval": 2})).spec
    assert [isinstance(layer.attention, DeltaSpec) for layer in spec.layers] == [True, False, True]


def test_layers_for_drafting_are_left_out_and_are_no_model_by_themselves(converted):
    arrays = arrays_of(plain := converted("qwen35"))
    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    drafting = {name.replace("blk.1.", "blk.3."): array for name, array in arrays.items() if "blk.1." in name}
    drafting["blk.3.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    assert_same_weights(converted("qwen35", keys, tensors=drafting), plain)
    with pytest.raises(CannotServe, match="only the layers that draft"):
        read_gguf(converted("qwen35", keys, tensors=dict.fromkeys(n for n in arrays if "blk." in n) | drafting))


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "it caps its logits"),
        ("gemma3", {"attention.scale": 0.1}, "would ignore gemma3.attention.scale"),
        ("gemma3", {"attention.sliding_window_pattern": [True]}, "not a flag for each of 7 layers"),
        ("gemma3", {"rope.dimension_count": 8}, "only part of each head"),
        ("gemma3", {"nextn_predict_layers": 1}, "would ignore gemma3.nextn_predict_layers"),
        ("qwen3moe", {"expert_weights_norm": False}, "would ignore qwen3moe.expert_weights_norm"),
        ("qwen3moe", {"expert_gating_func": 2}, "would ignore qwen3moe.expert_gating_func"),
        ("qwen3moe", {"expert_used_count": 7}, "chooses 7 of 6"),
        ("qwen3moe", {"expert_count": 5}, r"no tensor blk.0.ffn_down_exps.weight of shape \(5, 64, 32\)"),
        ("qwen3moe", {"expert_count": 2**31}, "it claims 4294967296 experts"),
        ("qwen3moe", {"attention.sliding_window": 9}, "which layers"),
        ("qwen35", {"expert_count": 4}, "would ignore qwen35.expert_count"),
        ("qwen35", {"rope.dimension_sections": [1, 1, 1, 1]}, "has the sections"),
        ("qwen35", {"rope.dimension_count": 7}, "only part of each head"),
        ("qwen35", {"rope.dimension_count": 64}, "rotates 64 elements"),
        ("qwen35", {"ssm.group_count": 4}, "cannot share 4 key heads"),
        ("qwen35", {"ssm.inner_size": 193}, "cannot share a width"),
        ("qwen35", {"ssm.conv_kernel": 3}, "no tensor blk.0.ssm_conv1d.weight"),
        ("qwen35", {"nextn_predict_layers": 3}, "3 of its 3 layers"),
    ],
)
def test_a_key_that_the_kernels_would_not_honour_is_refused(converted, architecture, keys, cause):
    with pytest.raises(CannotServe, match=cause):
        read_gguf(converted(architecture, keys))


def test_qwen3_5_with_experts_is_sent_to_its_safetensors(folders, tmp_path):
    with pytest.raises(CannotServe, match=r"only the torch back end .* use the model's safetensors"):
        read_gguf(convert(folders["qwen35"], tmp_path / "model.gguf", keys={"general.architecture": "qwen35moe"}))
