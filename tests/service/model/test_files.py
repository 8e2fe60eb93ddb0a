"""From --model and --adapter to files: what is fetched, in what order, and whose tokenizer and template are used."""

import json
import shutil

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer

from service.errors import CannotStart
from service.model import download
from service.model.checkpoint import read_checkpoint
from service.model.files import find_files
from service.settings import Settings
from tests.adapter_files import write_adapter
from tests.service.model.mock_hub import mock_hub, use_hub

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def find(model, adapter=None, **settings):
    return find_files(Settings(model=str(model), adapter=adapter and str(adapter), **settings))


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    with mock_hub({"main": contents(tiny_llama), "old": contents(tiny_llama) | {WEIGHTS: b"old"}}) as server:
        use_hub(server, tmp_path / "cache", monkeypatch)
        yield server


def weights_fetched(hub):
    return sorted(name for name in hub.fetched if name.endswith((".safetensors", ".bin")))


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(hub):
    files = hub.revisions["main"]
    quantized = {
        "quantization_config": {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}
    }
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | quantized).encode()
    with pytest.raises(CannotStart, match="sparse-bitmask, which no back end reads"):
        find("some/model")
    assert not weights_fetched(hub)


def test_a_model_with_no_tokenizer_is_refused_before_its_weights_are_fetched(hub):
    del hub.revisions["main"]["tokenizer.json"]
    with pytest.raises(CannotStart, match="has no tokenizer"):
        find("some/model")
    assert not weights_fetched(hub)


def test_a_cached_model_is_not_checked_again_and_starts_offline(hub, monkeypatch):
    first = find("some/model")
    monkeypatch.setattr(download, "ask_engine", None)
    assert find("some/model") == first
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find("some/model") == first
    assert weights_fetched(hub) == [WEIGHTS]


@pytest.mark.parametrize(
    "shard", ["model.safetensors-00001-of-00001.safetensors", "layers[0].safetensors", "parts/one.safetensors"]
)
def test_only_the_weights_that_the_index_names_are_fetched(hub, shard):
    files = hub.revisions["main"]
    files |= {shard: files.pop(WEIGHTS), INDEX: json.dumps({"weight_map": {"a": shard, "b": "c.bin"}}).encode()}
    others = ["consolidated.safetensors", "model-old.safetensors", "original/model.safetensors", "c.bin"]
    files |= {name: name.encode() for name in others}
    assert (find("some/model").model / shard).is_file()
    assert weights_fetched(hub) == [shard]


@pytest.mark.parametrize("trusted", [False, True])
def test_no_pickles_are_fetched_and_code_only_when_trusted(hub, trusted):
    wanted = {*hub.revisions["main"], *["own.py"] * trusted}
    hub.revisions["main"] |= {name: name.encode() for name in ("pytorch_model.bin", "onnx/config.json", "own.py")}
    find("some/model", trust_remote_code=trusted)
    assert set(hub.fetched) == wanted


def test_a_hub_adapter_gets_its_base_at_its_revision_under_either_flag_and_offline(hub, tmp_path, monkeypatch):
    adapter = write_adapter(tmp_path / "adapter", "some/model", revision="old")
    # As some trainers leave it: the config of the base as they loaded it, and no weights.
    (adapter / "config.json").write_text('{"quantization_config": {"quant_method": "unheard-of"}}')
    hub.others["tuned"] = {"main": contents(adapter)}
    files = find("some/tuned")
    assert (files.model / WEIGHTS).read_bytes() == b"old"
    assert contents(files.adapter) == contents(adapter)
    assert find("some/model", "some/tuned") == files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find("some/tuned") == find("some/model", "some/tuned") == files


