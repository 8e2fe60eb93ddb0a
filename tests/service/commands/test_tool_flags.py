"""The tool flags, and the files of tools that people have."""

import json
import shlex

import pytest

from service.commands import main
from service.commands.tool_flags import tools_from
from stopline.v1 import generation_pb2 as pb
from tests.service.commands.test_generate_flags import parse

SCHEMA = {"type": "object", "properties": {"café": {"type": "string"}, "a": {}}}
ABOUT = {"name": "wx", "description": "The weather."}
TOOL = pb.Tool(**ABOUT, parameters=json.dumps(SCHEMA, ensure_ascii=False))
FLAT = ABOUT | {"parameters": SCHEMA}
MCP = ABOUT | {"title": "Weather", "inputSchema": SCHEMA, "outputSchema": {}, "annotations": {"readOnlyHint": True}}
FORMS = {
    "chat": [{"type": "function", "function": FLAT}],
    "a chat's request": {"model": "m", "tools": [{"type": "function", "function": FLAT}]},
    "functions": {"functions": [FLAT]},
    "responses": [{"type": "function", **FLAT, "strict": None}],
    "anthropic": [ABOUT | {"type": "custom", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    "mcp": {"tools": [MCP], "nextCursor": None},
    "mcp in its envelope": {"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP]}},
    "one tool": FLAT,
    "the proto's": [ABOUT | {"parameters": TOOL.parameters}],
}
BAD_FILES = {
    " ": "it is empty",
    "```json\n[]\n```": "take out the Markdown fence",
    "[\n  // mine\n]": "line 2, column 3: take out the comment",
    '[{"name": "a"},\n]': "trailing comma",
    '{"name": "a"}\n{"name": "b"}': "line 2, column 1: put the tools in one list",
    "[]": "holds no tools",
    '{"type": "object"}': "holds no tools",
    '["wx"]': "tool 1 is not an object",
    '[{"name": "a"}, {"type": "web_search"}]': "tool 2 has the type 'web_search'",
    '[{"type": "custom", "name": "a"}]': "tool 1 has the type 'custom'",
    '[{"name": "a", "paramters": {}}]': "the field 'paramters'",
    '[{"name": "a", "": 1}]': "the field ''",
    '[{"description": "a"}]': "needs a name",
    '[{"name": "a", "strict": "yes"}]': "strict true or false",
    '[{"name": "a", "parameters": []}]': "one schema object",
    '[{"name": "a", "parameters": {}, "inputSchema": {}}]': "one schema object",
    '[{"name": "\\ud800"}]': "half a character",
    '{"tools": [{"name": "a"}], "nextCursor": "2"}': "one page of a longer list",
    '{"tools": [{"name": "a"}], "tool_choice": "required"}': "pass --tool-choice",
    "[" * 1_000_000: "nested too deeply",
}
EFFECTS = {
    "--tool-choice auto --parallel-calls": {},
    "--tool-choice required": {"choice": "TOOL_CHOICE_REQUIRED"},
    "--tool-choice none": {"choice": "TOOL_CHOICE_NONE"},
    "--tool-choice wx": {"choice": "TOOL_CHOICE_REQUIRED", "only": ["wx"]},
    "--no-parallel-calls": {"parallel": False},
    "--enforce-tools": {"enforce": True},
    "--no-enforce-tools": {"enforce": False},
    "--tool-syntax hermes": {"syntax": "hermes"},
}
MISTAKES = {
    "generate hi --tool-choice required": "--tool-choice needs --tools",
    "generate hi --no-enforce-tools": "--no-enforce-tools needs --tools",
    "generate hi --tools absent.json": "cannot read absent.json",
    "generate hi --tools tools.json --tool-choice any": "'any': use auto, required, none, or one of 'wx'",
    "batch in out --no-parallel-calls": "--no-parallel-calls needs --tools",
    "calibrate in --tool-syntax hermes": "--tool-syntax needs --tools",
    "calibrate in --tools tools.json --target-length 5": "cannot end a call",
    "chat --tools tools.json": "unrecognized arguments: --tools",
}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "tools.json").write_text(json.dumps([FLAT]))
    return path


def tools_of(*words):
    return pb.Tools(**tools_from(parse(["hi", "--tools", *words])))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tool(form):
    assert tools_of(json.dumps(FORMS[form])) == pb.Tools(definitions=[TOOL])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(file, encoding):
    file.write_text(json.dumps([FLAT], indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert tools_of(file.name) == pb.Tools(definitions=[TOOL])


def test_strict_is_kept_and_a_schema_may_be_left_out():
    assert tools_of('{"function": {"name": "a", "strict": true}}').definitions == [pb.Tool(name="a", strict=True)]


@pytest.mark.parametrize("flags", EFFECTS)
def test_a_flag_sets_its_field(file, flags):
    assert tools_of(file.name, *flags.split()) == pb.Tools(definitions=[TOOL], **EFFECTS[flags])


@pytest.mark.parametrize("text", BAD_FILES, ids=lambda text: text[:50])
def test_a_bad_file_is_refused_with_its_cause(file, text, capsys):
    file.write_text(text)
    with pytest.raises(SystemExit, match="2"):
        tools_of(file.name)
    said = capsys.readouterr().err.splitlines()[-1]
    assert "--tools: tools.json: " in said
    assert BAD_FILES[text] in said


@pytest.mark.parametrize("command", MISTAKES)
def test_no_command_ignores_a_tool_flag(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(shlex.split(command))
    assert MISTAKES[command] in capsys.readouterr().err
