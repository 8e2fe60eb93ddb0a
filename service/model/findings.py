"""Finds where a checkpoint's configs, tokenizer and chat template disagree about the end tokens.

This server ends at any token that any of them names, so most disagreements do no harm here. They do elsewhere:
transformers reads generation_config.json alone, and converters to other formats often read config.json alone.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from service.model.checkpoint import Checkpoint
from service.model.finding import Finding, Sources, token_name
from service.model.gguf import findings as gguf
from stopping import Vocabulary
from stopping.end_tokens import (
    CONFIG,
    GENERATION,
    TEMPLATE,
    TOKENIZER,
    configured_end_tokens,
    find_end_tokens,
    find_seams,
)

_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class TurnMarks:
    """What the chat template writes after an assistant's words, special tokens spelled out. Either may be empty."""

    closer: str
    user_opener: str


def end_token_sources(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Sources:
    if checkpoint.gguf:
        return gguf.end_token_sources(checkpoint, checkpoint.gguf, vocabulary)
    render = checkpoint.template.render_history if checkpoint.template else None
    return find_end_tokens(
        vocabulary, checkpoint.config, checkpoint.generation_config, checkpoint.tokenizer_eos, render
    )


def static_findings(checkpoint: Checkpoint, vocabulary: Vocabulary) -> list[Finding]:
    """The faults that can be seen without running the model."""
    sources = end_token_sources(checkpoint, vocabulary)
    if checkpoint.gguf:
        named = [*gguf.findings(checkpoint, checkpoint.gguf, vocabulary, sources)]
    else:
        named = [
            *_impossible_tokens(checkpoint, vocabulary, sources),
            *_missing_tokens(checkpoint, vocabulary, sources),
        ]
    return [*named, *_template_faults(checkpoint, vocabulary, sources)]


def static_notes(checkpoint: Checkpoint, vocabulary: Vocabulary) -> list[str]:
    """Inconsistencies that many good checkpoints have too, and so are not faults."""
    sources, notes = end_token_sources(checkpoint, vocabulary), []
    if checkpoint.gguf:
        return list(gguf.notes(checkpoint, checkpoint.gguf, vocabulary, sources))
    for token, places in sources.items():
        name = token_name(token, vocabulary)
        if places == (GENERATION,):
            notes.append(f"{name} is in {GENERATION} only: what reads {CONFIG} alone will not end there")
        if TEMPLATE in places and checkpoint.tokenizer_eos not in (None, token):
            notes.append(
                f"the tokenizer's eos_token is not {name}, which closes a turn: a trainer that appends eos_token "
                "teaches another ending"
            )
        if TOKENIZER in places and token == checkpoint.config.get("pad_token_id") and not checkpoint.adapter:
            notes.append(f"{name} is also the pad token: a fine-tune that masks padding by id would unlearn its ending")
    if checkpoint.tokenizer_eos is None:
        notes.append("the tokenizer names no eos_token that is in its vocabulary")
    for key in ("max_length", "max_new_tokens", "stop_strings"):
        if checkpoint.generation_config.get(key):
            notes.append(f"{GENERATION} sets {key}, which transformers applies and this server leaves to the request")
    return notes


def how_to_name(checkpoint: Checkpoint | None, token: int) -> str:
    """How to make the checkpoint itself name an end token."""
    return gguf.set_eos(checkpoint.gguf, token) if checkpoint and checkpoint.gguf else "add it to eos_token_id"


def turn_marks(checkpoint: Checkpoint, vocabulary: Vocabulary) -> TurnMarks:
    if checkpoint.template is None:
        return TurnMarks("", "")
    seams = find_seams(checkpoint.template.render_history)
    between, last = seams.before_next.strip(), seams.after_last.strip()
    found = vocabulary.special_spelling.match(between) or _MARKER.match(between)
    # Text that also precedes the first question is a turn's opener, not its closer, unless it follows the last answer
    # too.
    if not found or (seams.before_question.rstrip().endswith(between) and not last.startswith(found[0])):
        return TurnMarks("", between)
    return TurnMarks(found[0], between[found.end() :].strip())


def _impossible_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary, sources: Sources) -> Iterator[Finding]:
    eos = checkpoint.tokenizer_eos
    configured = configured_end_tokens(checkpoint.config, checkpoint.generation_config)
    for place, tokens in (configured | {TOKENIZER: [] if eos is None else [eos]}).items():
        for token in tokens:
            if not 0 <= token < len(vocabulary):
                yield Finding(
                    "no-such-token",
                    f"{place} names end token {token}, but the model's tokens are 0 to {len(vocabulary) - 1}",
                    "name a token that the model has, or resize its embeddings and train the new token",
                )
    if not sources:
        yield Finding(
            "no-end-token",
            "nothing names an end token, so only stops and limits can end an answer",
            f"set eos_token_id in {CONFIG} and {GENERATION}, or serve with --add-end-tokens",
        )
    added = checkpoint.tokenizer.get_added_tokens_decoder()
    for token, places in sources.items():
        if token not in vocabulary.special and token not in added:
            yield Finding(
                "ordinary-token",
                f"end token {token_name(token, vocabulary)}, from {' and '.join(places)}, is ordinary text: an "
                "answer that comes to it is cut there, and looks complete",
                f"take {token} out of eos_token_id, or serve with --remove-end-tokens {token}",
            )


