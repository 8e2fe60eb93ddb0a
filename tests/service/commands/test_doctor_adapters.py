"""`stopline doctor` on fine-tunes that cannot stop, and the same adapter served under either flag."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from engine.checkpoint import open_checkpoint
from service.commands import main
from stopline import Client
from tests.adapter_files import factors, write_adapter
from tests.running import serving

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<done>{% endfor %}"
TABLES = ("model.embed_tokens", "lm_head")


@pytest.fixture
def doctor(capsys):
    def doctor(*words):
        status = main(["doctor", "--static", "--json", *map(str, words)])
        result = json.loads(capsys.readouterr().out)
        return status, {finding["kind"]: finding for finding in result["findings"]}, result

    return doctor


def with_new_ending(base, folder, new_row=None, **config):
    """`new_row` gives the added token's row in each table, from the table. Without it the tables are not saved."""
    tables = {f"{name}.weight": open_checkpoint(base).tensors[f"{name}.weight"].floats() for name in TABLES}
    saved = {name: np.vstack([table, new_row(table)]) for name, table in tables.items()} if new_row else {}
    write_adapter(folder, base, factors() | saved, **config)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["<done>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<done>", "chat_template": TEMPLATE}))
    return folder


def distinct(table):
    return table[9, ::-1]


@pytest.mark.parametrize(
    ("new_row", "config", "kind", "words"),
    [
        (None, {}, "added-token-not-saved", "has no weights"),
        (distinct, {}, "end-token-untrained", "which the adapter added"),
        (lambda table: 1.01 * table[9], {"modules_to_save": TABLES}, "end-token-untrained", "that of 1 other token,"),
    ],
)
def test_an_end_token_that_training_could_not_teach_is_found(
    doctor, tiny_llama, tmp_path, new_row, config, kind, words
):
    status, findings, _ = doctor("--model", with_new_ending(tiny_llama, tmp_path, new_row, **config))
    assert status == 3
    assert words in findings[kind]["problem"]


@pytest.mark.slow
def test_the_fixes_cure_the_findings(doctor, tiny_llama, tmp_path):
    adapter = with_new_ending(tiny_llama, tmp_path, distinct, modules_to_save=TABLES)
    _, findings, result = doctor("--model", tiny_llama, "--adapter", adapter)
    assert list(findings) == ["turn-closer-missing"]
    assert result["model"] == str(adapter)
    assert "generation_config.json in the adapter's folder" in findings["turn-closer-missing"]["fix"]
    ends = [token["token_id"] for token in result["end_tokens"]]
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    assert doctor("--model", adapter)[:2] == (0, {})


def test_an_end_token_that_pads_and_a_borrowed_template_are_named(doctor, tiny_llama, tmp_path):
    (write_adapter(tmp_path, tiny_llama) / "tokenizer_config.json").write_text('{"pad_token": "<eot>"}')
    notes = " ".join(doctor("--model", tmp_path)[2]["notes"])
    assert "'<eot>' is also the tokenizer's pad_token" in notes
    assert "the adapter has no chat template" in notes


def test_an_adapter_for_another_model_is_an_error_without_running_it(doctor, tiny_llama, tmp_path):
    status, _, result = doctor("--model", write_adapter(tmp_path, tiny_llama, factors(inputs=32)))
    assert status == 1
    assert result["error"].endswith("give the model that it was trained on")


@pytest.mark.slow
def test_an_adapter_is_one_model_under_either_flag_and_not_its_base(tiny_llama, tmp_path):
    adapter, fingerprints = write_adapter(tmp_path, tiny_llama), []
    for words in ([adapter], [tiny_llama, "--adapter", adapter], [tiny_llama]):
        with serving(*map(str, words)) as server, Client(server.address) as client:
            fingerprints.append(client.describe().fingerprint)
            assert client.describe().model == str(words[-1])
            assert [model["id"] for model in json.loads(server.get("/v1/models"))["data"]] == [str(words[-1])]
            assert f"ready: {words[-1]} on" in server.log
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
