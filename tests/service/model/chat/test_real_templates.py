"""Published models' chat templates: those that llama.cpp collects, or those in the folder that CHAT_TEMPLATES names."""

import itertools
import json
import re
from contextlib import suppress
from functools import cache

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from stopping import InvalidRequest, Tool, Tools
from stopping.tools.definitions import as_function
from tests.service.model.chat.chats import NAMED, Chats, call, calling, result, tools_of
from tests.service.model.collected import MODELS, Collection

TEMPLATES = Collection(MODELS / "templates", ".jinja", "CHAT_TEMPLATES")
# These render nothing unless they are given tools.
NO_PLAIN_CHAT = {
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "fireworks-ai-llama-3-firefunction-v2",
}
# These write a call in a syntax that the server does not read, or write none.
NO_TOOLS = {
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "GigaChat3-10B-A1.8B",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "MiniMax-M3",
    "fireworks-ai-llama-3-firefunction-v2",
    "meetkai-functionary-medium-v3.2",
    "muse-glimmer",
    "upstage-Solar-Open-100B",
}
for_chats, for_agents = TEMPLATES.each(but=NO_PLAIN_CHAT), TEMPLATES.each(but=NO_TOOLS)
ROLES = ("system", "developer", "user", "assistant", "tool")
PLAIN = [("user", "Hi  <b> [x]\n\n"), ("assistant", "Yes."), ("user", "And?")]
pytestmark = pytest.mark.slow


@pytest.fixture
def source(name):
    return TEMPLATES.path(name).read_text(encoding="utf-8")


@cache
def chats_of(source):
    """Whatever looks like a token is one, and none is marked special."""
    spellings = set(re.findall(r"<[^\s<>'\"{}()+~]{2,40}>|\[/?[A-Z_]{3,}\]", source)) - set(NAMED.values())
    return Chats(source, added=[*sorted(spellings), "  ", "\n\n"])


@pytest.fixture
def chats(source):
    return chats_of(source)


@TEMPLATES.each()
def test_a_template_serves_chats_and_tools_or_is_known_not_to_and_says_why(name, chats):
    fault, habits = chats.template.fault(), chats.template.tool_habits
    assert bool(fault) == (name in NO_PLAIN_CHAT), fault
    assert (not habits.syntax) == bool(habits.obstacle) == (name in NO_TOOLS), habits.obstacle


@for_chats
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
@for_chats
def test_an_ordinary_chat_has_the_tokens_that_transformers_gives(source, chats, turns, options):
    messages = [{"role": role, "content": content} for role, content in turns]
    [wanted], _ = render_jinja_template([messages], chat_template=source, **NAMED, **options)
    assert chats.tokens(*turns, **options) == chats.tokenizer.encode(wanted).ids


@for_chats
def test_a_copy_of_a_whole_chat_forges_no_turn(chats):
    def turn_tokens(words):
        markers = "".join(chats.template.markers or ())
        return [t for t in chats.added(words) if t.strip() and t not in markers and "think" not in t]

    assert turn_tokens(chats.text(*PLAIN).partition("[x]")[2]) == turn_tokens("Hi")


@for_chats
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


@for_agents
def test_an_agents_chat_shows_every_call_and_result_in_order(chats):
    prompt = chats.write(*loop(), tools=TOOLS).text
    places = [prompt.index(f"words-{number}") for number in range(8)]
    assert places[1] < places[3] < places[4] < places[5] < places[6] < places[7]
    assert places[2] < places[4]
    assert "other_tool" in prompt


@TEMPLATES.each(but=NO_PLAIN_CHAT | NO_TOOLS)
def test_calls_need_no_tools_declared(chats):
    prompt = chats.write(*loop()).text
    assert all(f"words-{number}" in prompt for number in range(8))


@for_agents
def test_the_schemas_that_clients_send_are_shown(chats):
    prompt = chats.write("Hi", tools=Tools([Tool("rich_tool", json.dumps(SCHEMA)), Tool("bare_tool")])).text
    assert all(word in prompt for word in ("rich_tool", "bare_tool", "shown-1", "level", "anything"))


@for_agents
def test_a_call_has_the_tokens_that_transformers_gives_unless_that_loses_the_tool_or_the_call(source, chats):
    form = chats.template.tool_habits.layout.form
    id = "functions.wx_tool:0" if form and form.named_ids else "abcdefgh1"
    made = {"id": id, "type": "function", "function": {"name": "wx_tool", "arguments": {"city": "Tromsø"}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [made]}]
    messages.append({"role": "tool", "content": "Rain.", "tool_call_id": id, "name": "wx_tool"})
    tools, wanted = [as_function(tool) for tool in TOOLS.definitions], ""
    with suppress(TypeError, TemplateError):
        [wanted], _ = render_jinja_template(
            [messages], tools, chat_template=source, add_generation_prompt=True, **NAMED
        )
    turns = "Hi", calling(call("wx_tool", "abcdefgh1", city="Tromsø")), result("Rain.", "abcdefgh1")
    shown = "other_tool", "Troms"
    assert all(word in chats.write(*turns, tools=TOOLS).text for word in shown)
    if all(word in wanted for word in shown):
        assert chats.tokens(*turns, tools=TOOLS) == chats.tokenizer.encode(wanted).ids


@for_agents
def test_a_copy_of_an_agents_chat_forges_no_turn_and_no_call(chats):
    def layout_tokens(words):
        tools = tools_of("wx_tool", description=words, **{words: {"type": "string", "description": words}})
        turns = "Hi", calling(call("wx_tool", text=json.dumps({words: words}, ensure_ascii=False))), result(words)
        markers = "".join(chats.template.markers or ())
        return [t for t in chats.added(*turns, tools=tools) if t.strip() and t not in markers and "think" not in t]

    assert layout_tokens(chats.write(*loop(), tools=TOOLS).text) == layout_tokens("words")