@pytest.mark.parametrize("beside", [False, True])
def test_an_adapter_is_refused_before_its_base_is_fetched(hub, tmp_path, beside):
    adapter = write_adapter(tmp_path / "adapter", "some/model", init_lora_weights="pissa")
    with pytest.raises(CannotStart, match="init_lora_weights is 'pissa'"):
        find("some/model", adapter) if beside else find(adapter)
    assert not hub.fetched


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "cause"),
    [
        (None, "does not name its base: give --model BASE --adapter"),
        ("/workspace/gone/llama", "a path that this machine lacks: give --model BASE"),
        (r"C:\hub\models--some--model\snapshots\1f", "lacks: give --model some/model --adapter"),
        ("some/model-unsloth-bnb-4bit", "a bitsandbytes copy.*give --model some/model --adapter"),
        ("some/other", "the hub did not give it.*give --model BASE"),
    ],
)
def test_a_base_that_cannot_be_had_is_named_with_the_flags_to_give(hub, tmp_path, base, cause):
    with pytest.raises(CannotStart, match=cause):
        find(write_adapter(tmp_path / "adapter", base))


@pytest.mark.slow
def test_another_base_than_the_adapter_names_gets_a_warning(hub, tmp_path):
    assert not find("some/model", write_adapter(tmp_path / "adapter", "mirror/Model-bnb-4bit")).warnings
    [warning] = find("some/model", write_adapter(tmp_path / "adapter", "some/model-instruct")).warnings
    assert "trained on some/model-instruct" in warning


@pytest.mark.slow
def test_flags_that_clash_are_refused(hub, tiny_llama, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny_llama)
    for model, given, cause in [
        ("some/model:Q8_0", adapter, "GGUF"),
        (adapter, adapter, "only one is merged"),
        (tiny_llama, tiny_llama, "has no adapter_config.json"),
    ]:
        with pytest.raises(CannotStart, match=cause):
            find(model, given)


@pytest.mark.slow
def test_a_folder_with_a_whole_model_and_an_adapter_says_which_is_served(hub, tiny_llama, tmp_path):
    both = write_adapter(shutil.copytree(tiny_llama, tmp_path / "both"), "some/other")
    hub.others["both"] = {"main": contents(both)}
    for name in (both, "some/both"):
        files = find(name)
        assert files.adapter is None
        assert files.warnings[0].endswith(f"add --adapter {name}")
        assert find(name, name).adapter == files.model


def save(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def test_each_piece_that_an_adapter_has_wins_and_the_rest_are_the_bases(tiny_llama, tmp_path):
    base = save(shutil.copytree(tiny_llama, tmp_path / "base"), generation_config={"eos_token_id": 2, "top_k": 5})
    plain, adapter = read_checkpoint(base), write_adapter(tmp_path / "adapter")
    size = plain.tokenizer.get_vocab_size()

    def read():
        read = read_checkpoint(base, adapter=adapter)
        chat = read.template.render_history([("user", "hi")])
        return read.tokenizer_eos, read.tokenizer.get_vocab_size(), chat, read.generation_config

    chat = plain.template.render_history([("user", "hi")])
    assert read() == (plain.tokenizer_eos, size, chat, plain.generation_config)
    save(adapter, added_tokens={"<done>": size}, special_tokens_map={"eos_token": "<done>"})
    assert read()[:3] == (size, size + 1, chat)
    save(adapter, tokenizer_config={"chat_template": "{{ messages[0].content + eos_token }}"})
    assert read()[2] == "hi<done>"
    save(adapter, generation_config={"temperature": 0.5})
    assert read()[3] == {"eos_token_id": 2, "temperature": 0.5}
    save(adapter, added_tokens={"<done>": size + 1})
    with pytest.raises(CannotStart, match="does not follow the tokenizer's last"):
        read()
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_tokens(["<other>", "<done>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    assert read()[:2] == (size + 1, size + 2)


@pytest.mark.parametrize("name", ["chat_template", "processor_config"])
def test_a_multimodal_processors_template_is_found(tiny_llama, tmp_path, name):
    folder = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    save(folder, tokenizer_config={}, **{name: {"chat_template": "{{ messages[0].content }}!"}})
    assert read_checkpoint(folder).template.render_history([("user", "hi")]) == "hi!"
