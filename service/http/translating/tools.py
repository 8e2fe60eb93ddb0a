"""A request's tools, and the choice among them. The validator checks names and schemas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from service.http.errors import refuse
from service.http.fields import Fields, json_text
from service.http.translating.translation import Translation
from service.threads import stop_if_abandoned
from stopline.v1 import generation_pb2 as pb
from stopping.tools.definitions import MAX_TOOLS

CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "required": pb.TOOL_CHOICE_REQUIRED, "none": pb.TOOL_CHOICE_NONE}


def listed_tools(given: Fields, key: str = "tools") -> Iterator[Fields]:
    tools, name = given.take(key, list) or [], given.name(key)
    if len(tools) > MAX_TOOLS:
        raise refuse(name, f"has {len(tools)} tools but the limit is {MAX_TOOLS}")
    return (Fields(tool, f"{name}[{index}]") for index, tool in enumerate(tools))


def read_function(given: Fields, into: Translation, schema_key: str = "parameters") -> None:
    """Declare the tool whose `name`, `description`, `strict` and schema are in `given`. Other fields are left there."""
    stop_if_abandoned()
    definitions = into.rules.tools.definitions
    path, schema_name = f"tools.definitions[{len(definitions)}]", given.name(schema_key)
    into.names |= {path: given.name("").removesuffix("."), f"{path}.parameters": schema_name}
    schema = given.take(schema_key, dict)
    definitions.add(
        name=given.need("name", str),
        description=given.take("description", str),
        parameters="" if schema is None else json_text(schema_name, schema),
        strict=given.take("strict", bool),
    )


def choose_tools(
    into: Translation,
    choice: str = "auto",
    only: Mapping[str, str] | None = None,
    parallel: bool | None = None,
    field: str = "tool_choice",
) -> None:
    """Set the tool choice, after the tools are declared. `choice` is a key of `CHOICES`, from the caller's `field`.

    `only` has the names of the tools that may be called, each keyed by the field in which the caller gave it.
    """
    if not into.rules.HasField("tools"):
        if choice == "required" or only:
            raise refuse(field, "asks for a call but no tool is declared: declare one, or leave it out")
        return
    tools = into.rules.tools
    tools.choice = CHOICES[choice]
    into.names |= {"tools.choice": field, "tools.only": field}
    for index, (where, name) in enumerate((only or {}).items()):
        tools.only.append(name)
        into.names[f"tools.only[{index}]"] = where
    if parallel is not None:
        tools.parallel = parallel