def _missing_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary, sources: Sources) -> Iterator[Finding]:
    configured = configured_end_tokens(checkpoint.config, checkpoint.generation_config)
    # transformers falls back on config.json only when there is no generation config at all.
    files = [CONFIG, GENERATION] if checkpoint.generation_config else [CONFIG]
    # The base's files are not the fine-tuner's to edit.
    files = files[-1:] if checkpoint.adapter else files
    has_closer = any(TEMPLATE in places for places in sources.values())
    wanted = [token for token in sources if token in vocabulary.special or TOKENIZER in sources[token]]
    for token in wanted:
        places = sources[token]
        if TEMPLATE in places or (TOKENIZER in places and not has_closer):
            # A config.json with no end token misleads nobody, so long as the generation config has it.
            lacking = [file for file in files if file not in places and (configured[file] or file == files[-1])]
        else:
            lacking = [file for file in files[-1:] if file not in places]
        if not lacking:
            continue
        name = token_name(token, vocabulary)
        instead = " and ".join(
            f"{file} names {', '.join(token_name(other, vocabulary) for other in configured[file]) or 'no end token'}"
            for file in lacking
        )
        edits = ", and ".join(
            f"to {sorted({token, *(other for other in configured[file] if other in wanted)})} in {file}"
            for file in lacking
        )
        if checkpoint.adapter:
            ends = sorted({token, *(other for other in configured[files[0]] if other in wanted)})
            edits = f"to {ends} in a {GENERATION} in the adapter's folder, and pass it to peft's generate()"
        said = "the chat template closes a turn with" if TEMPLATE in places else f"{' and '.join(places)} ends at"
        yield Finding(
            "turn-closer-missing" if TEMPLATE in places else "end-token-missing",
            f"{said} {name}, but {instead}: a server that trusts {'them' if lacking[1:] else 'it'} runs past the end",
            f"set eos_token_id {edits}",
        )


def _template_faults(checkpoint: Checkpoint, vocabulary: Vocabulary, sources: Sources) -> Iterator[Finding]:
    if checkpoint.template is None:
        return
    if cause := checkpoint.template.fault():
        yield Finding("template-fails", cause, "correct the template, or every such chat will be refused")
        return
    if any(TEMPLATE in places for places in sources.values()):
        return
    closer = turn_marks(checkpoint, vocabulary).closer
    token = checkpoint.tokenizer.token_to_id(closer) if closer else None
    if not closer or token in sources:
        return
    if token is not None and token < len(vocabulary):
        in_folder = f"mark it special in tokenizer_config.json and add {token} to eos_token_id"
        yield Finding(
            "turn-closer-not-special",
            f"the chat template closes a turn with {token_name(token, vocabulary)}, which is neither special nor an "
            "end token, so it will be shown and the answer will go on",
            f"{how_to_name(checkpoint, token) if checkpoint.gguf else in_folder}, or serve with "
            f"--add-end-tokens {token}",
        )
    else:
        yield Finding(
            "turn-closer-not-a-token",
            f"the chat template closes a turn with {closer!r}, which is not one of the model's tokens",
            f"use the template that the model was trained with; if this is it, send {closer!r} as a stop string",
        )
