"""vLLM's `/tokenize` and `/detokenize`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

from service.http.errors import refuse
from service.http.fields import Fields, checked_list
from service.http.long_json import json_list
from service.http.openai.messages import read_chat
from service.http.openai.tools import read_tools
from service.http.protocol import Json, TokenizeRequest
from service.http.translating.models import read_model
from service.http.translating.translation import Translation
from service.model.decoding import decode
from service.model.loaded import LoadedModel
from service.model.windows import added_around
from stopline.v1 import generation_pb2 as pb

# The most ids in one request, or the model's context length if that is more.
MAX_DETOKENIZED = 1 << 20
# The limit on the text is this many bytes times the limit on ids. Prose has half as many, but some tokens have over a
# hundred.
MOST_BYTES_A_TOKEN = 8


def read_tokenize(body: Fields, loaded: LoadedModel, models: Collection[str]) -> TokenizeRequest:
    read_model(body, models)
    into, chat = Translation(), "messages" in body
    if chat == ("prompt" in body):
        raise refuse(
            "prompt", "cannot be combined with messages: drop one" if chat else "is missing: give it or messages"
        )
    if chat:
        read_tools(body, into)
    start = read_chat(body, into, loaded) if chat else pb.Start(prompt=body.need("prompt", str))
    start.MergeFrom(into.rules)
    adds, spells = body.take("add_special_tokens", bool), body.take("return_token_strs", bool)
    body.refuse_the_rest({"add_generation_prompt": (True,), "continue_final_message": (False,), "tools": ([],)})

    def reply(tokens: Sequence[int], warnings: Sequence[str]) -> Json:
        # A prompt was tokenized with special tokens such as BOS, and a chat without. Adjust if the caller asked for the
        # opposite.
        if adds is chat:
            before, after = added_around(loaded.tokenizer)
            tokens = [*before, *tokens, *after] if adds else tokens[len(before) : len(tokens) - len(after)]
        return {
            "count": len(tokens),
            "max_model_len": loaded.model.context,
            "tokens": json_list(tokens),
            "token_strs": json_list(tokens, cache(loaded.tokenizer.id_to_token)) if spells else None,
            "warnings": [*into.warnings, *warnings],
        }

    return TokenizeRequest(start, into.name_of, reply)


def detokenize(body: Fields, loaded: LoadedModel, models: Collection[str]) -> Json:
    read_model(body, models)
    given, size = body.need("tokens", list), len(loaded.model.vocabulary)
    body.refuse_the_rest()
    if len(given) > (most := max(MAX_DETOKENIZED, loaded.model.context)):
        raise refuse("tokens", f"has {len(given)} ids but the limit is {most}: send them in parts")
    # Naming each id, in case it is at fault, takes longer than decoding it.
    plain = all(type(token) is int and 0 <= token < size for token in given)
    tokens = given if plain else checked_list("tokens", given, int)
    if not plain and max(tokens) >= size:
        index, token = next((index, token) for index, token in enumerate(tokens) if token >= size)
        raise refuse(f"tokens[{index}]", f"is {token} but the model's ids are from 0 to {size - 1}")
    vocabulary, most_bytes = loaded.model.vocabulary, most * MOST_BYTES_A_TOKEN
    if (spelled := sum(len(vocabulary.pieces[token]) for token in tokens)) > most_bytes:
        raise refuse("tokens", f"spell {spelled} bytes but the limit is {most_bytes}: send them in parts")
    return {"prompt": decode(loaded.tokenizer, vocabulary, tokens)}
