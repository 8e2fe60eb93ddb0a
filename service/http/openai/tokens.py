"""vLLM's `/tokenize` and `/detokenize`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from service.http.errors import refuse
from service.http.fields import Fields, checked_list
from service.http.openai.messages import read_chat
from service.http.openai.tools import read_tools
from service.http.protocol import Json, TokenizeRequest
from service.http.translating.models import read_model
from service.http.translating.translation import Translation
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb

# Or the model's context, if that is longer.
MAX_DETOKENIZED = 1 << 20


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
        # A prompt has the tokenizer's own special tokens, and a chat has only those that its template writes.
        if adds is chat:
            before, after = _added_around(loaded.tokenizer)
            tokens = [*before, *tokens, *after] if adds else tokens[len(before) : len(tokens) - len(after)]
        return {
            "count": len(tokens),
            "max_model_len": loaded.model.context,
            "tokens": tokens,
            "token_strs": list(map(loaded.tokenizer.id_to_token, tokens)) if spells else None,
            "warnings": [*into.warnings, *warnings],
        }

    return TokenizeRequest(start, into.name_of, reply)


def detokenize(body: Fields, loaded: LoadedModel, models: Collection[str]) -> Json:
    read_model(body, models)
    given, size = body.need("tokens", list), len(loaded.model.vocabulary)
    body.refuse_the_rest()
    if len(given) > (most := max(MAX_DETOKENIZED, loaded.model.context)):
        raise refuse("tokens", f"has {len(given)} ids but the limit is {most}: send them in parts")
    tokens = checked_list("tokens", given, int)
    for index, token in enumerate(tokens):
        if token >= size:
            raise refuse(f"tokens[{index}]", f"is {token} but the model's ids are from 0 to {size - 1}")
    # Only the batch form lets go of the GIL.
    return {"prompt": loaded.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]}


def _added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after any text, such as a BOS."""
    probe = tokenizer.encode("a")
    own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])
