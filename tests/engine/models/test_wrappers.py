"""The text model inside a multimodal checkpoint gives the logits of the whole wrapper in float32 transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.backend import CannotServe
from engine.checkpoint import open_checkpoint
from engine.models.wrappers import WRAPPERS
from tests.engine.driving import TOLERANCE, backend_for, edit_config, error, in_chunks, random_tokens
from tests.random_models import SMALL

TEXT = SMALL | {"vocab_size": 300, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [2, 3, 3]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 32}
BY_TEXT_TYPE = {
    "deepseek_v3": LATENT | {"first_k_dense_replace": 2},
    "gemma3_text": WINDOWS | {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "gemma3n_text": WINDOWS
    | PER_LAYER
    | {"vocab_size_per_layer_input": 200, "activation_sparsity_pattern": [0.95, 0.0]},
    "gemma4_text": WINDOWS | PER_LAYER | {"final_logit_softcapping": 3.0},
    "gemma4_unified_text": WINDOWS,
    "llama4_text": {"intermediate_size_mlp": 96, "num_local_experts": 2},
    "ministral3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
    "mistral4": LATENT | EXPERTS | {"n_routed_experts": 4, "qk_nope_head_dim": 16, "head_dim": 32},
    "qwen2_vl_text": MROPE,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen3_5_text": DELTA,
    "qwen3_vl_moe_text": MROPE | EXPERTS,
    "qwen3_vl_text": MROPE,
}
BY_WRAPPER = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "fast_vlm": {"vision_config": {"model_type": "clip_vision_model"}},
    "llava_onevision1_5": {"vision_config": {"out_hidden_size": 64}},
    "perception_lm": {"vision_config": {"model_args": {"embed_dim": 8}}},
}
NEED_TIMM, TIMM = ("gemma3n", "perception_lm"), ("gemma3n_vision", "timm_wrapper")
TOKENS = random_tokens(70)
OFTEN = ["mistral3", "qwen2_5_vl", "qwen3_vl_moe"]


def build_wrapper(folder, wrapper, text_type=None, **settings):
    """Returns the wrapper's logits. Its encoders are never run, so each of their tensors is cut to one weight."""
    kind = text_type or WRAPPERS.get(wrapper) or transformers.AutoConfig.for_model(wrapper).get_text_config().model_type
    text = TEXT | BY_TEXT_TYPE.get(kind, {}) | {"model_type": kind.replace("qwen2_vl", wrapper)}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, **BY_WRAPPER.get(wrapper, {}), **settings)
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        if wrapper in NEED_TIMM:
            build = transformers.AutoModel.from_config
            patch.setattr(
                transformers.AutoModel,
                "from_config",
                lambda config: torch.nn.Linear(1, 1) if config.model_type in TIMM else build(config),
            )
        model = transformers.AutoModelForMultimodalLM.from_config(config, attn_implementation="eager")
    body = next(
        module
        for module in model.modules()
        if hasattr(module, "embed_tokens") and hasattr(module, "layers") and len(module.layers) == 2
    )
    own = {id(module) for module in (*body.modules(), model.get_output_embeddings())}
    for name, module in model.named_modules():
        if id(module) not in own and not name.startswith(("model.embed_vision", "model.embed_audio")):
            for tensors in (module._parameters, module._buffers):
                for key in [key for key, tensor in tensors.items() if tensor is not None]:
                    tensors[key] = torch.nn.Parameter(torch.ones([1] * tensors[key].ndim))
    torch.manual_seed(0)
    model.to_empty(device="cpu")
    body.apply(body._init_weights)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(1 if parameter.ndim == 1 else 0, 0.2)
        model.tie_weights()
        model.eval().save_pretrained(folder, save_original_format=wrapper != "kimi_k25")
        return model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def assert_gives(want, folder, backend="auto"):
    assert error(in_chunks(backend_for(folder, backend), TOKENS, (50, 1)), want) < TOLERANCE


def rewrite(folder, change):
    path = folder / "model.safetensors"
    changed = [change(name, tensor.clone()) for name, tensor in load_file(path).items()]
    save_file(dict(filter(None, changed)), path)


@pytest.mark.parametrize(
    "wrapper", [name if name in OFTEN else pytest.param(name, marks=pytest.mark.slow) for name in WRAPPERS]
)
def test_a_wrappers_text_model_gives_its_logits(tmp_path, wrapper):
    assert_gives(build_wrapper(tmp_path, wrapper), tmp_path, "torch")


@pytest.mark.parametrize("text_type", ["ministral3", pytest.param("mistral4", marks=pytest.mark.slow)])
def test_mistrals_later_models_scale_their_queries_by_their_own_positions(tmp_path, text_type):
    assert_gives(build_wrapper(tmp_path, "mistral3", text_type), tmp_path)


@pytest.mark.parametrize("wrapper", [*OFTEN, "gemma3", "qwen3_5", "qwen3_vl", "llava"])
def test_a_wrapper_around_a_family_of_the_kernels_has_its_spec_and_no_encoder(tmp_path, wrapper):
    build_wrapper(tmp_path, wrapper)
    checkpoint = open_checkpoint(tmp_path)
    assert {weight.name for weight in checkpoint.spec(False).weights()} == checkpoint.tensors.keys()
    assert any("vis" in name for name in checkpoint.stored)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [*OFTEN, "gemma3", "qwen3_5", "qwen3_vl", "llava"])
def test_the_kernels_give_a_wrappers_logits(tmp_path, wrapper):
    assert_gives(build_wrapper(tmp_path, wrapper), tmp_path, "kernels")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("body", ["language_model.model.", "model.language_model."])
def test_the_head_is_found_under_old_and_new_names_and_tied_at_either_level(tmp_path, body, tied):
    want = build_wrapper(tmp_path, "mistral3", tie_word_embeddings=tied)

    def rename(name, tensor):
        if "lm_head" in name:
            return ("lm_head.weight" if body.startswith("model") else "language_model.lm_head.weight"), tensor
        return name.replace("language_model.model.", body).replace("model.language_model.", body), tensor

    rewrite(tmp_path, rename)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    # Mistral Small leaves the wrapper's default, which ties, beside a head of its own.
    edit_config(tmp_path, tie_word_embeddings=not tied, text_config=text | {"tie_word_embeddings": tied})
    assert_gives(want, tmp_path, "kernels")


def test_qwen2_vl_is_read_from_the_flat_config_that_it_was_published_with(tmp_path):
    want = build_wrapper(tmp_path, "qwen2_5_vl")
    rope = {"rope_theta": 5e4, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    edit_config(tmp_path, drop=["text_config"], **TEXT, **rope)
    assert_gives(want, tmp_path, "kernels")


def test_qwen3_vls_experts_are_read_in_either_layout(tmp_path):
    want = build_wrapper(tmp_path, "qwen3_vl_moe")
    rewrite(tmp_path, lambda name, each: (name, each.mT.contiguous() if ".experts." in name else each))
    assert_gives(want, tmp_path, "torch")


def test_a_sparse_text_config_gets_transformers_defaults(tmp_path):
    config = {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"lm_head.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    text = open_checkpoint(tmp_path).config
    whole = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    assert "hidden_size" in text
    assert all(getattr(whole, key) == value for key, value in text.items())


def test_a_head_that_is_neither_stored_nor_tied_is_not_made_up(tmp_path):
    build_wrapper(tmp_path, "llava")
    rewrite(tmp_path, lambda name, tensor: None if "lm_head" in name else (name, tensor))
    with pytest.raises(CannotServe, match="lacks 1 of the model's tensors, among them lm_head"):
        backend_for(tmp_path, "auto")
