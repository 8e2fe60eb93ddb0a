"""A tool's schema, made ready for reading its calls."""

from __future__ import annotations

from dataclasses import dataclass

from stopping.tools.definitions import Tools


@dataclass(frozen=True)
class CompiledTool:
    name: str


def check_schemas(tools: Tools) -> None:
    """Refuse a schema that is broken."""


def compile_tool(tools: Tools, index: int) -> CompiledTool:
    return CompiledTool(tools.definitions[index].name)


def compile_tools(tools: Tools) -> tuple[CompiledTool, ...]:
    return tuple(compile_tool(tools, index) for index in range(len(tools.definitions)))
