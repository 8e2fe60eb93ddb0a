"""The ranks' parts of a model add up to the whole, or the model is refused."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import loading
from engine.backend import CannotServe
from engine.loading import Options, load_backend
from engine.models.split_checkpoint import SPLIT_TYPES
from engine.parallel import splitting
from tests.engine.driving import TOLERANCE, error, in_chunks, logits_of, random_tokens, reference
from tests.engine.hybrids import HYBRIDS
from tests.engine.parallel.threaded import on_ranks
from tests.gguf_files import convert
from tests.random_models import GEMMA3, build

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1, 2, 3, 4, 5, 6, 7, 8], "long_factor": [9] * 8}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "ministral": {"head_dim": 16, "sliding_window": 21},
    "ministral3": {"head_dim": 16},
    "qwen3": {"head_dim": 24},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 256},
    "glm4": {"head_dim": 16},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 21, "attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3,
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "glm4_moe": ROUTED | {"attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {"head_dim": 16, "sliding_window": 21, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 12},
} | HYBRIDS
QUICK = ("llama", "phi3", "gpt2", "gpt_oss", "qwen3_5_moe_text")
TOKENS = random_tokens(60)


def load(path, ranks, **options):
    options = {"device": "cpu", "threads": 1, "tensor_parallel": ranks.size} | options
    return load_backend(Options(str(path), **options), lambda news: None, ranks)


def assert_adds_up(folder, size):
    def logits(ranks):
        backend = load(folder, ranks)
        backend.allocate(16, states=4)
        return in_chunks(backend, TOKENS, (30, 1, 1))

    want = logits_of(reference(folder), TOKENS)
    assert max(error(got, want) for got in on_ranks(size, logits)) < TOLERANCE


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in SPLIT_TYPES])
def test_two_ranks_give_the_logits_of_the_whole_model(tmp_path, kind):
    folder = build(tmp_path, kind, **FAMILIES.get(kind, {}))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        # An expert's biases start as zeros, which could be added any number of times.
        if name.endswith("_proj_bias"):
            tensor += 0.2 * torch.randn_like(tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_adds_up(folder, 2)


@pytest.mark.parametrize("kind", ["qwen2", "phi3"])
def test_ranks_that_outnumber_the_kv_heads_keep_copies(tmp_path, kind):
    assert_adds_up(build(tmp_path, kind), 4)


def test_experts_that_are_stored_as_one_tensor_are_split_too(tmp_path):
    folder = build(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"])
    joined = {name: each.contiguous() for name, each in reference(folder).state_dict().items()}
    assert any(name.endswith("experts.gate_up_proj") for name in joined)
    save_file(joined, folder / "model.safetensors", {"format": "pt"})
    assert_adds_up(folder, 2)


@pytest.mark.parametrize(
    ("kind", "config", "size", "cause"),
    [
        ("llama", {}, 3, "is 3, which does not divide the model's 4 attention heads"),
        ("llama", {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 KV heads"),
        ("llama", {"intermediate_size": 97}, 2, "97 MLP columns"),
        ("qwen3_5_text", HYBRIDS["qwen3_5_text"], 4, "2 delta heads"),
        ("olmo2", {}, 2, "cannot split a model of type olmo2"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(tmp_path, kind, config, size, cause):
    folder = build(tmp_path, kind, **config)
    with pytest.raises(CannotServe, match=cause):
        on_ranks(size, lambda ranks: load(folder, ranks))


@pytest.mark.parametrize("options", [{"backend": "kernels"}, {"quantize": "q8_0"}, {}], ids=["kernels", "q8_0", "gguf"])
def test_what_only_the_cpu_kernels_do_is_refused(tiny_llama, tmp_path, options):
    path = tiny_llama if options else convert(tiny_llama, tmp_path / "model.gguf", "F16")
    with pytest.raises(CannotServe, match="the CPU kernels cannot honour --tensor-parallel 2"):
        on_ranks(2, lambda ranks: load(path, ranks, **options))


def test_a_part_that_is_left_out_of_the_sums_is_found_at_start_up(tiny_llama, monkeypatch):
    monkeypatch.setattr(splitting, "SUMMED", re.compile(r".*\.self_attn"))
    with pytest.raises(CannotServe, match="other logits on each"):
        on_ranks(2, lambda ranks: load(tiny_llama, ranks))


def test_ranks_with_other_weights_or_options_are_refused(tiny_llama, tmp_path):
    paths = tiny_llama, build(tmp_path, seed=99)
    with pytest.raises(CannotServe, match="differ in their checkpoint"):
        on_ranks(2, lambda ranks: load(paths[ranks.rank], ranks))
    with pytest.raises(CannotServe, match="--dtype, which is auto on rank 0 and float16 on rank 1"):
        on_ranks(2, lambda ranks: load(tiny_llama, ranks, dtype=["auto", "float16"][ranks.rank]))


def test_all_ranks_take_torch_if_one_cannot_run_triton(tiny_llama, monkeypatch):
    verdicts = iter([None, loading.Unsupported("the triton package is not installed")])

    def check_spec(spec):
        if verdict := next(verdicts):
            raise verdict

    monkeypatch.setattr(loading.gpu_support, "check_spec", check_spec)
    monkeypatch.setattr(loading, "_take_gpu", lambda asked, ranks: f"cuda:{ranks.rank}")
    monkeypatch.setattr(loading, "_load_torch", lambda options, checkpoint, device, *_: f"torch on {device}")
    assert on_ranks(2, lambda ranks: load(tiny_llama, ranks, device="cuda")) == ["torch on cuda:0", "torch on cuda:1"]
