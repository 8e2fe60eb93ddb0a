"""Loads a model folder's tokenizer, and applies the added and special tokens that its other files list."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from service.errors import CannotStart
from service.model.chat.program import NAMED_TOKENS

_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "tekken.json")
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CONVERT = (
    "import sys, transformers\n"
    "options = dict(trust_remote_code=sys.argv[2] == 'True', mistral_format=False)\n"
    "loaded = transformers.AutoTokenizer.from_pretrained(sys.argv[1], **options)\n"
    "sys.stdout.buffer.write(loaded.backend_tokenizer.to_str().encode())"
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    """Read tokenizer.json, or have transformers convert an older format. Raises `CannotStart`."""
    path = folder / "tokenizer.json"
    if path.is_file():
        data = path.read_bytes()
    elif has_tokenizer(folder):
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
    # Mistral starts every prompt with this token, which the conversion leaves out.
    if not path.is_file() and (folder / "tekken.json").is_file() and (start := tokenizer.token_to_id("<s>")):
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", start)])
    return tokenizer


def spelling_of(token: object) -> str | None:
    value = token.get("content") if isinstance(token, dict) else token
    return value if isinstance(value, str) and value else None


def mark_special(tokenizer: Tokenizer, about: dict[str, Any]) -> dict[str, str]:
    """Mark as special the tokens that the tokenizer's config (`about`) calls so. Returns `bos_token` and the like."""
    named = {name: spelling for name in NAMED_TOKENS if (spelling := spelling_of(about.get(name)))}
    listed = [entry for entry in (about.get("added_tokens_decoder") or {}).values() if entry.get("special")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = about.get(key) or []
        listed += extra.values() if isinstance(extra, dict) else extra
    marked = {entry.content for entry in tokenizer.get_added_tokens_decoder().values() if entry.special}
    spellings = {spelling for entry in listed if (spelling := spelling_of(entry))} | set(named.values())
    tokenizer.add_special_tokens(sorted(s for s in spellings - marked if tokenizer.token_to_id(s) is not None))
    return named


def add_tokens(tokenizer: Tokenizer, folder: Path, listed: dict[str, int], about: dict[str, Any]) -> None:
    """Add an adapter's new tokens to its base's tokenizer. Raises `CannotStart` if their ids do not line up."""
    entries: dict[int, dict[str, Any]] = {token: {"content": spelling} for spelling, token in listed.items()}
    entries |= {int(token): entry for token, entry in (about.get("added_tokens_decoder") or {}).items()}
    for token, entry in sorted(entries.items()):
        if tokenizer.token_to_id(spelling := entry["content"]) is None:
            tokenizer.add_tokens([AddedToken(spelling, **{key: entry[key] for key in _MATCHING if key in entry})])
            if tokenizer.token_to_id(spelling) != token:
                raise CannotStart(
                    f"{folder} has {spelling!r} as token {token}, which does not follow the tokenizer's last: save "
                    "the tokenizer that it was trained with in that folder"
                )
