"""The rows of OpenAI's batch input files, which vLLM's `run-batch` reads too: `custom_id`, `method`, `url`, `body`."""

from __future__ import annotations

import argparse
import hashlib
import json
from typing import Any, get_args

from service.commands.prompts.lines import plain_name
from service.commands.prompts.rows import Endpoint, Prompt, RowRequest

_ENDPOINTS: tuple[Endpoint, ...] = get_args(Endpoint)
_ENVELOPE = ("custom_id", "method", "url", "body")
# These say what the prompt is, so they are read with or without --row-settings.
_INPUT = {
    *("messages", "prompt", "input", "instructions", "suffix", "add_generation_prompt", "continue_final_message"),
    *("previous_response_id", "conversation", "resume_token"),
}
# These label a request, or say how it is delivered and billed. None can change an answer.
_LABELS = ("user", "safety_identifier", "prompt_cache_key")
_NOT_SETTINGS = {"model", "metadata", "store", "stream", "stream_options", "service_tier", *_LABELS}


def is_openai_row(row: dict[str, Any], prompt_columns: tuple[str, ...]) -> bool:
    """A row that has a prompt column is a plain row, whatever else it has."""
    if any(plain_name(key) in prompt_columns for key in row):
        return False
    return isinstance(row.get("body"), dict) or ("custom_id" in row and ("url" in row or "response" in row))


class OpenAIRows:
    """Reads the rows of one file, and remembers their ids."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        # The line of each `custom_id`, by its hash, so that long ids take no more memory than short ones.
        self._lines: dict[bytes, int] = {}

    def read(self, line: int, count: int, row: dict[str, Any]) -> Prompt:
        """Raises `ValueError` with the cause."""
        # The translators take a second to import, which a file with no such row need not pay.
        from service.commands.prompts.translation import input_of, translate

        own_id = self._read_id(line, count, row.get("custom_id"))
        if "response" in row and "body" not in row:
            raise ValueError("this is a result of OpenAI's, not a request: give the file that was uploaded")
        if not isinstance(given := row.get("body"), dict):
            raise ValueError('body must be a JSON object, such as {"messages": [{"role": "user", "content": "Hi"}]}')
        if str(row.get("method") or "POST").upper() != "POST":
            raise ValueError(f"method is {row['method']!r:.60} but must be POST")
        body = {key: value for key, value in given.items() if value is not None and key not in _NOT_SETTINGS}
        settings = tuple(key for key in body if key not in _INPUT and (key, body[key]) != ("n", 1))
        if not self._flags.row_settings:
            body = {key: value for key, value in body.items() if key in _INPUT}
        model = given.get("model")
        request = RowRequest(_endpoint(row.get("url"), body), body, model if isinstance(model, str) else None)
        text, messages = input_of(translate(request, self._flags).start)
        if messages is not None and self._flags.raw:
            raise ValueError("it is a chat, which --raw cannot send")
        if messages is None and self._flags.system is not None:
            raise ValueError("it is a plain completion, which has no place for --system")
        return Prompt(line, own_id, text, messages, _extra(row, given), settings, request)

    def _read_id(self, line: int, count: int, given: object) -> str:
        if given in (None, ""):
            return str(count)
        own_id = given if isinstance(given, str) else json.dumps(given)
        # Callers join results to requests by this id, so OpenAI refuses a second use of it too.
        if (first := self._lines.setdefault(hashlib.sha256(own_id.encode()).digest()[:12], line)) != line:
            raise ValueError(f"custom_id {own_id!r:.80} is already used on line {first}: give each row its own")
        return own_id


def _endpoint(url: object, body: dict[str, Any]) -> Endpoint:
    """Azure's files have no /v1 in the url, and Mistral's have no url."""
    if not url and ("messages" in body or "prompt" in body):
        return "chat/completions" if "messages" in body else "completions"
    path = "/" + str(url).partition("?")[0].strip().strip("/")
    for endpoint in _ENDPOINTS:
        if path.endswith(f"/{endpoint}"):
            return endpoint
    known = ", ".join(f"/v1/{endpoint}" for endpoint in _ENDPOINTS)
    raise ValueError(f"url is {f'{url!r:.80}' if url else 'missing'}, but only text can be generated: use {known}")


def _extra(row: dict[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    """Each key of `metadata` becomes a column of its own, so that `stopline report` can group by it."""
    extra = {key: value for key, value in row.items() if key not in (*_ENVELOPE, "metadata")}
    labels = [(key, body[key]) for key in _LABELS if body.get(key) is not None]
    for metadata in (body.get("metadata"), row.get("metadata")):
        if metadata is not None:
            labels += metadata.items() if isinstance(metadata, dict) else [("metadata", metadata)]
    for key, value in labels:
        while extra.setdefault(key, value) != value:
            key = f"metadata.{key}"
    return extra
