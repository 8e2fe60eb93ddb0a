"""Identifies a caller: by an API token from `--token-file`, a client certificate, or the `stopline-caller` header."""

from __future__ import annotations

import hashlib
import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from service.decoding import decode_text
from service.errors import CallError, CannotStart, Status

log = logging.getLogger("stopline")

ANONYMOUS = "anonymous"
CALLER_HEADER = "stopline-caller"
RELOAD_SECONDS = 1
_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,63}", re.ASCII)
_TOKEN = re.compile(r"[!-~]{8,512}")


@dataclass(frozen=True, slots=True)
class Caller:
    name: str = ANONYMOUS
    # False for a name that came from the header. Only an authenticated caller gets its own prefix cache.
    proven: bool = False
    traceparent: str | None = None


class Callers:
    def __init__(self, token_file: Path | None) -> None:
        self._file = token_file
        self._data = _read(token_file) if token_file else b""
        self._names = _parse(self._data, token_file) if token_file else {}
        self._checked = time.monotonic()

    def identify(self, headers: Mapping[str, str], certificate_name: str | None, api_key: str | None = None) -> Caller:
        """Raises `CallError` if a token is required and no known one came, in `authorization` or as `api_key`."""
        traceparent = headers.get("traceparent")
        if self._file:
            self._reload(self._file)
            scheme, _, token = headers.get("authorization", "").strip().partition(" ")
            # Anthropic's clients may send both, and one of them a placeholder.
            tokens = ([token] if scheme.lower() == "bearer" else []) + ([api_key] if api_key else [])
            if not tokens:
                raise CallError(Status.UNAUTHENTICATED, "send the header authorization: Bearer TOKEN")
            names = (self._names.get(_digest(token.strip())) for token in tokens)
            if (name := next(filter(None, names), None)) is None:
                raise CallError(Status.UNAUTHENTICATED, "the bearer token is not known to this server")
            return Caller(name, True, traceparent)
        if certificate_name:
            return Caller(certificate_name, True, traceparent)
        claimed = headers.get(CALLER_HEADER, "")
        return Caller(claimed if _NAME.fullmatch(claimed) else ANONYMOUS, False, traceparent)

    def _reload(self, file: Path) -> None:
        """Reread the file, at most once a second, so that tokens can be added or withdrawn without a restart."""
        if time.monotonic() < self._checked + RELOAD_SECONDS:
            return
        self._checked = time.monotonic()
        try:
            if (data := _read(file)) != self._data:
                self._data = data
                self._names = _parse(data, file)
                log.info("read %d tokens from %s", len(self._names), file)
        except CannotStart as error:
            log.error("keeping the tokens that were read before: %s", error)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise CannotStart(f"--token-file: cannot read {file}: {error.strerror}") from None


def _parse(data: bytes, file: Path) -> dict[bytes, str]:
    """Lines of `name token`, or one token and nothing else. No message quotes the file: any word may be a secret."""
    names: dict[bytes, str] = {}
    text = decode_text(data, "replace")
    for number, line in enumerate(text.splitlines(), start=1):
        words = re.sub(r"(^|\s)#.*", "", line).split()
        if not words:
            continue
        where = f"--token-file: {file} line {number}"
        name, token = words[0] if len(words) > 1 else "default", words[-1]
        if len(words) > 2 or not _NAME.fullmatch(name) or re.search("[,;:\"']", token):
            raise CannotStart(
                f"{where} is not `name token`: a name of letters, digits and ._@-, a space, and no quotes"
            )
        # Otherwise a name whose token is missing, or begins with #, would itself become a token.
        if len(words) == 1 and len(text.split()) > 1:
            raise CannotStart(f"{where} has one word: write `name token`, with a token that does not begin with #")
        if not _TOKEN.fullmatch(token):
            raise CannotStart(f"{where}: a token must be 8 to 512 visible ASCII characters")
        if names.setdefault(_digest(token), name) != name:
            raise CannotStart(f"{where} gives an earlier line's token to another caller")
    if not names:
        raise CannotStart(f"--token-file: {file} has no tokens: add a line `name token`")
    return names


def _digest(token: str) -> bytes:
    """Tokens are looked up by their hash, so that timing reveals nothing about them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
