"""A checkpoint's configs, tokenizer and chat template, read into plain data without torch."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from service.decoding import decode_text
from service.errors import CannotStart
from service.model.chat import ChatTemplate
from service.model.tokenizer import add_tokens, has_tokenizer, mark_special, read_tokenizer, spelling_of

# The names of the templates that transformers chooses between.
DEFAULT, TOOL_USE = "default", "tool_use"


@dataclass(frozen=True)
class GgufFacts:
    """What a GGUF file says about its end tokens, and where the server corrected or ignored the file."""

    # The token id under each end token key, even if the model has no such token.
    end_tokens: dict[str, int]
    # Control tokens that end an answer in every model that has them.
    spelled_ends: tuple[int, ...]
    # Control tokens that the file types as text.
    retyped: tuple[int, ...]
    assumed_pre_tokenizer: str | None
    appends_eos: bool
    # Keys for samplers that this server lacks.
    unused_sampling: tuple[str, ...]
    # The file's key for each sampling default, by its name in `generation_config`.
    sampling_keys: dict[str, str]


@dataclass(frozen=True)
class AdapterFacts:
    """How an adapter's tokenizer and template differ from its base's."""

    # The tokens that the base's tokenizer lacks, or spells another way.
    added_tokens: list[int]
    base_eos: int | None
    pad: int | None
    # Whether the adapter or `--chat-template` gave a template.
    has_template: bool


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer: Tokenizer
    tokenizer_eos: int | None
    template: ChatTemplate | None
    gguf: GgufFacts | None = None
    adapter: AdapterFacts | None = None


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise CannotStart(f"{path} is missing: is {path.parent} a model's folder?")
        return {}
    try:
        # From bytes, json tells UTF-8, UTF-16 and their byte order marks apart.
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CannotStart(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise CannotStart(f"{path} does not hold a JSON object")
    return value


def read_checkpoint(
    path: Path, trust_remote_code: bool = False, chat_template: str | None = None, adapter: Path | None = None
) -> Checkpoint:
    """Read a model's folder or GGUF file. Raises `CannotStart`.

    Files in the folder `adapter` override the model's. `chat_template`, a path or Jinja source, overrides both.
    """
    if not path.is_file():
        return _read_folder(path, trust_remote_code, chat_template, adapter)
    # Imported here, since these modules import this one.
    from service.model.gguf.metadata import read_metadata
    from service.model.gguf.vocabulary import read_vocabulary

    return read_vocabulary(*read_metadata(path), chat_template)


def _read_folder(folder: Path, trust_remote_code: bool, chat_template: str | None, adapter: Path | None) -> Checkpoint:
    config = _read_config(folder / "config.json", required=True)
    generation_config = _read_config(folder / "generation_config.json")
    only_adapters = adapter if adapter and has_tokenizer(adapter) and not has_tokenizer(folder) else None
    about, tokenizer = _read_about(folder), read_tokenizer(only_adapters or folder, trust_remote_code)
    with _reading(folder):
        named = mark_special(tokenizer, about)
        sources = _template_sources(folder, about) if chat_template is None else {}
    facts = None
    if adapter:
        base_tokens, own_about = tokenizer.get_vocab(), _read_about(adapter)
        with _reading(adapter):
            if has_tokenizer(adapter):
                tokenizer = read_tokenizer(adapter, trust_remote_code)
            add_tokens(tokenizer, adapter, read_json(adapter / "added_tokens.json"), own_about)
            base_eos, named = named.get("eos_token"), mark_special(tokenizer, about | own_about)
            own_sources = _template_sources(adapter, own_about) if chat_template is None else {}
        # If the adapter has its own default template, the base's tool template would not match it, and is dropped.
        sources = own_sources if DEFAULT in own_sources else sources | own_sources
        if own_generation := _read_config(adapter / "generation_config.json"):
            # transformers leaves defaults out of the file, so the base's sampling must not fill the gaps.
            ends = own_generation.get("eos_token_id")
            generation_config = own_generation | {
                "eos_token_id": generation_config.get("eos_token_id") if ends is None else ends
            }
        facts = AdapterFacts(
            added_tokens=sorted(
                token for text, token in tokenizer.get_vocab().items() if base_tokens.get(text) != token
            ),
            base_eos=base_tokens.get(base_eos),
            pad=tokenizer.token_to_id(spelling_of((about | own_about).get("pad_token")) or ""),
            has_template=chat_template is not None or DEFAULT in own_sources,
        )
    if chat_template is not None:
        template: ChatTemplate | None = operators_template(chat_template, named)
    else:
        source = sources.get(DEFAULT)
        template = ChatTemplate(source, named, sources.get(TOOL_USE)) if source else None
    return Checkpoint(
        config=config,
        generation_config=generation_config,
        tokenizer=tokenizer,
        tokenizer_eos=tokenizer.token_to_id(named["eos_token"]) if "eos_token" in named else None,
        template=template,
        adapter=facts,
    )


def _read_about(folder: Path) -> dict[str, Any]:
    # Mistral's own format comes with no config, and a template needs these.
    usual = {"bos_token": "<s>", "eos_token": "</s>"} if (folder / "tekken.json").is_file() else {}
    return usual | read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, KeyError, ValueError):
        raise CannotStart(
            f"{folder / 'tokenizer_config.json'}: its tokens or chat template are not as transformers saves them"
        ) from None
    except OSError as error:
        raise CannotStart(f"{error.filename} cannot be read: {error.strerror}") from None


def _read_config(path: Path, required: bool = False) -> dict[str, Any]:
    """Read a config and normalize `eos_token_id`. If 2.0 or "2" were silently ignored, the model would never stop."""
    config = read_json(path, required)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and (given := part.get("eos_token_id")) is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(type(token) in (int, float) and token % 1 == 0 for token in tokens):
                raise CannotStart(f"{path}: eos_token_id is {given!r}: give a token's id, or a list of ids")
            part["eos_token_id"] = list(map(int, given)) if isinstance(given, list) else int(given)
    return config


def _template_sources(folder: Path, about: dict[str, Any]) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").is_file():
        sources = {DEFAULT: _read_text(path)}
    else:
        saved = about.get("chat_template")
        # A multimodal model's processor keeps it in one of these.
        for name in ("chat_template.json", "processor_config.json"):
            saved = saved or read_json(folder / name).get("chat_template")
        sources = _by_name(saved)
    if (path := folder / "additional_chat_templates" / f"{TOOL_USE}.jinja").is_file():
        sources[TOOL_USE] = _read_text(path)
    return sources


def operators_template(given: str, named: dict[str, str]) -> ChatTemplate:
    """The template from `--chat-template`: Jinja source, or a Jinja or JSON file. Raises `CannotStart`."""
    is_jinja = ("{{" in given or "{%" in given) and not os.path.isfile(given)
    shown = "--chat-template" if is_jinja else f"--chat-template {given}"
    try:
        source = given if is_jinja else _read_text(Path(os.path.expanduser(given)))
    except OSError as error:
        raise CannotStart(f"{shown} is not Jinja, and cannot be read as a file: {error.strerror}") from None
    # The hub keeps templates inside JSON, whose quotes and escapes would otherwise end up in every prompt.
    sources = {DEFAULT: source}
    try:
        saved = json.loads(source)
        sources = _by_name(saved.get("chat_template") if isinstance(saved, dict) else saved)
    except (ValueError, AttributeError) as error:
        if not is_jinja and given.lower().endswith(".json"):
            raise CannotStart(f"{shown} cannot be read as JSON with a chat_template: {error}") from None
    try:
        template = ChatTemplate(sources.get(DEFAULT, ""), named, sources.get(TOOL_USE))
    except CannotStart as error:
        raise CannotStart(f"{shown}: {error}") from None
    if "messages" not in template.program.variables:
        raise CannotStart(f"{shown} never reads `messages`: give a Jinja chat template, or JSON with a chat_template")
    return template


def _read_text(path: Path) -> str:
    try:
        text = decode_text(path.read_bytes())
    except UnicodeDecodeError as error:
        raise CannotStart(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:
        raise CannotStart(f"{path} has NUL bytes, as UTF-16 has: save it as UTF-8")
    return text


def _by_name(saved: Any) -> dict[str, str]:
    """A checkpoint may have several templates, each with a name. Of two with the same, the first counts."""
    named = [(e.get("name"), e.get("template")) for e in saved] if isinstance(saved, list) else [(DEFAULT, saved)]
    return {name: source for name, source in reversed(named) if name in (DEFAULT, TOOL_USE) and isinstance(source, str)}
