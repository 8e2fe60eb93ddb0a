import argparse
import codecs
import gzip
import json

import pytest

from service.commands.batch.results import digest
from service.commands.prompts import BadInput, add_prompt_flags, read_prompts
from service.commands.prompts.starts import set_input
from stopline.v1 import generation_pb2 as pb

CSV = 'id,prompt,score\na,"Hello, café",1\nb,"Two\n""lines""",0\n'
JSONL = '{"id": "a", "prompt": "Hello, café", "score": "1"}\n{"id": "b", "prompt": "Two\\n\\"lines\\"", "score": "0"}\n'
ROWS = [("a", "Hello, café", {"score": "1"}), ("b", 'Two\n"lines"', {"score": "0"})]
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text + "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "upper case": lambda text: text.replace("prompt", "Prompt").replace("id", "ID").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
}


def flags_of(*words):
    parser = argparse.ArgumentParser()
    add_prompt_flags(parser)
    return parser.parse_args(words)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, *words):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_prompts(name, flags_of(*words)))

    return read


def said(prompts):
    return [(prompt.id, prompt.text, prompt.extra) for prompt in prompts]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(("name", "clean"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a", CSV), ("a.txt", JSONL)])
def test_a_file_reads_the_same_however_it_was_saved(read, name, clean, save):
    assert said(read(name, save(clean))) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "sep=;\n", "My prompts,,\nExported today\n,,\n"])
def test_a_table_is_found_under_its_title_with_any_delimiter(read, delimiter, above):
    table = (above + CSV + ",,\n").replace(",", delimiter).replace(f"Hello{delimiter}", "Hello,")
    assert said(read("a.csv", table)) == ROWS


@pytest.mark.parametrize(("kind", "clean"), [("csv", CSV), ("jsonl", JSONL)])
def test_a_markdown_fence_is_no_row(read, kind, clean):
    assert said(read(f"a.{kind}", f"```{kind}\n{clean}```\n")) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_joined_with_cat_read_as_one(read, encoding):
    assert said(read("a.jsonl", JSONL.encode(encoding) * 2)) == ROWS * 2


def test_plain_text_has_a_prompt_on_each_line(read):
    prompts = read("a.txt", 'One, "two"\r\n\r\n{three}\r\n')
    assert [(p.line, p.id, p.text) for p in prompts] == [(1, "1", 'One, "two"'), (3, "2", "{three}")]


def test_a_comma_in_a_lone_column_is_part_of_the_prompt(read):
    assert [p.text for p in read("a.csv", 'prompt\nOne, two\n"Three, four"\n')] == ["One, two", "Three, four"]


def test_a_named_column_is_taken_over_the_usual_one(read):
    assert said(read("a.csv", "text,Ask\nx,y\n", "--column", "ask")) == [("1", "y", {"text": "x"})]


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("a.csv", b'2,"never closed', "quotes do not pair up"),
        ("a.csv", b"2,one, two", "3 cells"),
        ("a.csv", b"2,", "prompt is empty"),
        ("a.csv", b"2,caf\xe9", "UTF-8"),
        ("a.jsonl", b'{"prompt": "cut', "not JSON"),
        ("a.jsonl", b'{"promt": "x"}', "--column"),
        ("a.jsonl", b'{"prompt": 7}', "must be text"),
        ("a.jsonl", b'{"prompt": "\\ud800"}', "UTF-8"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "a role and a content"),
        ("a.jsonl", b'{"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}', "a name and arguments"),
        ("a.jsonl", b'{"messages": [{"role": "assistant", "tool_calls": "f()"}]}', "must be a list"),
        ("a.jsonl", b'{"messages": [{"role": "tool", "content": "", "tool_call_id": 1}]}', "must be text"),
        ("a.jsonl", b"7", "must be an object"),
        pytest.param("a.jsonl", b"[" * 1_000_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_costs_no_other(read, name, row, cause):
    layout = b'id,prompt\n1,a\n%s\n3,"b"\n' if name == "a.csv" else b'\n{"prompt": "a"}\n%s\n"b"\n'
    first, bad, last = read(name, layout % row)
    assert (first.text, last.text, last.id) == ("a", "b", "3")
    assert isinstance(bad, BadInput)
    assert str(bad).startswith(f"{name}:3: ")
    assert cause in str(bad)


def test_a_deep_row_is_read_or_named_wherever_pythons_limit_lies(read):
    depths = [10, *range(5000, 100_000, 5000), 200_000]
    rows = ('{"prompt": "a", "more": ' + '{"a":' * depth + "1" + "}" * (depth + 1) for depth in depths)
    found = read("a.jsonl", "\n".join(rows).encode())
    assert [isinstance(row, BadInput) for row in (found[0], found[-1])] == [False, True]
    assert len(found) == len(depths)
    assert all("nested too deeply" in str(row) for row in found if isinstance(row, BadInput))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "\n\n", "is empty"),
        ("a.csv", "id,prompt\n", "no prompts"),
        ("a.csv", "id,ask\n1,x\n", "--column"),
        ("a.csv", "kind,ask\ncode,x\ntext,y\ncode,z\n", "the header or a row"),
        ("a.csv", "prompt,Prompt\nx,y\n", "two columns"),
        ("a.json", '[\n{"prompt": "x"}\n]', "one JSON document"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.gz", gzip.compress(b"x", mtime=0), "compressed"),
        ("a.txt", "Hello".encode("utf-16")[:-1], "not valid UTF-16"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_cause(read, name, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    ("row", "words", "has_template", "sent"),
    [
        ('"Hi"', [], True, [("user", "Hi")]),
        ('"Hi"', [], False, "Hi"),
        ('"Hi"', ["--raw"], True, "Hi"),
        ('"Hi"', ["--system", "S"], True, [("system", "S"), ("user", "Hi")]),
        ('{"prompt": "Hi", "system": "Own"}', ["--system", "S"], True, [("system", "Own"), ("user", "Hi")]),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', [], True, [("user", "Hi")]),
    ],
)
def test_a_prompt_is_sent_as_a_chat_where_it_can_be(read, row, words, has_template, sent):
    start = pb.Start()
    set_input(start, read("a.jsonl", row, *words)[0], flags_of(*words), has_template)
    assert (start.prompt or [(message.role, message.content) for message in start.chat.messages]) == sent


def history(call):
    messages = [
        {"role": "user", "content": "Hi", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
    ]
    return json.dumps({"messages": messages})


@pytest.mark.parametrize(
    "call",
    [
        {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"to": "é"}'}},
        {"id": "a", "function": {"name": "add", "arguments": {"to": "é"}}},
        {"id": "a", "name": "add", "arguments": '{"to": "é"}', "text_offset": 0},
    ],
)
def test_a_chat_keeps_its_calls_and_their_results(read, call):
    start = pb.Start()
    set_input(start, read("a.jsonl", history(call))[0], flags_of(), True)
    assert start.chat.messages[1:] == [
        pb.ChatMessage(role="assistant", tool_calls=[{"id": "a", "name": "add", "arguments": '{"to": "é"}'}]),
        pb.ChatMessage(role="tool", content="3", tool_call_id="a"),
    ]


def test_a_rows_digest_covers_its_calls_and_is_the_first_releases_without_them(read):
    rows = [history({"id": "a", "name": name, "arguments": "{}"}) for name in ("add", "subtract")]
    assert len({digest(read("a.jsonl", row)[0]) for row in rows}) == 2
    chat = '{"system": "S", "messages": [{"content": "Hi", "role": "user", "tool_calls": []}]}'
    assert digest(read("a.jsonl", chat)[0]) == 0x2A0D0495C074B2C4
