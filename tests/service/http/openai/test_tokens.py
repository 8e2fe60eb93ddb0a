"""vLLM's `/tokenize` and `/detokenize`."""

import json
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, processors

from service.calls.counting import count_tokens
from service.http.errors import Refusal
from service.http.fields import Fields
from service.http.openai.tokens import MAX_DETOKENIZED, detokenize, read_tokenize
from service.http.protocol import encode
from tests.end_to_end.calls import CHAT
from tests.service.http.openai.test_tools import ASKED
from tests.service.loading import CONTEXT


def tokenize(loaded, **body):
    request = read_tokenize(Fields(body), loaded, ["model"])
    return json.loads(encode(request.reply(*count_tokens(request.start, loaded))))


def text_of(loaded, **body):
    return detokenize(Fields({"tokens": tokenize(loaded, **body)["tokens"]}), loaded, [])["prompt"]


def test_a_prompt_past_the_context_is_counted_and_comes_back_as_it_was(loaded):
    prompt = "é<eot>" * CONTEXT
    reply = tokenize(loaded, prompt=prompt, return_token_strs=True)
    assert (reply["count"], reply["max_model_len"], reply["token_strs"][:3]) == (
        3 * CONTEXT,
        CONTEXT,
        ["Ã", "©", "<eot>"],
    )
    assert text_of(loaded, prompt=prompt) == prompt


def test_a_chat_is_counted_with_its_options_and_its_tools(loaded):
    assert text_of(loaded, **CHAT) == text_of(loaded, **CHAT, add_generation_prompt=False) + "<assistant>"
    assert "Weather" in text_of(loaded, **ASKED)


def test_special_tokens_are_added_to_a_prompt_unless_declined_and_to_a_chat_on_request(loaded):
    tokenizer = Tokenizer.from_str(loaded.tokenizer.to_str())
    special = [(token, tokenizer.token_to_id(token)) for token in ("<eos>", "<eom>")]
    tokenizer.post_processor = processors.TemplateProcessing(single="<eos> $A <eom>", special_tokens=special)
    loaded, chat = replace(loaded, tokenizer=tokenizer), text_of(loaded, **CHAT)
    texts = [
        text_of(loaded, **body, add_special_tokens=adds)
        for body in ({"prompt": "b"}, CHAT)
        for adds in (None, True, False)
    ]
    assert texts == ["<eos>b<eom>", "<eos>b<eom>", "b", chat, f"<eos>{chat}<eom>", chat]


@pytest.mark.parametrize(
    ("read", "body", "param"),
    [
        (read_tokenize, {}, "prompt"),
        (read_tokenize, CHAT | {"prompt": "a"}, "prompt"),
        (read_tokenize, CHAT | {"chat_template": "a"}, "chat_template"),
        (read_tokenize, {"prompt": "a", "tools": ASKED["tools"]}, "tools"),
        (read_tokenize, {"prompt": "a", "model": "other"}, "model"),
        (detokenize, {"tokens": [1, 99999]}, "tokens[1]"),
        (detokenize, {"tokens": [-1]}, "tokens[0]"),
        (detokenize, {"tokens": [1] * (MAX_DETOKENIZED + 1)}, "tokens"),
    ],
)
def test_a_bad_field_is_refused_by_name(loaded, read, body, param):
    with pytest.raises(Refusal) as caught:
        read(Fields(body), loaded, ["model"])
    assert caught.value.field == param
