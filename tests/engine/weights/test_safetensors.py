"""A checkpoint is read whole and right, or refused in one line that names the cause."""

import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from engine import machine
from engine.backend import CannotServe
from engine.weights.safetensors import INDEX, list_tensors
from engine.weights.stored import digest
from tests.engine.driving import BACKENDS, backend_for, edit_config, in_chunks, random_tokens
from tests.random_models import build

DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:100],
    "cut in the last tensor": lambda data: data[:-1],
    "a web page": lambda data: b"<!DOCTYPE html>" * 99,
    "a shape that is not its size": lambda data: data.replace(b"[64,96]", b"[64,97]", 1),
}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def sharded(tiny_llama, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).save_pretrained(tmp_path, max_shard_size="40KB")
    return tmp_path


def assert_refused(folder, cause, backend="auto"):
    with pytest.raises(CannotServe, match=rf"\A.*{cause}.*\Z"):
        backend_for(folder, backend)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(folder, damage):
    file = folder / "model.safetensors"
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert_refused(folder, "model.safetensors is not a whole safetensors file")


def test_a_clone_without_git_lfs_is_told_so(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert_refused(folder, "git lfs pull")


def test_pickled_weights_are_not_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "only safetensors")


def test_a_missing_shard_is_named(sharded):
    next(sharded.glob("model-00002-*")).unlink()
    assert_refused(sharded, "model-00002.* is missing.*download the model again")
    (sharded / INDEX).unlink()
    assert_refused(sharded, "index.json is missing")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": {"a": 1}}'])
def test_a_damaged_index_is_named(sharded, text):
    (sharded / INDEX).write_text(text)
    assert_refused(sharded, "index.json is damaged")


@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.k_proj.bias"])
def test_a_missing_tensor_is_named_and_never_made_up(tmp_path, backend, name):
    file = build(tmp_path, "qwen2") / "model.safetensors"
    save_file({key: tensor for key, tensor in load_file(file).items() if key != name}, file)
    assert_refused(tmp_path, name, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tensor_that_does_not_fit_the_config_is_named(folder, backend):
    edit_config(folder, intermediate_size=80)
    assert_refused(folder, r"mlp\.\w+\.weight.*80", backend)


def test_a_config_value_of_the_wrong_type_is_named(folder):
    edit_config(folder, num_hidden_layers="two")
    assert_refused(folder, "num_hidden_layers.*two")


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_do_not_fit_in_memory_are_refused(folder, backend, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    assert_refused(folder, "too little memory", backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_by_a_windows_editor_are_read(sharded, backend, encoding):
    want = in_chunks(backend_for(sharded, backend), random_tokens(9), ())
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text(), encoding)
    assert in_chunks(backend_for(sharded, backend), random_tokens(9), ()) == pytest.approx(want, abs=1e-5)


def test_the_digest_follows_the_weights_and_not_their_files(tiny_llama, sharded):
    assert digest(list_tensors(sharded)) == digest(list_tensors(tiny_llama))
    assert digest(list_tensors(build(sharded / "other", seed=1))) != digest(list_tensors(tiny_llama))
