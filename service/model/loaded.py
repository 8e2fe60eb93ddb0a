"""The model as this server serves it: the checkpoint, what the batcher made of it, and the operator's choices."""

from __future__ import annotations

import hashlib
import json
import logging
import math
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
from service.model.sampling import NEUTRAL, check_sampling
from service.settings import Settings
from stopping import InvalidRequest, Model, Vocabulary

log = logging.getLogger("stopline")


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: Model
    engine: Ready
    tokenizer: Tokenizer
    template: ChatTemplate | None
    chat: ChatEncoder | None
    end_token_sources: dict[int, tuple[str, ...]]
    default_sampling: Sampling
    fail_on_truncation: bool
    fingerprint: str
    speculates: bool
    runs_ahead: bool


def assemble(checkpoint: Checkpoint, engine: Ready, settings: Settings) -> LoadedModel:
    vocabulary = Vocabulary.from_tokenizer(checkpoint.tokenizer, engine.vocabulary_size)
    template = checkpoint.template
    sources = dict(end_token_sources(checkpoint, vocabulary))
    for finding in static_findings(checkpoint, vocabulary):
        log.warning("%s; to fix it, %s", finding.problem, finding.fix)
    for token in _tokens("--add-end-tokens", settings.add_end_tokens, checkpoint.tokenizer, vocabulary):
        sources[token] = (*sources.get(token, ()), "operator")
    for token, word in _tokens(
        "--remove-end-tokens", settings.remove_end_tokens, checkpoint.tokenizer, vocabulary
    ).items():
        if not sources.pop(token, None):
            raise CannotStart(f"--remove-end-tokens: {word!r} is not an end token; they are {sorted(sources)}")
    cap = min(settings.max_tokens or engine.context, engine.context)
    model = Model(vocabulary, frozenset(sources), engine.context, cap=cap)
    return LoadedModel(
        name=settings.model,
        model=model,
        engine=engine,
        tokenizer=checkpoint.tokenizer,
        template=template,
        chat=ChatEncoder(template, checkpoint.tokenizer, vocabulary) if template else None,
        end_token_sources=sources,
        default_sampling=_default_sampling(checkpoint.generation_config, model),
        fail_on_truncation=settings.fail_on_truncation,
        fingerprint=_fingerprint(checkpoint.config, vocabulary, engine.weights_digest),
        speculates=_switch(settings.speculation, auto=engine.capabilities.batch_invariant),
        runs_ahead=_switch(settings.run_ahead, auto=engine.capabilities.accelerated),
    )


def _switch(setting: str, auto: bool) -> bool:
    return auto if setting == "auto" else setting == "on"


def _tokens(flag: str, words: tuple[str, ...], tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[int, str]:
    """Each token once, with a word that named it."""
    tokens = {}
    for word in words:
        token = int(word) if word.isascii() and word.isdigit() else tokenizer.token_to_id(word)
        if token is None or token >= len(vocabulary):
            raise CannotStart(f"{flag}: {word!r} is neither the id nor the spelling of one of the model's tokens")
        tokens[token] = word
    return tokens


def _default_sampling(config: dict[str, Any], model: Model) -> Sampling:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    given = {name: config[name] for name in names if config.get(name) is not None}
    for name, value in given.items():
        if not isinstance(value, int | float) or not -math.inf < value < math.inf:
            raise CannotStart(f"generation_config.json: {name} is {value!r}, which is not a number")
    if "top_k" in given:
        given["top_k"] = max(0, int(given["top_k"]))
    if config.get("do_sample") is False:
        given["temperature"] = 0.0
    sampling = NEUTRAL._replace(**given)
    try:
        check_sampling(sampling, model)
    except InvalidRequest as error:
        raise CannotStart(f"generation_config.json: {str(error).removeprefix('sampling.')}") from None
    return sampling


def _fingerprint(config: dict[str, Any], vocabulary: Vocabulary, weights: bytes) -> str:
    """Stored resume tokens hold this, so what goes into it can never change."""
    lasting = {key: value for key, value in config.items() if not key.startswith(("_", "transformers"))}
    parts = [weights, json.dumps(lasting, sort_keys=True), vocabulary.pieces, sorted(vocabulary.special)]
    return hashlib.sha256(msgpack.packb(parts)).hexdigest()[:32]
