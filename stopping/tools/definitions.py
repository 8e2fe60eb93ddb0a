"""The tools of a request, as its caller states them. Names follow the gRPC API."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from stopping.errors import Field, excerpt, invalid
from stopping.values import check_switch, check_texts, check_type

MAX_TOOLS = 1024
# The total length of all tools' names, descriptions and schemas.
MAX_TOOL_CHARACTERS = 2 << 20
MAX_NAME_LENGTH = 128
MAX_ID_SEED_LENGTH = 256

# No syntax has a way to escape a name, so it holds nothing that could be markup.
_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_LENGTH}}}")


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call.

    `parameters` is the JSON Schema of the arguments, as text. If it is empty, any object is allowed. With `strict`, the
    schema is always enforced, and one that cannot be enforced is refused.
    """

    name: str
    parameters: str = ""
    _: KW_ONLY
    description: str = ""
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Tools:
    """The tools of a request, and how the model may call them. See docs/tools.md.

    Raises `InvalidRequest` for invalid values. Schemas are checked later, when a `Generation` compiles them.
    """

    definitions: tuple[Tool, ...]
    _: KW_ONLY
    choice: Literal["auto", "required", "none"] = "auto"
    # The names of the tools that may be called. Empty allows all.
    only: tuple[str, ...] = ()
    # If false, the generation ends when its first call closes.
    parallel: bool = True
    # Whether to enforce the schemas of tools that are not `strict` too.
    enforce: bool = False
    # The name of the model's syntax. If empty, `Model.tool_syntax` is used.
    syntax: str = ""
    # Hashed with the prompt to make call ids, so that equal prompts can get different ids.
    id_seed: str = ""

    def __post_init__(self) -> None:
        for name in ("definitions", "only"):
            if isinstance(value := getattr(self, name), str) or not isinstance(value, Iterable):
                raise invalid(f"tools.{name}", f" is a {type(value).__name__}: give a list")
            object.__setattr__(self, name, tuple(value))
        if self.choice not in ("auto", "required", "none"):
            way_out = ": use auto, required or none, and name a tool in "
            raise invalid("tools.choice", f" is {excerpt(str(self.choice))}{way_out}", Field("tools.only"))
        for name in ("parallel", "enforce"):
            check_switch(f"tools.{name}", getattr(self, name))
        for name in ("syntax", "id_seed"):
            check_type(f"tools.{name}", getattr(self, name), str)
        if len(self.id_seed) > MAX_ID_SEED_LENGTH:
            raise invalid("tools.id_seed", f" has {len(self.id_seed)} characters but the limit is {MAX_ID_SEED_LENGTH}")
        names = _check_definitions(self.definitions)
        if len(self.only) > MAX_TOOLS:
            raise invalid("tools.only", f" has {len(self.only)} names but the limit is {MAX_TOOLS}")
        check_texts("tools.only", self.only)
        for index, name in enumerate(self.only):
            if name not in names:
                raise invalid(f"tools.only[{index}]", f" is {excerpt(name)}, which is not declared: declare that tool")
        if self.only and self.choice == "none":
            raise invalid("tools.only", " names tools to call but ", Field("tools.choice"), " is none: drop one")

    def may_call(self, tool: Tool) -> bool:
        return self.choice != "none" and (not self.only or tool.name in self.only)

    def enforces(self, tool: Tool) -> bool:
        """Whether the model is held to this tool's schema."""
        return self.may_call(tool) and (tool.strict or self.enforce or self.choice == "required")


def check_name(field: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise invalid(field, f" is {excerpt(name)}: use 1 to {MAX_NAME_LENGTH} letters, digits and any of _ - . : /")


def as_function(tool: Tool) -> dict[str, object]:
    """A tool in the form that chat templates take. Its schema must have passed `check_schemas`."""
    parameters = json.loads(tool.parameters.removeprefix("\ufeff") or '{"type": "object", "properties": {}}')
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _check_definitions(definitions: tuple[Tool, ...]) -> dict[str, int]:
    if not definitions:
        raise invalid("tools.definitions", " is empty: declare a tool, or leave ", Field("tools"), " out")
    if len(definitions) > MAX_TOOLS:
        raise invalid("tools.definitions", f" has {len(definitions)} tools but the limit is {MAX_TOOLS}")
    names: dict[str, int] = {}
    for index, tool in enumerate(definitions):
        field = f"tools.definitions[{index}]"
        check_type(field, tool, Tool)
        for name in ("name", "description", "parameters"):
            check_type(f"{field}.{name}", getattr(tool, name), str)
        check_switch(f"{field}.strict", tool.strict)
        check_name(f"{field}.name", tool.name)
        if (first := names.setdefault(tool.name, index)) != index:
            other = Field(f"tools.definitions[{first}].name")
            raise invalid(f"{field}.name", f" is {excerpt(tool.name)}, and so is ", other, ": rename one")
    size = sum(len(tool.name) + len(tool.description) + len(tool.parameters) for tool in definitions)
    if size > MAX_TOOL_CHARACTERS:
        raise invalid("tools.definitions", f" has {size} characters but the limit is {MAX_TOOL_CHARACTERS}")
    return names
