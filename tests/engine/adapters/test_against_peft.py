"""Adapters that the real peft wrote, against the logits of its own float32 model."""

import json
import sys

import pytest
import torch
import transformers

from engine.backend import CannotServe
from engine.loading import Options, load_backend
from tests import random_models
from tests.ecosystem.installing import uv
from tests.engine.driving import TOLERANCE, error, in_chunks, logits_of, random_tokens, reference

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
GPT2 = {"model_type": "gpt2"}
GEMMA = {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 16}
QWEN_MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "head_dim": 16, "intermediate_size": 64}
HYBRID = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
HYBRID |= {f"linear_{size}": 16 for size in ("key_head_dim", "value_head_dim")}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
ALL, SOME = {"target_modules": "all-linear"}, {"target_modules": ["q_proj", "down_proj"]}
TABLES, TYING = ["embed_tokens", "lm_head"], {"ensure_weight_tying": True}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# The base's config, the adapter's, and how many tokens are added.
CASES = {
    "every projection": ({}, ALL, 0),
    "patterns": ({}, ALL | {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 6}, "alpha_pattern": {"up_proj": 3}}, 0),
    "rsLoRA in one layer": ({}, SOME | {"use_rslora": True, "layers_to_transform": [1]}, 0),
    "DoRA": (BIASED, ALL | {"use_dora": True}, 0),
    "DoRA on the tables": (TIED, {"target_modules": TABLES, "use_dora": True}, 0),
    "biases": (BIASED, SOME | {"lora_bias": True, "bias": "all"}, 0),
    "the targets' biases": (BIASED, SOME | {"bias": "lora_only"}, 0),
    "a needless fan_in_fan_out": ({}, SOME | {"fan_in_fan_out": True}, 0),
    **{init: ({}, SOME | {"init_lora_weights": init}, 0) for init in ("gaussian", "orthogonal", "mica", "nora")},
    "GPT-2": (GPT2, {"target_modules": ["c_attn", "c_proj", "wte", "lm_head"], "fan_in_fan_out": True}, 0),
    "GPT-2 with DoRA": (GPT2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}, 2),
    "GPT-NeoX": ({"model_type": "gpt_neox"}, ALL, 2),
    "OPT": ({"model_type": "opt", "ffn_dim": 96, "word_embed_proj_dim": 64}, {"target_modules": TABLES[:1]}, 0),
    "Phi's head with a bias": ({"model_type": "phi"}, ALL | {"modules_to_save": ["lm_head"]}, 2),
    "Gemma's scaled embedding": (GEMMA, {"target_modules": ["embed_tokens", "v_proj"]}, 0),
    "whole modules": ({}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "norm"]}, 0),
    **{
        f"{name}, {'tied' if base else 'untied'}, {added} added": (base, lora, added)
        for base in ({}, TIED)
        for added in (0, 3)
        for name, lora in {
            "no table": SOME,
            "LoRA on the embedding": {"target_modules": TABLES[:1]},
            "LoRA on the head": {"target_modules": TABLES[1:]},
            "LoRA on both, kept tied": {"target_modules": TABLES} | TYING,
            "a copy of the embedding": SOME | {"modules_to_save": TABLES[:1]},
            "a copy of the head": SOME | {"modules_to_save": TABLES[1:]},
            "copies of both": SOME | {"modules_to_save": TABLES},
            "a copy, kept tied": SOME | {"modules_to_save": TABLES[:1]} | TYING,
            "tokens": SOME | {"trainable_token_indices": [9, 4]},
            "tokens of each": SOME | {"trainable_token_indices": {"embed_tokens": [4, 9], "lm_head": [7]}},
            "tokens of the head": SOME | {"trainable_token_indices": {"lm_head": [7]}},
        }.items()
    },
    "Qwen's experts": (QWEN_MOE, EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}, 0),
    "experts by their old names": (QWEN_MOE, {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}, 0),
    "Mixtral's experts and router": (MIXTRAL, ALL, 0),
    "gpt-oss's experts": (GPT_OSS, EXPERTS, 0),
    "a hybrid": (HYBRID, ALL, 0),
    "a hybrid's experts": (QWEN_MOE | HYBRID | {"model_type": "qwen3_5_moe_text"}, EXPERTS, 0),
}
# peft does not save the new rows of the table that has no LoRA.
HALF_SAVED = [CASES.pop(f"LoRA on the {table}, untied, 3 added")[1] for table in ("embedding", "head")]


