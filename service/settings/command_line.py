"""The flags of `stopline serve`, in our spelling or vLLM's.

argparse stops at the first bad flag, prints an unknown flag's value, which may be a key, and would take that value for
the positional model. So the words are first checked here, and rewritten as our own flags for argparse.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from service.settings import names, values, vllm
from service.settings.table import GROUPS, LISTS, SETTINGS, SWITCHES, flag_of

# `key` is for vLLM's way to give one key of a JSON flag: --override-generation-config.top_p 0.9
_FLAG = re.compile(r"(?P<flag>--[\w-]+|-O|-[A-Za-z]+)(\.(?P<key>[\w.+-]+))?(?P<rest>.*)", re.DOTALL)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the positional model, --config and a flag for each setting. Its result is for `read_settings`."""
    parser.usage = parser.usage or "%(prog)s [MODEL] [--config FILE] [FLAGS]"
    # This one is for --help. The rewriting turns its word into --model.
    parser.add_argument("positional", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--config", type=values.path, metavar="FILE", help="a YAML or JSON file of these settings")
    for name, setting in SETTINGS.items():
        if name in GROUPS:
            add = parser.add_argument_group(GROUPS[name]).add_argument
        about = setting.metadata
        if name in SWITCHES:
            add(flag_of(setting), action=argparse.BooleanOptionalAction, help=about["help"])
            continue
        shown = "" if setting.default in (None, ()) else f" (default: {setting.default})"
        action = "extend" if name in LISTS else "store"
        add(flag_of(setting), type=about["read"], action=action, metavar=about["metavar"], help=about["help"] + shown)
    parse = parser.parse_known_args

    def parse_rewritten(args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        line = _Line(sys.argv[1:] if args is None else args)
        if len(line.problems) > 1:
            parser.error("\n  ".join([f"{len(line.problems)} arguments need a change:", *line.problems]))
        if line.problems:
            parser.error(f"argument {line.problems[0]}")
        flags, extra = parse(line.words, namespace)
        flags.spellings = line.spellings
        return flags, extra

    # A subcommand's parser is called through this method too, and argparse has no other hook that sees all the words.
    parser.parse_known_args = parse_rewritten  # type: ignore[assignment, method-assign]


class _Line:
    """A command line, as `words` in our own spelling, and the `problems` of all that could not be rewritten."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words: list[str] = []
        self.problems: list[str] = []
        # The name of each flag, as it was given.
        self.spellings: list[str] = []
        self._left = deque(words)
        models: list[str] = []
        while self._left:
            word = self._left.popleft()
            if word == "--":
                models += self._left
                break
            if word in ("-h", "--help"):
                self.words.append(word)
            elif found := _FLAG.fullmatch(word):
                try:
                    self._read_flag(found["flag"], found["key"], found["rest"])
                except argparse.ArgumentTypeError as error:
                    self.problems.append(f"{found['flag']}: {error}")
            else:
                models.append(word)
        self._read_models(models)
        is_vllms = any(map(names.is_vllms, self.spellings))
        # On a line with no other problem, `read_settings` decides, since a variable may give the HTTP port.
        if self.problems and is_vllms and "port" in self.spellings and "http-port" not in self.spellings:
            self.problems.append(f"--port: {vllm.PORT_ADVICE}")
        self.problems = list(dict.fromkeys(self.problems))

    def _read_flag(self, flag: str, key: str | None, rest: str) -> None:
        name = flag[2:].replace("_", "-") if flag.startswith("--") else vllm.SHORT.get(flag, flag)
        self.spellings.append(name)
        try:
            setting = name if name == "config" else names.setting_of(name, dashes="--")
            if rest[:1] not in ("", "=") or (key and name != "override-generation-config"):
                raise argparse.ArgumentTypeError(f"give the flag and its value as two arguments, or as {flag}=VALUE")
        except argparse.ArgumentTypeError:
            self._take_values(is_secret=name in vllm.SECRET)
            raise
        if setting in SWITCHES:
            self._refuse_a_value(flag, rest)
            text = "true"
        else:
            text = rest[1:] if rest else self._take_text(name)
        if name == "config":
            if self.spellings.count(name) > 1:
                raise argparse.ArgumentTypeError("only one file is read: merge the files, or drop one")
            self.words.append(f"--config={text}")
            return
        for given in names.read_value(name, json.dumps({key: text}) if key else text):
            ours = flag_of(SETTINGS[given.setting])
            if given.setting in SWITCHES:
                self.words.append(ours if given.value else f"--no-{ours[2:]}")
            else:
                self.words.append(f"{ours}={given.text}")

    def _refuse_a_value(self, flag: str, rest: str) -> None:
        """In `--trust-remote-code false`, the second word must not become the model."""
        follows = bool(self._left) and self._left[0].lower() in ("true", "false", "yes", "no", "on", "off", "1", "0")
        if follows:
            self._left.popleft()
        if rest or follows:
            opposite = f"--{flag[5:]}" if flag[2:5] in ("no-", "no_") else f"--no-{flag[2:]}"
            raise argparse.ArgumentTypeError(f"it takes no value: write {flag} or {opposite}")

    def _take_text(self, name: str) -> str:
        # As in argparse, a word with a space before any `=` is a value, even if it starts like a flag.
        if not self._left or (_is_flag(self._left[0]) and " " not in self._left[0].partition("=")[0]):
            raise argparse.ArgumentTypeError("expected one argument")
        first = self._left.popleft()
        return names.join_items([first, *self._take_values()]) if name == "served-model-name" else first

    def _take_values(self, is_secret: bool = False) -> list[str]:
        """The words up to the next flag. A key may start with a dash, and must not be shown as an unknown flag."""
        taken = []
        while self._left:
            word = self._left[0]
            if _is_flag(word) and (not is_secret or word.startswith("--") or word in vllm.SHORT):
                break
            taken.append(self._left.popleft())
        return taken

    def _read_models(self, models: list[str]) -> None:
        if not models:
            return
        flagged = [word.removeprefix("--model=") for word in self.words if word.startswith("--model=")]
        if not all(model.strip() for model in models):
            self.problems.append("MODEL: the name is empty: give a hub name or a folder")
        elif len(models) > 1:
            self.problems.append(f"MODEL: {models[0]!r} and {models[1]!r} are both given: a server has one model")
        elif flagged and flagged[-1] != models[0]:
            self.problems.append(f"MODEL: {models[0]!r} disagrees with --model {flagged[-1]!r}: give only one")
        self.words.append(f"--model={models[0]}")


def _is_flag(word: str) -> bool:
    """A word with one dash and a space is a value. One with two dashes is a flag and its value, quoted together."""
    found = _FLAG.fullmatch(word)
    return bool(found and (word.startswith("--") or " " not in word))
