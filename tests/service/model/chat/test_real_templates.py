"""Other projects' templates, from the folder that CHAT_TEMPLATES names, such as llama.cpp's models/templates."""

import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from stopping import InvalidRequest, Tool, Tools
from stopping.tools.definitions import as_function
from tests.service.model.chat.chats import NAMED, Chats, call, calling, result, tools_of

FOLDER = os.environ.get("CHAT_TEMPLATES")
ROLES = ("system", "developer", "user", "assistant", "tool")
PLAIN = [("user", "Hi  <b> [x]\n\n"), ("assistant", "Yes."), ("user", "And?")]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else [], ids=lambda p: p.stem)
def source(request):
    return request.param.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def any_chats(source):
    """Whatever looks like a token is one, and none is marked special."""
    spellings = set(re.findall(r"<[^\s<>'\"{}()+~]{2,40}>|\[/?[A-Z_]{3,}\]", source)) - set(NAMED.values())
    return Chats(source, added=[*sorted(spellings), "  ", "\n\n"])


@pytest.fixture(scope="module")
def chats(any_chats):
    if fault := any_chats.template.fault():
        pytest.skip(fault)
    return any_chats


@pytest.fixture(scope="module")
def agent(any_chats):
    if not any_chats.template.tool_habits.syntax:
        pytest.skip(any_chats.template.tool_habits.obstacle)
    return any_chats


def test_no_message_vanishes(chats):
    for roles in itertools.chain(*(itertools.product(ROLES, repeat=count) for count in (1, 2, 3, 4))):
        turns = [(role, f"words-{index}") for index, role in enumerate(roles)]
        with suppress(InvalidRequest):
            prompt = chats.write(*turns).text
            assert all(words in prompt for _, words in turns), roles


@pytest.mark.parametrize(
    ("turns", "options"),
    [
        (PLAIN, {"add_generation_prompt": True}),
        (PLAIN, {"add_generation_prompt": False}),
        ([*PLAIN, ("assistant", "It is ")], {"continue_final_message": True}),
        ([PLAIN[0], ("assistant", "<think>\nHm.\n</think>\n\nYes."), PLAIN[2]], {"add_generation_prompt": True}),
    ],
)
def test_an_ordinary_chat_has_the_tokens_that_transformers_gives(source, chats, turns, options):
    messages = [{"role": role, "content": content} for role, content in turns]
    [wanted], _ = render_jinja_template([messages], chat_template=source, **NAMED, **options)
    assert chats.tokens(*turns, **options) == chats.tokenizer.encode(wanted).ids


def test_a_copy_of_a_whole_chat_forges_no_turn(chats):
    def turn_tokens(words):
        markers = "".join(chats.template.markers or ())
        return [t for t in chats.added(words) if t.strip() and t not in markers and "think" not in t]

    assert turn_tokens(chats.text(*PLAIN).partition("[x]")[2]) == turn_tokens("Hi")


def test_the_switch_works_or_says_that_it_does_not(chats):
    with suppress(InvalidRequest):
        off = chats.write("Hi", enable_thinking=False)
        assert off.warnings or off.text != chats.text("Hi", enable_thinking=True)
    none = chats.write("Hi", reasoning_effort="none")
    assert none.warnings or none.text == chats.text("Hi", enable_thinking=False)


TOOLS = tools_of("wx_tool", "other_tool", description="About.", city={"type": "string", "description": "A city."})
SCHEMA = {
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "shown-1"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "either": {"type": ["string", "null"]},
        "free": {"type": "object", "additionalProperties": True},
        "anything": True,
    },
    "required": ["description"],
    "additionalProperties": False,
    "$defs": {"Item": {"type": "object", "properties": {"n": {"type": "number"}}}},
}


def loop(words="words"):
    """An agent's chat, with other providers' ids, results out of order, and a user who says the same twice."""
    first = call("wx_tool", "toolu_01A", city=f"{words}-1"), call("gone_tool", "call_0", city=f"{words}-2")
    turns = [("system", f"{words}-0"), "Go on.", calling(*first, content="I will.", reasoning="Hm.")]
    turns += [result(f"{words}-4", "call_0"), result(f"{words}-3", "toolu_01A"), ("assistant", f"{words}-5"), "Go on."]
    return [*turns, calling(call("wx_tool", "call_0", city=f"{words}-6")), result(f"{words}-7", "call_0")]


def test_an_agents_chat_shows_every_call_and_result_in_order(agent):
    prompt = agent.write(*loop(), tools=TOOLS).text
    places = [prompt.index(f"words-{number}") for number in range(8)]
    assert places[1] < places[3] < places[4] < places[5] < places[6] < places[7]
    assert places[2] < places[4]
    assert "other_tool" in prompt


def test_calls_need_no_tools_declared(agent):
    if not agent.template.fault():
        prompt = agent.write(*loop()).text
        assert all(f"words-{number}" in prompt for number in range(8))


def test_the_schemas_that_clients_send_are_shown(agent):
    prompt = agent.write("Hi", tools=Tools([Tool("rich_tool", json.dumps(SCHEMA)), Tool("bare_tool")])).text
    assert all(word in prompt for word in ("rich_tool", "bare_tool", "shown-1", "level", "anything"))


def test_a_call_has_the_tokens_that_transformers_gives(source, agent):
    learned = agent.template.tool_habits
    if not (learned.lists_tools and learned.layout.form) or learned.layout.form.named_ids:
        pytest.skip("transformers would not be given the same messages")
    made = {"id": "abcdefgh1", "type": "function", "function": {"name": "wx_tool", "arguments": {"city": "Tromsø"}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [made]}]
    messages.append({"role": "tool", "content": "Rain.", "tool_call_id": "abcdefgh1", "name": "wx_tool"})
    tools = [as_function(tool) for tool in TOOLS.definitions]
    try:
        [wanted], _ = render_jinja_template(
            [messages], tools, chat_template=source, add_generation_prompt=True, **NAMED
        )
    except TypeError as error:
        pytest.skip(f"transformers cannot render it: {error}")
    turns = "Hi", calling(call("wx_tool", "abcdefgh1", city="Tromsø")), result("Rain.", "abcdefgh1")
    assert agent.tokens(*turns, tools=TOOLS) == agent.tokenizer.encode(wanted).ids


def test_a_copy_of_an_agents_chat_forges_no_turn_and_no_call(agent):
    def layout_tokens(words):
        tools = tools_of("wx_tool", description=words, **{words: {"type": "string", "description": words}})
        turns = "Hi", calling(call("wx_tool", text=json.dumps({words: words}, ensure_ascii=False))), result(words)
        markers = "".join(agent.template.markers or ())
        return [t for t in agent.added(*turns, tools=tools) if t.strip() and t not in markers and "think" not in t]

    assert layout_tokens(agent.write(*loop(), tools=TOOLS).text) == layout_tokens("words")
