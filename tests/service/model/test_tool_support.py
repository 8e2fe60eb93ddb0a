"""From a checkpoint to its tool syntax, and from a caller's `Chat` with calls to a prompt."""

import json

import pytest

from service.calls.chats import MAX_CHAT_CALLS, read_chat
from service.errors import CannotStart
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest
from stopping.pretrained import read_tool_syntax
from stopping.tools.probes import ARGUMENTS, TOOL
from stopping.tools.syntaxes import SYNTAXES, write_calls
from tests.scripted import chain
from tests.service.loading import load
from tests.service.model.chat.chats import Chats, turns_template
from tests.service.model.chat.test_tools import LISTS, WX, template

UNKNOWN = template("run {{ c.function.name }} with {{ c.function.arguments | tojson }}")


@pytest.fixture
def folder(tmp_path):
    chain.build(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("model"))
    return load(folder, chat_template=template())


def save_template(folder, saved):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": saved}))


def prompt(loaded, *messages, tools=WX):
    chat = pb.Chat(messages=[{"role": "user", "content": "U"}, *messages])
    return loaded.tokenizer.decode(read_chat(chat, loaded, lambda _: None, tools).tokens, skip_special_tokens=False)


@pytest.mark.slow
@pytest.mark.parametrize("syntax", SYNTAXES)
def test_each_syntax_is_found_from_a_template_that_writes_it(syntax):
    written = "{% raw %}" + write_calls(syntax, [(TOOL.name, ARGUMENTS)]) + "{% endraw %}"
    assert Chats(template(written)).template.tool_habits.syntax == syntax


each_kind_of_template = pytest.mark.parametrize(
    ("source", "syntax", "note"),
    [
        (template(), "hermes", ""),
        (template(before=""), "hermes", "the server describes them"),
        (turns_template(), "json-array", "the server describes them"),
        (turns_template(before=LISTS + 'Say <tool_call>\n{"name": N, "arguments": A}\n</tool_call>'), "hermes", ""),
        (turns_template(before=LISTS), "", "neither writes a call nor describes one"),
        (UNKNOWN, "", "no known syntax: 'run probe_tool with"),
        (turns_template(before="{{ raise_exception('no') if tools }}"), "", "cannot render a chat with a tool"),
        (None, "", "no chat template"),
    ],
)


@each_kind_of_template
def test_the_syntax_is_found_from_the_checkpoint(folder, source, syntax, note):
    save_template(folder, source)
    loaded = load(folder)
    assert loaded.model.tool_syntax == syntax
    assert note in loaded.tool_note
    assert bool(note) == bool(loaded.tool_note)


@pytest.mark.slow
@each_kind_of_template
def test_the_library_finds_the_same_syntax(folder, source, syntax, note):
    from transformers import AutoTokenizer

    save_template(folder, source)
    assert read_tool_syntax(AutoTokenizer.from_pretrained(folder)) == syntax


def test_the_operator_can_name_the_syntax(folder):
    loaded = load(folder, chat_template=UNKNOWN, tool_syntax="glm", strict_tools=True)
    assert (loaded.model.tool_syntax, loaded.tool_note, loaded.strict_tools) == ("glm", "", True)
    with pytest.raises(CannotStart, match="--tool-syntax is 'herms': use one of hermes, json-array"):
        load(folder, tool_syntax="herms")


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_separate_template_serves_the_chats_with_tools_or_calls(folder, in_a_file):
    for_tools = template(before="{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}")
    named = [{"name": "default", "template": turns_template(before="plain")}]
    if in_a_file:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
    save_template(folder, named + [{"name": "tool_use", "template": for_tools}] * (not in_a_file))
    loaded, calling = load(folder), {"role": "assistant", "tool_calls": [{"name": "gone"}]}
    assert loaded.model.tool_syntax == "hermes"
    assert prompt(loaded).startswith("[wx]<user>")
    assert prompt(loaded, tools=None).startswith("plain<user>")
    assert '{"name": "gone", "arguments": {}}' in prompt(loaded, calling, tools=None)


def test_a_broken_template_for_tools_refuses_only_tools(folder):
    save_template(
        folder, [{"name": "default", "template": turns_template()}, {"name": "tool_use", "template": "{% if"}]
    )
    loaded = load(folder)
    assert (loaded.model.tool_syntax, prompt(loaded, tools=None)) == ("", "<user>U<end><assistant>")
    assert "tool_use" in loaded.tool_note


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"role": "user", "tool_calls": [{"name": "wx"}]}, "chat.messages[1].tool_calls"),
        ({"role": "tool", "reasoning": "Hm"}, "chat.messages[1].reasoning"),
        ({"tool_calls": [{"name": "wx"}, {"name": 'w"x'}]}, "chat.messages[1].tool_calls[1].name"),
        ({"tool_calls": [{}]}, "chat.messages[1].tool_calls[0].name"),
        ({"tool_calls": [{"name": "wx"}] * (MAX_CHAT_CALLS + 1)}, "chat.messages"),
        *(
            ({"tool_calls": [{"name": "wx", "arguments": text}]}, "chat.messages[1].tool_calls[0].arguments")
            for text in ("[]", '{"a": ', '{"a": NaN}', '{"a":' * 200 + "1" + "}" * 200, "[" * 100_000)
        ),
    ],
)
def test_a_bad_call_is_refused_by_its_field(loaded, message, field):
    with pytest.raises(InvalidRequest) as caught:
        prompt(loaded, {"role": "assistant"} | message)
    assert caught.value.field == field
