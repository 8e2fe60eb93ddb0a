"""A GGUF file's end tokens, and where its keys and its chat template disagree about them.

The fixes use the `gguf` package's commands. Those can set a key, but cannot change a token's type.
"""

from __future__ import annotations

from collections.abc import Iterator

from service.model.checkpoint import Checkpoint, GgufFacts
from service.model.finding import Finding, Sources, token_name
from service.model.gguf.pretokenizers import PRE
from service.model.gguf.token_list import TOKENS, TYPES
from service.model.gguf.vocabulary import ADD_EOS, BOS, EOS, TEMPLATE_KEY
from stopping import Vocabulary
from stopping.end_tokens import TEMPLATE, find_end_tokens


def end_token_sources(checkpoint: Checkpoint, facts: GgufFacts, vocabulary: Vocabulary) -> Sources:
    render = checkpoint.template.render_history if checkpoint.template else None
    closers = find_end_tokens(vocabulary, {}, {}, None, render)
    sources = {}
    for token in sorted({*facts.end_tokens.values(), *closers, *facts.spelled_ends}):
        keys = [key for key, named in facts.end_tokens.items() if named == token]
        if 0 <= token < len(vocabulary):
            sources[token] = (*keys, *closers.get(token, ())) or (TOKENS,)
    return sources


def findings(checkpoint: Checkpoint, facts: GgufFacts, vocabulary: Vocabulary, sources: Sources) -> Iterator[Finding]:
    yield from _wrong_keys(checkpoint, facts, vocabulary, sources)
    if not sources:
        yield Finding(
            "no-end-token",
            "nothing names an end token, so only stops and limits can end an answer",
            f"{set_eos(facts, None)}, or serve with --add-end-tokens",
        )
    for token, places in sources.items():
        if TEMPLATE in places:
            yield from _closer_faults(facts, vocabulary, token)
    if sources and not facts.end_tokens and not _closers(sources):
        yield Finding(
            "end-token-missing",
            f"the file has no {EOS}: a server that does not know end tokens by their spelling runs past the end",
            set_eos(facts, _likeliest_end(facts, sources)),
        )
    if name := facts.assumed_pre_tokenizer:
        yield Finding(
            "no-pre-tokenizer",
            f"{PRE} does not say how text is split, so {name!r} is assumed from the tokens: under the wrong rule, "
            "numbers and code are read worse",
            f"convert the model again, or if that rule is right, run gguf-new-metadata FILE NEW_FILE "
            f"--pre-tokenizer {name}",
        )


def notes(checkpoint: Checkpoint, facts: GgufFacts, vocabulary: Vocabulary, sources: Sources) -> Iterator[str]:
    """Inconsistencies that many good files have too, and so are not faults."""
    for token, places in sources.items():
        name = token_name(token, vocabulary)
        if places == (TOKENS,):
            yield f"no key names {name}, which ends an answer here because of its spelling"
        if EOS in places and token == checkpoint.config.get("pad_token_id"):
            yield f"{name} is also the pad token: a fine-tune that masks padding by id would unlearn its ending"
        if EOS in places and token == checkpoint.config.get("bos_token_id") and token in facts.spelled_ends:
            yield f"{name} is also the BOS token"
    if others := [token_name(token, vocabulary) for token in facts.retyped if token not in _closers(sources)]:
        yield f"{TYPES} calls these text, and they are read as control tokens: {', '.join(others)}"
    if checkpoint.template is None:
        yield (
            f"the file has no {TEMPLATE_KEY}, so chats are refused: serve with --chat-template, or run "
            "gguf-new-metadata FILE NEW_FILE --chat-template-file TEMPLATE"
        )
    if facts.appends_eos:
        # gguf-set-metadata takes any other word, even False, for true.
        yield (
            f"{ADD_EOS} puts an end token after each plain prompt, so the model starts a new text: to go on from the "
            f"prompt, run gguf-set-metadata FILE {ADD_EOS} ''"
        )
    for key in facts.unused_sampling:
        yield f"the file sets {key}, which llama.cpp applies and this server does not"


def set_eos(facts: GgufFacts, token: int | None) -> str:
    return _set_key(facts, EOS, token)


def _set_key(facts: GgufFacts, key: str, token: int | None) -> str:
    """The command that sets a key to a token. A missing key needs gguf-new-metadata, which copies the file."""
    value = "ID" if token is None else token
    if key in facts.end_tokens:
        return f"run gguf-set-metadata FILE {key} {value}"
    name = key.removeprefix("tokenizer.ggml.").removesuffix("_token_id")
    return f"run gguf-new-metadata FILE NEW_FILE --special-token-by-id {name} {value}"


def _wrong_keys(
    checkpoint: Checkpoint, facts: GgufFacts, vocabulary: Vocabulary, sources: Sources
) -> Iterator[Finding]:
    added = checkpoint.tokenizer.get_added_tokens_decoder()
    for key, token in facts.end_tokens.items():
        name, better = token_name(token, vocabulary), _likeliest_end(facts, sources, other_than=token)
        fix = _set_key(facts, key, better)
        if not 0 <= token < len(vocabulary):
            problem = f"{key} names end token {token}, but the model's tokens are 0 to {len(vocabulary) - 1}"
            yield Finding("no-such-token", problem, fix)
        elif token not in added:
            yield Finding(
                "ordinary-token",
                f"end token {name}, from {key}, is ordinary text: an answer that comes to it is cut there, and looks "
                "complete",
                f"{fix}, or serve with --remove-end-tokens {token}",
            )
        elif token == checkpoint.config.get("bos_token_id") and token not in facts.spelled_ends and better is not None:
            yield Finding(
                "end-token-is-bos",
                f"{key} and {BOS} both name {name}, though the model has {token_name(better, vocabulary)}: a template "
                "that writes eos_token closes each turn with the wrong token",
                fix,
            )


def _closer_faults(facts: GgufFacts, vocabulary: Vocabulary, closer: int) -> Iterator[Finding]:
    said = f"the chat template closes a turn with {token_name(closer, vocabulary)}"
    if closer not in facts.end_tokens.values():
        named = [f"{key} names {token_name(token, vocabulary)}" for key, token in facts.end_tokens.items()]
        yield Finding(
            "turn-closer-missing",
            f"{said}, but {' and '.join(named) or f'the file has no {EOS}'}: a server that trusts the keys runs past "
            "the end",
            set_eos(facts, closer),
        )
    if closer in facts.retyped:
        yield Finding(
            "turn-closer-not-special",
            f"{said}, which {TYPES} calls text: a server that trusts it shows the token, or splits it in a prompt",
            "convert the model again with the token marked special; this server reads it as a control token",
        )


def _closers(sources: Sources) -> list[int]:
    return [token for token, places in sources.items() if TEMPLATE in places]


def _likeliest_end(facts: GgufFacts, sources: Sources, other_than: int | None = None) -> int | None:
    return next((token for token in (*_closers(sources), *facts.spelled_ends) if token != other_than), None)
