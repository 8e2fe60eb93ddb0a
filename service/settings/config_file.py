"""The --config file: YAML or JSON, with a key for each flag.

Values are taken as the text that was written, and read as a flag's text is. YAML's own typing is never applied, because
it would turn `speculation: off` into false, `revision: 0123` into 83, and `revision: 2025-01-31` into a date.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from service.decoding import decode_text
from service.errors import CannotStart
from service.settings import names, vllm
from service.settings.table import LISTS

# The settings that may name a file or a folder to read.
_INPUTS = ("model", "adapter", "chat_template", "tls_cert", "tls_key", "tls_client_ca", "token_file")
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|merge|seq|map)")


@dataclass
class ConfigFile:
    path: Path
    # These two are keyed by the setting's name.
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    # The name of each key, as it was given.
    spellings: list[str] = field(default_factory=list)

    def take(self, setting: str) -> Any:
        """The value, or None. Raises `CannotStart` for a path that was written as if relative to this file."""
        value = self.values.get(setting)
        if value and setting in _INPUTS and not os.path.exists(value) and os.path.exists(self.path.parent / value):
            raise CannotStart(
                f"{self.path}, line {self.lines[setting]}: {value} is beside this file, but a relative path starts at "
                f"the working directory: write {(self.path.parent / value).absolute()}"
            )
        return value


def read_config(path: Path) -> ConfigFile:
    """Raises `CannotStart`, with a line for each key that cannot be used. A refused key's value is never shown."""
    config, problems = ConfigFile(path), []
    for key, node in _read_mapping(path).value:
        line = key.start_mark.line + 1
        # Only the start is shown, since the rest of `api-key=abc: ...` is a secret.
        shown = re.split(r"[^\w-]", key.value)[0] if isinstance(key, yaml.ScalarNode) else ""
        try:
            if not shown or shown != key.value:
                raise argparse.ArgumentTypeError("a key must be a setting's name, as in `max-context: 4096`")
            _read_entry(config, shown.removeprefix("--").replace("_", "-"), node, line)
        except argparse.ArgumentTypeError as error:
            problems.append(f"{path}, line {line}: {shown}{': ' * bool(shown)}{error}")
    is_vllms = any(map(names.is_vllms, config.spellings))
    if problems and is_vllms and "port" in config.lines and "http_port" not in config.lines:
        problems.append(f"{path}, line {config.lines['port']}: port: {vllm.PORT_ADVICE}")
    if len(problems) > 1:
        problems.insert(0, f"{len(problems)} keys need a change:")
    if problems:
        raise CannotStart("\n  ".join(problems))
    return config


def _read_entry(config: ConfigFile, name: str, node: yaml.Node, line: int) -> None:
    config.spellings.append(name)
    setting = names.setting_of(name)
    if _is_null(node):
        return
    for given in names.read_value(name, _text(name, setting, node)):
        if given.setting in config.lines:
            raise argparse.ArgumentTypeError(f"line {config.lines[given.setting]} sets this too: keep one")
        config.values[given.setting], config.lines[given.setting] = given.value, line


def _text(name: str, setting: str, node: yaml.Node) -> str:
    """A value as its flag would be given it."""
    if isinstance(node, yaml.MappingNode) and setting == "sampling_defaults":
        pairs = [(_scalar(key), _scalar(value)) for key, value in node.value if not _is_null(value)]
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise argparse.ArgumentTypeError(f"{max(keys, key=keys.count)} is given twice: keep one")
        return json.dumps(dict(pairs)) if name in vllm.SAME else ",".join(map("=".join, pairs))
    if isinstance(node, yaml.SequenceNode) and setting in LISTS:
        return names.join_items([_scalar(item) for item in node.value])
    return _scalar(node)


def _is_null(node: yaml.Node) -> bool:
    """A value that is left out is not null here: it is more often a template's unset variable than a choice."""
    return bool(node.tag == "tag:yaml.org,2002:null" and node.value)


def _scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        kind = "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
        raise argparse.ArgumentTypeError(f"YAML reads {kind} where one value belongs: give one, in quotes if need be")
    if not _STANDARD_TAG.fullmatch(node.tag):
        raise argparse.ArgumentTypeError("YAML tags are not read: drop the tag, or quote a value that starts with !")
    if not node.value.strip():
        raise argparse.ArgumentTypeError("a value is missing: give one, or drop the key")
    # PyYAML leaves the two halves of JSON's escape for a character like an emoji apart.
    text: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if "\0" in text:
        raise argparse.ArgumentTypeError("the value has a NUL character: in double quotes, write a backslash twice")
    return text


def _read_mapping(path: Path) -> yaml.MappingNode:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise CannotStart(f"cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CannotStart(f"{path}, line {line}: this is not UTF-8: save the file as UTF-8") from None
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        # JSON may be indented with tabs, which PyYAML refuses. A tab inside a JSON string is always escaped.
        text = text.replace("\t", " ")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise CannotStart(f"{path}, {_syntax_error(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise CannotStart(f"{path}, line {line}: this has a control character: save the file as UTF-8 text") from None
    except RecursionError:
        raise CannotStart(f"{path} is nested too deeply: it needs only lines like `max-context: 4096`") from None
    if root is None or root.value == "":
        raise CannotStart(f"{path} has no settings: add lines like `max-context: 4096`, or drop --config")
    if not isinstance(root, yaml.MappingNode):
        line = root.start_mark.line + 1
        raise CannotStart(f"{path}, line {line}: write each setting like `max-context: 4096`, with a space after `:`")
    return root


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """PyYAML's own message quotes the line, which may hold a key."""
    problem, context = error.problem or "", error.context or ""
    # For an unclosed quote or a missing colon, the problem is only noticed on a later line.
    begins_earlier = "quoted scalar" in context or "simple key" in context
    mark = error.context_mark if begins_earlier else error.problem_mark
    if mark and text[mark.index : mark.index + 1] == "\t":
        cause = "YAML does not allow a tab here: use spaces"
    elif text.lstrip().startswith("```"):
        cause = "take out the Markdown fence"
    elif hidden := re.search(":\xa0", text):
        line = text.count("\n", 0, hidden.start()) + 1
        return f"line {line}: a no-break space follows the colon: type a plain space"
    elif "single document" in context:
        cause = "a second YAML document starts here: keep one"
    elif "alias" in problem + context:
        cause = "a value that starts with * needs quotes"
    else:
        cause = f"this is not YAML or JSON ({problem}): check the indentation, the quotes and the `: ` after each key"
    return f"line {mark.line + 1 if mark else 1}: {cause}"
