"""The results file, which is also the only record of a run's progress.

Each line holds its row's number, a digest of that row, and the run's settings. A run carries on with a file only if
every line agrees with the run's input and settings. The file is not changed until all its lines have been checked.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import stat
import time
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from service.commands.prompts import BadInput, Prompt
from service.commands.terminal import LINE_SEPARATORS

FORMAT, VERSION = "stopline-results", 1
BAD_ROW = 0
_OPENING = json.dumps({"format": FORMAT}).encode()[:-1]
_SECONDS_BETWEEN_SYNCS = 5
_ELSEWHERE = "write to another file"


class JobFailed(Exception):
    """The message is one line, for the user."""


def digest(prompt: Prompt) -> int:
    """A hash of a row's content, which does not depend on how the file was saved. It is never `BAD_ROW`."""
    # Results files store these digests, so a change here must leave `RowDigests` able to recognise the old ones.
    messages = prompt.messages and [list(message.values()) for message in prompt.messages]
    parts: list[Any] = [prompt.id, prompt.text, messages, prompt.extra]
    if request := prompt.request:
        # Keys within a setting are not sorted, since a model writes a schema's properties in their order.
        parts += [request.endpoint, {key: json.dumps(value) for key, value in request.body.items()}]
    content = json.dumps(parts, sort_keys=True)
    return int.from_bytes(hashlib.sha256(content.encode()).digest()[:8]) or 1


class RowDigests:
    """The digest of each row of the input, in order."""

    def __init__(self) -> None:
        self.all = array("Q")
        # By row. Release 0.1.0 read only a message's role and content, so its digests leave out tool calls and ids.
        self._without_calls: dict[int, int] = {}

    def add(self, prompt: Prompt | BadInput) -> None:
        if isinstance(prompt, BadInput):
            self.all.append(BAD_ROW)
            return
        self.all.append(digest(prompt))
        if prompt.request is None and prompt.messages:
            bare = tuple({"role": message["role"], "content": message["content"]} for message in prompt.messages)
            if bare != prompt.messages:
                self._without_calls[len(self.all)] = digest(replace(prompt, messages=bare))

    def recognises(self, row: int, stored: str) -> bool:
        if not 1 <= row <= len(self.all):
            return False
        own = self.all[row - 1]
        return stored in (f"{own:016x}", f"{self._without_calls.get(row, own):016x}")


class ResultsFile:
    """A context manager that locks and checks the file. Every method raises `JobFailed` if the file cannot be used."""

    def __init__(self, path: Path, digests: RowDigests, row_settings: bool) -> None:
        self.path, self.count, self.truncated = path, 0, 0
        # Results that were not truncated, but ended inside their reasoning trace.
        self.unanswered = 0
        self.cut_calls = 0
        self._digests, self._done = digests, bytearray(len(digests.all))
        self._row_settings = row_settings
        self._settings: dict[str, Any] | None = None
        self._torn_at: int | None = None
        self._lacks_newline, self._synced = False, time.monotonic()

    def __enter__(self) -> Self:
        try:
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise JobFailed(f"cannot write {self.path}: {error.strerror}") from None
        try:
            self._lock()
            self._read()
        except BaseException:
            os.close(self._file)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)

    def has(self, row: int) -> bool:
        return bool(self._done[row - 1])

    def begin(self, settings: dict[str, Any]) -> None:
        """Refuses settings other than the file's. Then mends the last line, if a crash tore it."""
        if self._settings is not None and self._settings != settings:
            changes = _changes(self._settings, settings)
            raise JobFailed(f"{self.path} was made with other settings ({changes}): use those, or {_ELSEWHERE}")
        self._settings = settings
        if self._torn_at is not None:
            os.ftruncate(self._file, self._torn_at)
        elif self._lacks_newline:
            self._write(b"\n")

    def add(self, row: int, prompt: Prompt, fields: dict[str, Any]) -> None:
        line = {"format": FORMAT, "version": VERSION, "row": row, "line": prompt.line, "id": prompt.id}
        if prompt.messages is None:
            line["prompt"] = prompt.text
        else:
            line["messages"] = prompt.messages
        line |= fields | {"extra": prompt.extra, "digest": f"{digest(prompt):016x}", "settings": self._settings}
        self._write(json.dumps(line, ensure_ascii=False).translate(LINE_SEPARATORS).encode() + b"\n")
        self._count(row, fields)
        if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
            self.sync()

    def sync(self) -> None:
        try:
            os.fsync(self._file)
        except OSError as error:
            raise JobFailed(f"cannot write {self.path}: {error.strerror}") from None
        self._synced = time.monotonic()

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            raise JobFailed(f"cannot write {self.path}: {error.strerror}") from None

    def _count(self, row: int, result: dict[str, Any]) -> None:
        self._done[row - 1] = 1
        self.count += 1
        self.truncated += result["truncated"]
        self.unanswered += result.get("reasoning_open") is True and not result["truncated"]
        self.cut_calls += bool(result.get("cut_call"))

    def _lock(self) -> None:
        if not stat.S_ISREG(os.fstat(self._file).st_mode):
            raise JobFailed(f"{self.path} is not a regular file: results are read back to carry a run on")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobFailed(f"another run is writing {self.path}: wait for it, or {_ELSEWHERE}") from None
        except OSError as error:
            raise JobFailed(f"cannot lock {self.path}: {error.strerror}") from None

    def _read(self) -> None:
        offset = 0
        with open(self._file, "rb", closefd=False) as file:
            for number, line in enumerate(file, 1):
                self._lacks_newline = not line.endswith(b"\n")
                try:
                    result = json.loads(line.decode("utf-8-sig"))
                except (ValueError, RecursionError):
                    result = None
                # A power cut can leave zeros where the last bytes should be.
                opening = line.rstrip(b"\0")[: len(_OPENING)]
                if result is None and self._lacks_newline and _OPENING.startswith(opening) and (opening or self.count):
                    self._torn_at = offset
                elif line.strip():
                    self._check(result, f"{self.path}:{number}")
                offset += len(line)

    def _check(self, result: Any, where: str) -> None:
        match result:
            case {"format": str(name), "version": int(version)} if name == FORMAT and version > VERSION:
                raise JobFailed(f"{where}: results of version {version} are newer than this stopline's: upgrade it")
            case {"row": int(row), "digest": str(known), "settings": dict(settings), "truncated": bool()}:
                # This flag changes the digests, so it is checked first, to name the real cause.
                if settings.get("row_settings", False) != self._row_settings:
                    made, way_out = ("without", "leave it out") if self._row_settings else ("with", "pass it again")
                    raise JobFailed(f"{self.path} was made {made} --row-settings: {way_out}, or {_ELSEWHERE}")
                if not self._digests.recognises(row, known):
                    raise JobFailed(f"{where}: row {row} came from other input: use that input, or {_ELSEWHERE}")
                if self.has(row):
                    raise JobFailed(f"{where}: row {row} has a second result: delete one, or {_ELSEWHERE}")
                if self._settings not in (None, settings):
                    raise JobFailed(f"{where}: the file holds results of two runs' settings: {_ELSEWHERE}")
                self._settings = settings
                self._count(row, result)
            case _ if self.count:
                raise JobFailed(f"{where}: the line is damaged: delete it, and its row will run again")
            case _:
                raise JobFailed(f"{where}: this is not a result of `stopline batch` in UTF-8: {_ELSEWHERE}")


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    def shown(settings: dict[str, Any], name: str) -> str:
        return json.dumps(settings[name]) if name in settings else "unset"

    names = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {shown(old, name)} and is now {shown(new, name)}" for name in names)
