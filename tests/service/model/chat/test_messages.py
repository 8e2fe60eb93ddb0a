"""Every message is in the prompt, or the chat is refused."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.service.model.chat.chats import Chats, refusal, turns_template

SYSTEM, DEVELOPER, ANSWER, TOOL = ("system", "S"), ("developer", "D"), ("assistant", "A"), ("tool", "T")
FIRST_SYSTEM_ONLY = "{% for m in messages if m.role != 'system' or m == messages[0] %}[{{ m.content }}]{% endfor %}"
CUTS_TRACES = "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"


@pytest.mark.parametrize(
    ("source", "turns", "index"),
    [
        (turns_template(where="m.role != 'tool'", before="{# tool #}"), ["U", ANSWER, TOOL], 2),
        # Its text is in the prompt all the same, from another message.
        (turns_template(where="m.role != 'tool'"), ["T", ANSWER, TOOL], 2),
        (turns_template(where="m.role not in ['system', 'developer']"), [DEVELOPER, "U"], 0),
        (FIRST_SYSTEM_ONLY, ["U", ANSWER, SYSTEM, "V"], 2),
        (FIRST_SYSTEM_ONLY, [SYSTEM, DEVELOPER, "U", ANSWER, ("developer", "E"), "V"], 4),
        ("{{ messages[-1].content }}", ["U", ANSWER, "V"], 0),
        (turns_template(where="not m.content.startswith('#')"), ["U", ANSWER, "# Title"], 2),
        (turns_template("{{ m.content[:40] }}"), ["long " * 20], 0),
        (turns_template("{{ m.content.split('</think>')[-1] }}"), ["what is </think> for?"], 0),
    ],
)
def test_a_message_that_would_vanish_is_refused(source, turns, index):
    assert refusal(Chats(source).write, *turns).field == f"chat.messages[{index}].role"


def test_an_old_trace_and_an_empty_message_may_be_left_out():
    chats = Chats(turns_template(CUTS_TRACES, where="m.content"))
    prompt = chats.text("U", ("assistant", "<think>hm</think>A"), ("tool", ""), "V")
    assert prompt == "<user>U<end><assistant>A<end><user>V<end><assistant>"


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        (turns_template(where="m.role in ['system', 'user']", before="{# developer #}"), "<system>D<end>"),
        (turns_template(before="Made by a developer."), "Made by a developer.<system>D<end>"),
        (turns_template(where="m.role in ['developer', 'system', 'user']"), "<developer>D<end>"),
        (turns_template(where="m.role in ['devel' + 'oper', 'user']"), "<developer>D<end>"),
    ],
)
def test_a_developer_keeps_that_role_only_where_the_template_treats_it_as_one(source, prompt):
    assert Chats(source).text(DEVELOPER, "U") == prompt + "<user>U<end><assistant>"


@pytest.mark.parametrize(
    "source",
    [
        FIRST_SYSTEM_ONLY,
        "{% for m in messages %}{% if m.role != 'user' and not (loop.first and m.role == 'system') %}"
        "{{ raise_exception('late') }}{% endif %}[{{ m.content }}]{% endfor %}",
    ],
)
def test_opening_system_messages_are_joined_for_a_template_that_shows_one(source):
    chats = Chats(source)
    assert chats.write(SYSTEM, DEVELOPER, "U").text == "[S\n\nD][U]"
    assert chats.warned(SYSTEM, DEVELOPER, "U") == ["chat.messages"]


@pytest.mark.parametrize(
    "turn",
    [
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text.strip() }}",
        "{{ m.content + '' if m.role == 'system' else m.content[0].text }}",
    ],
)
def test_content_is_given_as_parts_to_a_template_that_wants_them(turn):
    chats, turns = Chats(turns_template(turn)), [SYSTEM, "U", ANSWER, TOOL]
    assert chats.text(*turns) == Chats(turns_template()).text(*turns)
    assert chats.template.fault() is None


def test_a_template_that_loses_the_simplest_chat_is_at_fault():
    assert "leaves a user's message out" in Chats("{{ messages | length }}").template.fault()


def test_a_name_is_shown_acted_on_or_warned_of():
    named = [("user", "U", "Ann"), ("assistant", "A", "Bob"), "V"]
    assert "<user>Ann:U<end><assistant>Bob:A<end><user>:V" in Chats(
        turns_template("{{ m.name }}:{{ m.content }}")
    ).text(*named)
    assert "!U" in Chats(turns_template("{{ '!' if m.name == 'Ann' }}{{ m.content }}")).text(named[0])
    assert Chats(turns_template()).warned(*named) == ["chat.messages[0].name"]
    users_only = turns_template("{{ m.name if m.role == 'user' }}{{ m.content }}")
    assert Chats(users_only).warned(*named) == ["chat.messages[1].name"]


@pytest.mark.parametrize("turn", ["{{ m.content }}", "{{ m.content | trim }}", "{{ m.content }} \n"])
@pytest.mark.parametrize(
    "last", [("assistant", text) for text in ("It is", " It is \n", "", "end", "<think>Hm")] + ["V"]
)
def test_a_message_is_continued_as_transformers_does(turn, last):
    source, turns = turns_template(turn), [("user", "It is"), last if last != "V" else ("user", last)]
    messages = [{"role": role, "content": content} for role, content in turns]
    [wanted], _ = render_jinja_template([messages], chat_template=source, continue_final_message=True)
    assert Chats(source).text(*turns, continue_final_message=True) == wanted


@pytest.mark.parametrize("opening", ["", "<think>\n", "<think>\n\n</think>\n\n", "</think>"])
def test_a_message_to_continue_keeps_the_trace_that_the_template_would_cut(opening):
    chats, last = Chats(turns_template(CUTS_TRACES, opening="<assistant>" + opening)), "<think>hm</think>It is"
    assert chats.text("U", ("assistant", last), continue_final_message=True) == "<user>U<end><assistant>" + last


@pytest.mark.parametrize("own", ["<think>\n", "<think>\n\n</think>\n\n", "</think>"])
@pytest.mark.parametrize("last", ["<think>Let me", "<think>hm</think>It is"])
def test_a_trace_to_continue_does_not_follow_one_that_the_template_adds(own, last):
    turn = "{% if m.role == 'assistant' %}{{ OWN }}{% endif %}{{ m.content }}".replace("OWN", repr(own))
    chats = Chats(turns_template(turn))
    assert chats.text("U", ("assistant", last), continue_final_message=True) == "<user>U<end><assistant>" + last
    assert chats.text("U", ("assistant", "It is"), continue_final_message=True).endswith(own + "It is")


def test_a_message_to_continue_must_show():
    chats = Chats(turns_template(where="m.role != 'tool'"))
    assert refusal(chats.write, "U", TOOL, continue_final_message=True).field == "chat.continue_final_message"


def test_the_generation_prompt_is_left_out_or_warned_of():
    assert Chats(turns_template()).text("U", add_generation_prompt=False) == "<user>U<end>"
    always = Chats(turns_template(opening="") + "<assistant>")
    assert always.warned("U", add_generation_prompt=False) == ["chat.add_generation_prompt"]
    assert not always.warned("U")
