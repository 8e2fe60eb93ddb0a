"""A checkpoint's configs, tokenizer and chat template, read into plain data without torch."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from service.decoding import decode_text
from service.errors import CannotStart
from service.model.chat import ChatTemplate
from service.model.chat.program import NAMED_TOKENS

# The names of the templates that transformers chooses between.
DEFAULT, TOOL_USE = "default", "tool_use"
_CONVERT = (
    "import sys, transformers\n"
    "loaded = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=sys.argv[2] == 'True')\n"
    "sys.stdout.buffer.write(loaded.backend_tokenizer.to_str().encode())"
)


@dataclass(frozen=True)
class GgufFacts:
    """What a GGUF file says of its end tokens, and where it was not taken at its word."""

    # By key, whether or not the model has such a token.
    end_tokens: dict[str, int]
    # Control tokens that end an answer in every model that has them.
    spelled_ends: tuple[int, ...]
    # Control tokens that the file types as text.
    retyped: tuple[int, ...]
    assumed_pre_tokenizer: str | None
    appends_eos: bool
    # Keys for samplers that this server lacks.
    unused_sampling: tuple[str, ...]


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer: Tokenizer
    tokenizer_eos: int | None
    template: ChatTemplate | None
    gguf: GgufFacts | None = None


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


def read_checkpoint(path: Path, trust_remote_code: bool = False, chat_template: str | None = None) -> Checkpoint:
    """`path` is a folder or a GGUF file.

    `chat_template` is the operator's, which takes the place of the checkpoint's own: a file, or the template.
    """
    if not path.is_file():
        return _read_folder(path, trust_remote_code, chat_template)
    # These build on this module.
    from service.model.gguf.metadata import read_metadata
    from service.model.gguf.vocabulary import read_vocabulary

    return read_vocabulary(*read_metadata(path), chat_template)


def _read_folder(folder: Path, trust_remote_code: bool, chat_template: str | None) -> Checkpoint:
    config = _read_config(folder / "config.json", required=True)
    about = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    tokenizer = _read_tokenizer(folder, trust_remote_code)
    named = {name: spelling for name in NAMED_TOKENS if (spelling := _spelling(about.get(name)))}
    try:
        _mark_special(tokenizer, about, named)
        sources = _template_sources(folder, about) if chat_template is None else {}
    except (AttributeError, TypeError):
        raise CannotStart(
            f"{folder / 'tokenizer_config.json'}: its tokens or chat template are not as transformers saves them"
        ) from None
    except OSError as error:
        raise CannotStart(f"{error.filename} cannot be read: {error.strerror}") from None
    if chat_template is not None:
        template: ChatTemplate | None = operators_template(chat_template, named)
    else:
        source = sources.get(DEFAULT)
        template = ChatTemplate(source, named, sources.get(TOOL_USE)) if source else None
    return Checkpoint(
        config=config,
        generation_config=_read_config(folder / "generation_config.json"),
        tokenizer=tokenizer,
        tokenizer_eos=tokenizer.token_to_id(named["eos_token"]) if "eos_token" in named else None,
        template=template,
    )


def _read_config(path: Path, required: bool = False) -> dict[str, Any]:
    """An end token written as 2.0 or "2" must not be passed over, or the model would never stop."""
    config = read_json(path, required)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and (given := part.get("eos_token_id")) is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(type(token) in (int, float) and token % 1 == 0 for token in tokens):
                raise CannotStart(f"{path}: eos_token_id is {given!r}: give a token's id, or a list of ids")
            part["eos_token_id"] = list(map(int, given)) if isinstance(given, list) else int(given)
    return config


def _read_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    path = folder / "tokenizer.json"
    if path.is_file():
        data = path.read_bytes()
    elif any((folder / name).is_file() for name in ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")):
        # In a process of its own, since importing transformers imports torch.
        command = [sys.executable, "-P", "-c", _CONVERT, str(folder), str(trust_remote_code)]
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        if result.returncode:
            cause = " ".join(result.stderr.decode(errors="replace").strip().splitlines()[-1:])
            raise CannotStart(f"{path} is missing, and transformers could not make one: {cause[:200]}")
        data = result.stdout
    else:
        raise CannotStart(f"{path} is missing: the model's folder needs its tokenizer")
    try:
        tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:
        raise CannotStart(f"{path} is not a tokenizer: {error}") from None
    # Saved from training, these would shorten or pad a prompt in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _spelling(token: object) -> str | None:
    value = token.get("content") if isinstance(token, dict) else token
    return value if isinstance(value, str) and value else None


def _mark_special(tokenizer: Tokenizer, about: dict[str, Any], named: dict[str, str]) -> None:
    """The tokenizer's config may call tokens special that tokenizer.json does not."""
    listed = [entry for entry in (about.get("added_tokens_decoder") or {}).values() if entry.get("special")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = about.get(key) or []
        listed += extra.values() if isinstance(extra, dict) else extra
    marked = {entry.content for entry in tokenizer.get_added_tokens_decoder().values() if entry.special}
    spellings = {spelling for entry in listed if (spelling := _spelling(entry))} | set(named.values())
    tokenizer.add_special_tokens(sorted(s for s in spellings - marked if tokenizer.token_to_id(s) is not None))


def _template_sources(folder: Path, about: dict[str, Any]) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").is_file():
        sources = {DEFAULT: _read_text(path)}
    else:
        sources = _by_name(about.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template"))
    if (path := folder / "additional_chat_templates" / f"{TOOL_USE}.jinja").is_file():
        sources[TOOL_USE] = _read_text(path)
    return sources


def operators_template(given: str, named: dict[str, str]) -> ChatTemplate:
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
