"""The front end's view of the served model: its checkpoint, the engine's sizes, and the operator's settings."""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import dataclass
from typing import Any

import msgpack
from tokenizers import Tokenizer

from actors.messages import Ready
from engine.interface import Sampling
from service.errors import CannotStart
from service.model.chat import ChatEncoder, ChatTemplate
from service.model.checkpoint import Checkpoint
from service.model.findings import end_token_sources, static_findings
from service.model.sampling import default_sampling
from service.model.tool_support import tool_support
from service.settings import Settings
from stopping import Model, Vocabulary
from stopping.segments.families import KNOWN_MARKERS

log = logging.getLogger("stopline")


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: Model
    engine: Ready
    tokenizer: Tokenizer
    template: ChatTemplate | None
    chat: ChatEncoder | None
    # The reasoning markers for a request that names none: the chat template's, or else a known pair in the tokenizer.
    markers: tuple[str, str] | None
    end_token_sources: dict[int, tuple[str, ...]]
    default_sampling: Sampling
    fail_on_truncation: bool
    fingerprint: str
    speculates: bool
    runs_ahead: bool
    # Why tools are refused, if `model.tool_syntax` is empty. Otherwise it says if our own prompt lists the tools.
    tool_note: str
    strict_tools: bool


def assemble(checkpoint: Checkpoint, engine: Ready, settings: Settings) -> LoadedModel:
    """Logs the checkpoint's faults as warnings. Raises `CannotStart` for a setting that does not fit the model."""
    vocabulary = Vocabulary.from_tokenizer(checkpoint.tokenizer, engine.vocabulary_size)
    template = checkpoint.template
    for finding in static_findings(checkpoint, vocabulary):
        log.warning("%s; to fix it, %s", finding.problem, finding.fix)
    sources = served_end_tokens(checkpoint, vocabulary, settings)
    tools = tool_support(template, settings.tool_syntax)
    cap = min(settings.max_tokens or engine.context, engine.context)
    model = Model(vocabulary, frozenset(sources), engine.context, cap=cap, tool_syntax=tools.syntax)
    return LoadedModel(
        name=settings.model,
        model=model,
        engine=engine,
        tokenizer=checkpoint.tokenizer,
        template=template,
        chat=ChatEncoder(template, checkpoint.tokenizer, vocabulary, sources, engine.context) if template else None,
        markers=(template and template.markers) or _markers_in(checkpoint.tokenizer),
        end_token_sources=sources,
        default_sampling=default_sampling(checkpoint, settings.sampling_defaults),
        fail_on_truncation=settings.fail_on_truncation,
        fingerprint=_fingerprint(checkpoint.config, vocabulary, engine.weights_digest),
        speculates=_switch(settings.speculation, auto=engine.capabilities.batch_invariant),
        runs_ahead=_switch(settings.run_ahead, auto=engine.capabilities.accelerated),
        tool_note=tools.note,
        strict_tools=settings.strict_tools,
    )


def served_end_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary, settings: Settings) -> dict[int, tuple[str, ...]]:
    """The checkpoint's end tokens after the operator's changes, each with what names it. Raises `CannotStart`."""
    sources = dict(end_token_sources(checkpoint, vocabulary))
    for token in _tokens("--add-end-tokens", settings.add_end_tokens, checkpoint.tokenizer, vocabulary):
        sources[token] = (*sources.get(token, ()), "operator")
    for token, word in _tokens(
        "--remove-end-tokens", settings.remove_end_tokens, checkpoint.tokenizer, vocabulary
    ).items():
        if not sources.pop(token, None):
            raise CannotStart(f"--remove-end-tokens: {word!r} is not an end token; they are {sorted(sources)}")
    return sources


def _markers_in(tokenizer: Tokenizer) -> tuple[str, str] | None:
    return next((pair for pair in KNOWN_MARKERS if None not in map(tokenizer.token_to_id, pair)), None)


def _switch(setting: str, auto: bool) -> bool:
    return auto if setting == "auto" else setting == "on"


def _tokens(flag: str, words: tuple[str, ...], tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[int, str]:
    """The ids of the tokens that a flag names, each with the word that named it."""
    tokens = {}
    for word in words:
        token = int(word) if word.isascii() and word.isdigit() else tokenizer.token_to_id(word)
        if token is None or token >= len(vocabulary):
            raise CannotStart(f"{flag}: {word!r} is neither the id nor the spelling of one of the model's tokens")
        tokens[token] = word
    return tokens


def _fingerprint(config: dict[str, Any], vocabulary: Vocabulary, weights: bytes) -> str:
    """Identifies the model in resume tokens. Users store those, so the inputs of this hash can never change."""
    lasting = {key: value for key, value in config.items() if not key.startswith(("_", "transformers"))}
    parts = [weights, json.dumps(lasting, sort_keys=True), vocabulary.pieces, sorted(vocabulary.special)]
    return hashlib.sha256(msgpack.packb(parts)).hexdigest()[:32]
