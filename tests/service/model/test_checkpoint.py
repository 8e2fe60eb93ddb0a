"""From a model's name to the model as it is served, with no server."""

import json
import math

import pytest

from engine.interface import Capabilities, Sampling
from service.errors import CannotStart
from service.model.checkpoint import read_checkpoint
from service.model.download import find_model
from tests.scripted import chain
from tests.service.loading import load


@pytest.fixture
def folder(tmp_path):
    chain.build(tmp_path)
    return tmp_path


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def served(folder, weights=b"weights", **settings):
    return load(folder, weights, context=64, **settings)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("accelerated", [False, True])
def test_drafts_and_running_ahead_follow_the_back_ends_capabilities_unless_set(folder, batch_invariant, accelerated):
    capabilities = Capabilities(6, batch_invariant, accelerated)
    auto = served(folder, capabilities=capabilities)
    assert (auto.speculates, auto.runs_ahead) == (batch_invariant, accelerated)
    chosen = served(folder, capabilities=capabilities, speculation="off", run_ahead="on")
    assert (chosen.speculates, chosen.runs_ahead) == (False, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows_give_the_same_model(folder, encoding):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\né\n<assistant>\n")
    before = served(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    after = served(folder)
    assert (after.fingerprint, after.end_token_sources) == (before.fingerprint, before.end_token_sources)
    assert after.chat.encode([("user", "hi")]) == before.chat.encode([("user", "hi")])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", "{", "config.json cannot be read as JSON"),
        ("generation_config.json", "[]", "does not hold a JSON object"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", "{}", "is not a tokenizer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": ["<eos>"]}', "tokenizer_config.json"),
        ("tokenizer_config.json", '{"extra_special_tokens": 3}', "tokenizer_config.json"),
        ("tokenizer_config.json", '{"chat_template": ["a"]}', "tokenizer_config.json"),
        ("generation_config.json", '{"temperature": "hot"}', "temperature is 'hot'"),
        ("generation_config.json", '{"eos_token_id": ["2"]}', "eos_token_id is"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: top_p is 7"),
        ("generation_config.json", '{"top_k": NaN}', "generation_config.json: top_k"),
    ],
)
def test_a_bad_file_is_named_in_one_line(folder, name, content, cause):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(CannotStart, match=cause) as caught:
        served(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("text", "encoding"), [("é", "cp1252"), ("{{ eos_token }}", "utf-16-le")])
def test_a_template_in_an_unmarked_encoding_is_refused_not_misread(folder, text, encoding):
    (folder / "chat_template.jinja").write_text(text, encoding)
    with pytest.raises(CannotStart, match=r"chat_template\.jinja .* save it as UTF-8"):
        read_checkpoint(folder)


def test_a_template_is_found_wherever_checkpoints_keep_it(folder):
    def rendered():
        return read_checkpoint(folder).template.render([], prompting=True)

    edit(folder / "tokenizer_config.json", chat_template=None)
    assert read_checkpoint(folder).template is None
    (folder / "chat_template.json").write_text('{"chat_template": "json{{ eos_token }}"}')
    assert rendered() == "json<eos>"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "default"}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    assert rendered() == "default"
    (folder / "chat_template.jinja").write_text("jinja")
    assert rendered() == "jinja"


def test_a_tokenizer_saved_from_training_does_not_shorten_a_prompt(folder):
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=cut)
    assert len(read_checkpoint(folder).tokenizer.encode("abcde").ids) == 5


def test_the_tokenizers_config_can_make_a_token_special(folder):
    edit(folder / "tokenizer_config.json", additional_special_tokens=["<think>", "<absent>"])
    assert served(folder).model.vocabulary.special == {0, 1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({}, {}),
        ({"temperature": 0.6, "top_p": 0.9, "top_k": None}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"top_k": -1, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"top_k": 20.0, "max_new_tokens": math.inf}, {"top_k": 20}),
    ],
)
def test_sampling_defaults_come_from_the_generation_config(folder, config, changes):
    (folder / "generation_config.json").write_text(json.dumps(config))
    assert served(folder).default_sampling == Sampling(**changes)


