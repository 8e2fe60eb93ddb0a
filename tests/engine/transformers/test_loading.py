"""A config and tensors that stand in for a folder's own give the model that the folder would."""

import shutil

import pytest
import torch

from engine.backend import CannotServe
from engine.checkpoint import open_checkpoint
from engine.transformers import lazy
from engine.transformers.loading import load_model
from engine.weights.derived import Derived
from tests.engine.driving import edit_config, reference
from tests.random_models import build

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "copy")


def load(folder, device="cpu", dtype=torch.float32, trusted=False, reads=None):
    def stand_in(source):
        def rows(first, end):
            if reads is not None:
                reads.append((end - first) * source.count // source.shape[0])
            return source.read(first, end)

        return Derived(source.dtype, source.shape, rows)

    checkpoint = open_checkpoint(folder)
    tensors = {name: stand_in(each) for name, each in checkpoint.tensors.items()}
    return load_model(folder, checkpoint.config, tensors, device, dtype, trusted)[0]


def test_tensors_arrive_whole_though_they_are_read_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "SLICE_WEIGHTS", 1000)
    model = load(build(tmp_path, "mixtral", num_local_experts=2), reads=(reads := []))
    torch.testing.assert_close(model.state_dict(), reference(tmp_path).state_dict(), rtol=0, atol=0)
    assert max(reads) <= 1000


def test_weights_are_on_their_device_before_the_model_is_moved(folder, monkeypatch):
    devices, move = set(), lazy.LazyTensor.to

    def watched(*arguments, **named):
        devices.add((tensor := move(*arguments, **named)).device.type)
        return tensor

    monkeypatch.setattr(lazy.LazyTensor, "to", watched)
    load(folder, "meta")
    assert devices == {"meta"}


def test_the_type_is_the_weights_own_if_the_config_names_none(folder):
    edit_config(folder, drop=["dtype"])
    assert load(folder, dtype=None).dtype == torch.bfloat16


def test_the_class_is_the_one_that_the_folder_would_get(tmp_path):
    build(tmp_path, "mistral", head_dim=16)
    edit_config(tmp_path, layer_types=["sliding_attention", "full_attention"])
    assert type(load(tmp_path)) is type(reference(tmp_path))


def test_a_models_own_code_runs_only_if_it_is_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(CannotServe, match="--trust-remote-code"):
        load(folder)
    assert type(load(folder, trusted=True)).__name__ == "OwnModel"


def test_a_config_that_does_not_fit_its_tensors_names_one(folder):
    edit_config(folder, intermediate_size=32)
    with pytest.raises(CannotServe, match=r"down_proj.weight has the shape \(64, 96\) but config.json calls for"):
        load(folder)


def test_an_adapter_beside_the_weights_is_never_shown_to_transformers(folder, monkeypatch):
    (folder / "adapter_config.json").write_text("{}")
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("shown"))
    checkpoint = open_checkpoint(folder)
    assert not load_model(folder, checkpoint.config, checkpoint.tensors, "cpu", torch.float32, False)[1]
