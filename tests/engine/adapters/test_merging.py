"""The merge's arithmetic, its refusals and its digest, on adapters written by hand."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.adapters import adapter_digest, with_adapter
from engine.backend import CannotServe
from engine.checkpoint import open_checkpoint
from engine.loading import Options, load_backend
from tests import random_models
from tests.adapter_files import QUERY, factors, write_adapter
from tests.engine.driving import BACKENDS, TOLERANCE, edit_config, error, in_chunks, logits_of, random_tokens, reference
from tests.gguf_files import convert

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
A, B = factors()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return random_models.build(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


def merged(base, folder, news=None):
    return with_adapter(open_checkpoint(base), folder, [].append if news is None else news.append)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_lora_on_a_tied_head_leaves_the_embedding_as_it_was(base, tmp_path, name):
    model = reference(base)
    tensors = factors() | factors(HEAD, model.config.vocab_size)
    for module in (QUERY, HEAD):
        update = torch.tensor(2 * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"])
        model.get_submodule(module).weight = torch.nn.Parameter(model.get_submodule(module).weight + update)
    options = Options(str(base), name, "cpu", threads=1, adapter=str(write_adapter(tmp_path, tensors=tensors)))
    backend, tokens = load_backend(options, [].append), random_tokens(20)
    backend.allocate(64)
    assert error(in_chunks(backend, tokens, (9,)), logits_of(model, tokens)) < TOLERANCE


def test_an_update_that_bfloat16_would_erase_is_kept(base, tmp_path):
    tensors, name = factors(size=0.002), f"{QUERY}.weight"
    after, before = merged(base, write_adapter(tmp_path, tensors=tensors)).tensors, open_checkpoint(base).tensors
    assert error(after[name].floats() - before[name].floats(), 2 * tensors[B] @ tensors[A]) < 0.01
    assert [each for each in before if after[each] != before[each]] == [name]


def test_a_quantized_base_takes_the_update_after_its_scales(base, tmp_path):
    name, folder = f"{QUERY}.weight", shutil.copytree(base, tmp_path / "fp8")
    stored = load_file(base / "model.safetensors")
    stored |= {name: (100 * stored[name]).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor([[0.01]])}
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    want = open_checkpoint(folder).tensors[name].floats() + 2 * factors()[B] @ factors()[A]
    assert error(merged(folder, write_adapter(tmp_path)).tensors[name].floats(), want) < 1e-6


def test_any_stretch_of_rows_reads_as_that_part_of_the_whole(base, tmp_path):
    size = open_checkpoint(base).config["vocab_size"]
    tensors = factors() | {f"{QUERY}.lora_magnitude_vector": np.arange(64, dtype=np.float32)}
    tensors[f"{EMBEDDING}.token_adapter.trainable_tokens_delta"] = np.ones((2, 64), np.float32)
    adapted = merged(base, write_adapter(tmp_path, None, tensors, use_dora=True, trainable_token_indices=[size, 9]))
    assert (adapted.config["vocab_size"], adapted.config["tie_word_embeddings"]) == (size + 1, True)
    for source in (adapted.tensors[f"{module}.weight"] for module in (QUERY, EMBEDDING)):
        parts = [source.read(first, first + 8) for first in range(0, source.shape[0], 8)]
        np.testing.assert_allclose(np.concatenate(parts), source.read(), atol=1e-5)


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (None, {"peft_type": "IA3"}, "peft_type is 'IA3'.*merge_and_unload"),
        (None, {"task_type": "SEQ_CLS"}, "task_type is 'SEQ_CLS'"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "changed copy of its base"),
        (None, {"init_lora_weights": "loftq"}, "changed copy of its base"),
        (None, {"use_qalora": True}, "use_qalora is set"),
        (None, {"next_years_option": {"on": 1}}, "next_years_option is set"),
        (None, {"use_rslora": "false"}, "use_rslora is 'false': give true or false"),
        (None, {"lora_alpha": None}, "lora_alpha is None: give a number"),
        (None, {"alpha_pattern": {"(": 1}}, "no regular expression"),
        (None, {"target_parameters": ["sinks"]}, "target_parameters has 'sinks'"),
        (None, {"r": 8}, "has rank 4 but its config says 8"),
        (None, {"use_dora": True}, "lacks .*lora_magnitude_vector"),
        (None, {"target_modules": ["v_proj"]}, "which its config does not target"),
        (None, {"trainable_token_indices": [3]}, "lacks the rows"),
        ({}, {}, "has no tensors"),
        ({A: factors()[A]}, {}, "lacks .*lora_B"),
        (factors(size=np.nan), {}, "is not finite"),
        (factors(rank=0), {}, "is empty"),
        (factors() | {f"{QUERY}.lora_E": np.ones(4, np.float32)}, {}, "lora_E is no part of a LoRA"),
        (factors(inputs=32), {}, r"is \(64, 32\) in the adapter but \(64, 64\) in the model: give the model"),
        (factors(QUERY.replace("0", "7")), {}, "layers.7.*which the model does not have"),
        (factors(HEAD, 1000), {}, "save_embedding_layers=True"),
        (factors("model.vision_tower.q_proj"), {}, "changes only model.vision_tower"),
        ({"model.norm.weight": np.ones(3, np.float32)}, {}, r"is \(3,\) in the adapter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_exactly_is_refused_by_name(base, tmp_path, tensors, config, cause):
    with pytest.raises(CannotServe, match=cause):
        merged(base, write_adapter(tmp_path, None, tensors, **config))


def test_a_pickle_and_a_gguf_base_are_refused(base, tmp_path):
    convert(base, tmp_path / "base.gguf", "F16")
    with pytest.raises(CannotServe, match="GGUF"):
        merged(tmp_path / "base.gguf", write_adapter(tmp_path))
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(CannotServe, match="a pickle can run code"):
        merged(base, tmp_path)


def test_tensors_that_go_unused_and_targets_without_tensors_are_reported(base, tmp_path):
    news = []
    merged(base, write_adapter(tmp_path, None, factors() | factors("visual.q_proj"), target_modules=["q_proj"]), news)
    assert "visual.q_proj.weight go unused" in news[0]
    assert news[1].startswith("warning: the adapter targets model.layers.1.self_attn.q_proj.weight but")


def test_the_digest_follows_what_changes_the_answers_and_nothing_else(tmp_path):
    def digest(tensors=None, **config):
        return adapter_digest(write_adapter(tmp_path, None, tensors, **config))

    assert digest() == digest(base_model_name_or_path="elsewhere", lora_dropout=0.1, lora_alpha=8.0, rank_pattern={})
    others = [digest(factors(seed=1)), digest(lora_alpha=9), digest(use_rslora=True), digest(alpha_pattern={"q": 1})]
    assert len({digest(), *others}) == 5