def test_an_end_token_written_with_a_point_is_still_one(folder):
    edit(folder / "generation_config.json", eos_token_id=[1.0, 3.0])
    assert served(folder).model.end_tokens == {0, 1, 2, 3}


def test_an_end_token_may_be_named_twice_and_either_way(folder):
    model = served(folder, add_end_tokens=("<user>", "3"), remove_end_tokens=("<eom>", "1"))
    assert model.end_token_sources == {0: ("config.json", "tokenizer"), 2: ("chat template",), 3: ("operator",)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"add_end_tokens": ("<absent>",)}, "--add-end-tokens: '<absent>'"),
        ({"add_end_tokens": ("9999",)}, "--add-end-tokens: '9999'"),
        ({"remove_end_tokens": ("<user>",)}, "'<user>' is not an end token"),
    ],
)
def test_an_end_token_that_is_not_there_stops_the_start(folder, settings, cause):
    with pytest.raises(CannotStart, match=cause):
        served(folder, **settings)


def test_the_fingerprint_follows_the_model_and_not_the_way_it_was_saved_or_is_served(folder):
    first = served(folder).fingerprint
    edit(folder / "config.json", transformers_version="9.9", _name_or_path="elsewhere")
    assert served(folder, max_tokens=5).fingerprint == first
    assert served(folder, weights=b"tuned").fingerprint != first
    edit(folder / "config.json", rope_theta=5.0)
    assert served(folder).fingerprint != first


def test_a_file_or_a_revision_of_a_folder_is_refused(folder):
    assert find_model(str(folder), None, False) == folder
    with pytest.raises(CannotStart, match="is a file"):
        find_model(str(folder / "config.json"), None, False)
    with pytest.raises(CannotStart, match="--revision"):
        find_model(str(folder), "main", False)


OTHER_TEMPLATE = '{% for m in messages %}\n"é" {{ m.content }}<eom>\n{% endfor %}\n'


@pytest.mark.parametrize(
    "saved",
    [
        None,
        OTHER_TEMPLATE.encode(),
        OTHER_TEMPLATE.replace("\n", "\r\n").encode("utf-16"),
        OTHER_TEMPLATE.encode("utf-8-sig"),
        json.dumps(OTHER_TEMPLATE).encode(),
        json.dumps({"chat_template": OTHER_TEMPLATE}).encode(),
        json.dumps({"chat_template": [{"name": "default", "template": OTHER_TEMPLATE}]}).encode(),
    ],
)
def test_the_operators_template_takes_the_place_of_the_models_own_but_leaves_its_fingerprint(folder, saved):
    before = served(folder)
    (folder / "chat_template.jinja").write_text("{% broken")
    (path := folder / "other").write_bytes(saved or b"")
    after = served(folder, chat_template=str(path) if saved else OTHER_TEMPLATE)
    assert after.tokenizer.decode(after.chat.encode([("user", "hi")]), skip_special_tokens=False) == '"é" hi<eom>\n'
    assert "chat template" in after.end_token_sources[after.tokenizer.token_to_id("<eom>")]
    assert after.fingerprint == before.fingerprint


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("no-such.jinja", "no-such.jinja is not Jinja, and cannot be read as a file: No such file"),
        ("", "cannot be read as a file"),
        ("FOLDER", "Is a directory"),
        ("FOLDER/config.json", "never reads `messages`"),
        ("FOLDER/cut.json", "cannot be read as JSON"),
        ("{{ message }}", "never reads `messages`"),
        ("{% for m in messages %}", "--chat-template: the chat template is broken at line 1"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
    ],
)
def test_an_operators_template_that_cannot_work_stops_the_start(folder, given, cause):
    (folder / "cut.json").write_text('{"chat_template": "{{ messages }}",')
    with pytest.raises(CannotStart, match=cause):
        read_checkpoint(folder, chat_template=given.replace("FOLDER", str(folder)))
