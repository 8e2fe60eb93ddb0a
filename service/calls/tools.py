"""Validates a request's `Tools` and fills in the defaults. Also prepares them for a resume token."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Literal

import msgpack

from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping import Tool, Tools
from stopping.errors import invalid
from stopping.tools.definitions import MAX_TOOLS
from stopping.tools.schemas import check_schemas
from stopping.tools.syntaxes import syntax_named

# Half of a resume token's limit. The token holds the schemas, and any call may need one at a shutdown.
MAX_SCHEMA_BYTES = 2 << 20

_CHOICES: dict[int, Literal["auto", "required", "none"]] = {
    pb.TOOL_CHOICE_UNSPECIFIED: "auto",
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_REQUIRED: "required",
    pb.TOOL_CHOICE_NONE: "none",
}


def read_tools(given: pb.Tools, loaded: LoadedModel) -> Tools:
    """Raises `InvalidRequest`."""
    if not (syntax := given.syntax or loaded.model.tool_syntax):
        raise invalid("tools", f" cannot be used with this model: {loaded.tool_note}")
    syntax_named(syntax)
    if given.choice not in _CHOICES:
        raise invalid(
            "tools.choice", f" is {given.choice}, which this server does not know: use auto, required or none"
        )
    # Checked first, since a message can hold millions of empty items, each of which would become an object.
    for name, count in (("definitions", len(given.definitions)), ("only", len(given.only))):
        if count > MAX_TOOLS:
            raise invalid(f"tools.{name}", f" has {count} tools but the limit is {MAX_TOOLS}")
    tools = Tools(
        tuple(
            Tool(tool.name, tool.parameters, description=tool.description, strict=tool.strict)
            for tool in given.definitions
        ),
        choice=_CHOICES[given.choice],
        only=tuple(given.only),
        parallel=given.parallel or not given.HasField("parallel"),
        enforce=given.enforce if given.HasField("enforce") else loaded.strict_tools,
        syntax=syntax,
        id_seed=given.id_seed,
    )
    if (size := sum(len(tool.parameters.encode()) for tool in tools.definitions)) > MAX_SCHEMA_BYTES:
        raise invalid("tools.definitions", f" has {size} bytes of schemas but the limit is {MAX_SCHEMA_BYTES}")
    check_schemas(tools)
    return tools


def seed_ids(tools: Tools, seed: int, chat: pb.Chat) -> Tools:
    """Fill in `id_seed`, from which call ids are derived.

    The sampling seed makes ids differ between choices. The chat's earlier ids make them differ between turns, even if
    the template does not put ids in the prompt.
    """
    if tools.id_seed:
        return tools
    earlier = [call.id for message in chat.messages for call in message.tool_calls]
    return replace(tools, id_seed=_digest(msgpack.packb([seed, earlier])))


def carry_tools(carried: pb.Tools, tools: Tools) -> None:
    """Write the resolved defaults into `carried`, so that a replica with other defaults resumes the same way."""
    carried.choice = carried.choice or pb.TOOL_CHOICE_AUTO
    carried.parallel, carried.enforce = tools.parallel, tools.enforce
    carried.syntax, carried.id_seed = tools.syntax, tools.id_seed
    digest_descriptions(carried)


def digest_descriptions(tools: pb.Tools) -> None:
    """Replace each description by its hash. The prompt already has the text, and a resume only compares them."""
    for tool in tools.definitions:
        tool.description = tool.description and _digest(tool.description.encode())


def _digest(data: bytes) -> str:
    """Replicas of different releases must agree on this, so it can never change."""
    return hashlib.sha256(data).hexdigest()[:16]