@pytest.fixture(scope="module")
def peft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, "peft", "accelerate")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        import peft

        yield peft


def tuned(peft, model, folder, lora, **saving):
    """As after training: everything that can be trained has moved."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | lora))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    return model.eval()


def assert_matches(model, base, adapter, backends=("auto", "torch")):
    size = model.get_base_model().config.get_text_config().vocab_size
    tokens = [4, 9, size - 1, *random_tokens(30)]
    for name in backends:
        news = []
        backend = load_backend(Options(str(base), name, "cpu", threads=1, adapter=str(adapter)), news.append)
        backend.allocate(64, states=4)
        assert error(in_chunks(backend, tokens, (20, 1)), logits_of(model, tokens)) < TOLERANCE
        assert not [line for line in news if line.startswith("warning")]


@pytest.mark.parametrize(("config", "lora", "added"), CASES.values(), ids=CASES)
def test_the_merge_gives_pefts_logits(peft, tmp_path, config, lora, added):
    model = reference(base := random_models.build(tmp_path, **config))
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    assert_matches(tuned(peft, model, tmp_path / "adapter", lora), base, tmp_path / "adapter")


@pytest.mark.parametrize("lora", HALF_SAVED)
def test_added_tokens_whose_rows_were_not_saved_are_never_made_up(peft, tmp_path, lora):
    model = reference(random_models.build(tmp_path))
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    with pytest.raises(CannotServe, match="train with both in modules_to_save"):
        assert_matches(tuned(peft, model, tmp_path / "adapter", lora), tmp_path, tmp_path / "adapter")


def test_added_tokens_need_no_saved_table_if_each_was_trained(peft, tmp_path):
    model = reference(base := random_models.build(tmp_path, **TIED))
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    lora = SOME | {"trainable_token_indices": [size + 1, size]}
    assert_matches(
        tuned(peft, model, tmp_path / "adapter", lora, save_embedding_layers=False), base, tmp_path / "adapter"
    )


@pytest.mark.parametrize("wrapper", ["gemma3", "mistral3"])
def test_an_adapter_of_a_multimodal_wrapper_changes_its_text_model(peft, tmp_path, wrapper):
    text = json.loads(
        (
            random_models.build(tmp_path, **(GEMMA if wrapper == "gemma3" else {"model_type": "mistral"}))
            / "config.json"
        ).read_text()
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").float()
    model.save_pretrained(tmp_path)
    lora = {"target_modules": ["q_proj", "down_proj", "lm_head"], "rank_pattern": {r"language_model\.layers\.0.*": 2}}
    assert_matches(tuned(peft, model, tmp_path / "adapter", lora), tmp_path, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights is 'olora'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is set"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication is set"),
        ({"lora_bias": True}, "has no bias to merge it into"),
    ],
)
def test_what_no_merge_computes_is_refused_by_name(peft, tmp_path, lora, cause):
    model = tuned(peft, reference(random_models.build(tmp_path)), tmp_path / "adapter", SOME | lora)
    with pytest.raises(CannotServe, match=cause):
        assert_matches(model, tmp_path, tmp_path / "adapter")


def test_pissa_is_served_once_it_is_converted_as_the_refusal_says(peft, tmp_path):
    config = peft.LoraConfig(r=4, init_lora_weights="pissa", **SOME)
    model = peft.get_peft_model(reference(random_models.build(tmp_path)), config)
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = "pissa"
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_matches(model.eval(), tmp_path, tmp_path / "adapter")
