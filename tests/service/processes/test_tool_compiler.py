"""Tools are compiled together, cached one by one, and loosened or refused where they cost too much."""

import json

import pytest
import trio

from service.processes import tool_compiler
from service.processes import workers as pool
from stopping import InvalidRequest, Rules, Tool, Tools
from stopping.tools import schemas


def tool(name, strict=False, description="", **value):
    schema = {"type": "object", "properties": {name: value or {"type": "integer"}}, "required": [name]}
    return Tool(name, json.dumps(schema), strict=strict, description=description)


def rules(*tools, choice="required"):
    return Rules(tools=Tools(tools, choice=choice, syntax="hermes"))


def costly(strict=False):
    return tool("costly", strict, type="string", pattern="^(a|b)*a(a|b){13}$", maxLength=60)


@pytest.fixture
def trips(monkeypatch):
    """How many jobs each trip to a worker has had."""
    counts, framed = [], pool._framed
    monkeypatch.setattr(pool, "_framed", lambda data: counts.append(len(pool.pickle.loads(data)[0])) or framed(data))
    return counts


async def test_a_set_takes_one_trip_and_later_turns_pay_only_for_what_is_new(compiler, trips):
    a, b, c = map(tool, "abc")
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(compiler.compile, rules(a, b))
    first = await compiler.compile(rules(a, b))
    more = await compiler.compile(rules(c, b, tool("a", description="Now it has one.")))
    assert (more.tools[0].name, id(more.tools[1]), id(more.tools[2])) == ("c", *map(id, first.tools[::-1]))
    assert trips == [2, 1]
    assert (await compiler.compile(rules(a, choice="auto"))).tools[0] is not first.tools[0]
    assert (await compiler.compile(rules(tool("a", type="string")))).tools[0] is not first.tools[0]

    broken = tool("broken", strict=True, type="string", pattern=r"(a)\1")
    for index in (2, 0, 1):
        tools = [a, b]
        tools.insert(index, broken)
        with pytest.raises(InvalidRequest) as caught:
            await compiler.compile(rules(*tools))
        with pytest.raises(InvalidRequest) as directly:
            schemas.compile_tools(rules(*tools).tools)
        assert (caught.value.field, str(caught.value)) == (
            f"tools.definitions[{index}].parameters",
            str(directly.value),
        )
    assert trips == [2, 1, 1, 1, 1]


@pytest.mark.slow
async def test_a_costly_tool_is_loosened_alone_unless_it_is_strict(compiler, trips, monkeypatch):
    monkeypatch.setattr(pool, "CPU_SECONDS", 0.2)
    asked = rules(tool("a"), costly(), tool("b"))
    for _ in range(2):
        assert [bool(compiled.warnings) for compiled in (await compiler.compile(asked)).tools] == [False, True, False]
    assert trips == [3, 1]
    # Even one that is not enforced is read for its arguments' types.
    wide = Tool("wide", json.dumps({"properties": {str(number): {} for number in range(15_000)}}))
    assert (await compiler.compile(rules(wide, choice="auto"))).tools[0].name == "wide"
    assert trips == [3, 1, 1]
    with pytest.raises(InvalidRequest, match="too costly") as caught:
        await compiler.compile(rules(tool("a"), costly(strict=True)))
    assert caught.value.field == "tools.definitions[1].parameters"


@pytest.mark.slow
async def test_when_a_requests_time_is_spent_the_rest_are_loosened_at_every_turn(compiler, trips, monkeypatch):
    monkeypatch.setattr(tool_compiler, "CPU_SECONDS_IN_ALL", 1e-9)
    asked = rules(tool("a"), tool("b", strict=True), tool("c"))
    for _ in range(2):
        assert [bool(compiled.warnings) for compiled in (await compiler.compile(asked)).tools] == [True, False, True]
    with pytest.raises(InvalidRequest, match="with the strict tools before it") as caught:
        await compiler.compile(rules(tool("a"), tool("b", strict=True), tool("c", strict=True)))
    assert (caught.value.field, len(trips)) == ("tools.definitions[2].parameters", 1)


@pytest.mark.slow
async def test_128_tools_with_100_kb_of_schemas_are_all_enforced_and_stay_cached(compiler, trips):
    def ordinary(number):
        text = {"type": "string", "description": f"What tool {number} is to work on, in the user's own words."}
        fields = {f"text{number}_{n}": text for n in range(6)}
        fields |= {"mode": {"enum": ["fast", "safe", f"v{number}"]}, "when": {"type": "string", "format": "date"}}
        fields |= {"ids": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": number + 9}}}
        return Tool(f"tool{number}", json.dumps({"type": "object", "properties": fields, "required": ["mode", "ids"]}))

    asked = rules(*map(ordinary, range(128)))
    assert sum(len(tool.parameters) for tool in asked.tools.definitions) > 100_000
    for _ in range(2):
        assert not any(compiled.warnings for compiled in (await compiler.compile(asked)).tools)
    assert trips == [128]


async def test_tools_past_the_limit_on_memory_are_loose_or_refused(compiler, monkeypatch):
    monkeypatch.setattr("service.processes.tool_compiler.MOST_BYTES_IN_ALL", 1)
    loose = await compiler.compile(Rules(tools=Tools([Tool("a"), Tool("b")], enforce=True)))
    assert [bool(tool.enforced) for tool in loose.tools] == [True, False]
    with pytest.raises(InvalidRequest, match=r"definitions\[1\].* MiB"):
        await compiler.compile(Rules(tools=Tools([Tool("a", strict=True), Tool("b", strict=True)])))
