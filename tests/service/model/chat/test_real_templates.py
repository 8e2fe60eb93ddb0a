"""Other projects' templates, from the folder that CHAT_TEMPLATES names, such as llama.cpp's models/templates."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from stopping import InvalidRequest
from tests.service.model.chat.chats import NAMED, Chats

FOLDER = os.environ.get("CHAT_TEMPLATES")
ROLES = ("system", "developer", "user", "assistant", "tool")
PLAIN = [("user", "Hi  <b> [x]\n\n"), ("assistant", "Yes."), ("user", "And?")]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else [], ids=lambda p: p.stem)
def source(request):
    return request.param.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def chats(source):
    """Whatever looks like a token is one, and none is marked special."""
    spellings = set(re.findall(r"<[^\s<>'\"{}()+~]{2,40}>|\[/?[A-Z_]{3,}\]", source)) - set(NAMED.values())
    chats = Chats(source, added=[*sorted(spellings), "  ", "\n\n"])
    if fault := chats.template.fault():
        pytest.skip(fault)
    return chats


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
