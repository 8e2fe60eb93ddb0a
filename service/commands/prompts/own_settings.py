"""What `batch` and `calibrate` check and say about --row-settings before a run begins."""

from __future__ import annotations

import argparse
import os

from service.commands.prompts.rows import Prompt
from service.commands.start_flags import check_start_flags
from service.commands.tool_flags import check_tool_flags

_MOST_NAMES = 20
_TOOL_OPTIONS = ("tool_choice", "parallel_calls", "enforce_tools", "tool_syntax")


def check_rule_flags(flags: argparse.Namespace) -> None:
    """Under --row-settings, the options for a format and for tools need no flag that gives one, since a row may."""
    if flags.row_settings:
        excused = {"no_landing": False} | (dict.fromkeys(_TOOL_OPTIONS) if flags.tools is None else {})
        flags = argparse.Namespace(**vars(flags) | excused)
    check_start_flags(flags)
    check_tool_flags(flags)


class SettingsFound:
    """Collects the names of the settings in a whole file, so that one warning can list them all."""

    def __init__(self, path: str | os.PathLike[str], flags: argparse.Namespace) -> None:
        self._path, self._flags = path, flags
        self._names: dict[str, None] = {}
        self._rows, self._first_line = 0, 0
        self._has_tools = False

    def add(self, prompt: Prompt) -> None:
        self._has_tools |= bool(prompt.request and prompt.request.body.get("tools"))
        if prompt.settings:
            self._rows, self._first_line = self._rows + 1, self._first_line or prompt.line
            if len(self._names) <= _MOST_NAMES:
                self._names |= dict.fromkeys(prompt.settings)

    def warning(self) -> str | None:
        flags = self._flags
        if flags.row_settings:
            idle = flags.tools is None and any(getattr(flags, name) is not None for name in _TOOL_OPTIONS)
            cause = "the flags about tools do nothing, since neither --tools nor any row declares a tool"
            return f"warning: {self._path}: {cause}" if idle and not self._has_tools else None
        if not self._rows:
            return None
        names = [name if name.isprintable() and len(name) <= 40 else f"{name!r:.40}" for name in self._names]
        listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        rows = "this row has settings of its own" if self._rows == 1 else f"{self._rows:,} rows have their own settings"
        where = f"{self._path}:{self._first_line}"
        return f"warning: {where}: {rows} ({listed}), which are not used: pass --row-settings to use them"
