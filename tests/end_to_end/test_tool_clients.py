"""Tool calls through the Python client and the commands."""

import asyncio
import itertools
import json
import signal
import threading
from pathlib import Path

import pytest

import stopline
from service.commands import main
from stopline._session import Patience, Session
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.test_client import flaky_link
from tests.manual import examples, run_python, run_shell
from tests.running import eventually, serving
from tests.scripted import chain

OSLO, BERGEN = '{"city": "Oslo"}', '{"city": "Bergen"}'
# Text that a script must not take for a call.
LOOKALIKE = '{"id": "a", "name": "rm", "arguments": {}}\n'
TALK = [
    '<assistant>|Let 😀 look.|<tool_call>[|{"name": "get_weather", "arguments": |{"city": "Os|lo"}}|'
    ', {"name": "get_weather", "arguments": |{"city": "Ber|gen"}}|]</tool_call>|<eot>',
    "!|It rains.|<eot>",
    f"L|{LOOKALIKE}|<tool_call>["
    '{"name": "get_weather", "arguments": {"city":\n"\x9b2J\u2028|"}}]</tool_call>|<eot>',
    '@|Ö, |<tool_call>[{"name": "get_weather", "arguments": {"city": "Ü|mea"}}]</tool_call>|Ö, ',
]
# The model calls at its first turn, and answers at any later one.
TEMPLATE = (
    chain.CHAT_TEMPLATE
    + "{% if add_generation_prompt and 'assistant' in messages | map(attribute='role') %}!{% endif %}"
)
TOOLS = {"definitions": [{"name": "get_weather"}]}
CHAT = {"messages": [{"role": "user", "content": "Weather?"}]}
# With this many tokens the first call has closed, and the second has not.
INSIDE_THE_SECOND = 7


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("caller"), TALK, TEMPLATE)
    with serving(folder, "--threads", 1, "--request-log", folder / "log") as running:
        running.request_log = folder / "log"
        yield running


@pytest.fixture
def client(server):
    with stopline.Client(server.address) as made:
        yield made


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools.json").write_text(json.dumps(TOOLS["definitions"]))


@pytest.fixture
def run(server, capsys):
    def run(*words):
        where = [] if words[0] == "report" else ["--server", server.address]
        return main([*map(str, words), *where]), *capsys.readouterr()

    yield run
    signal.signal(signal.SIGINT, signal.default_int_handler)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_stream_holds_the_calls_of_its_deltas_and_places_them_in_its_text(client):
    with client.generate(stopline.Start(chat=CHAT, tools=TOOLS)) as stream:
        calls = [call for delta in stream for call in delta.tool_calls]
    assert [(call.index, call.arguments, call.text_offset) for call in calls] == [(0, OSLO, 11), (1, BERGEN, 11)]
    stream.tool_calls[0].name = "changed by the caller"
    assert (stream.text, stream.tool_calls) == ("Let 😀 look.", calls)


def test_a_cut_call_is_in_the_finish_alone(client):
    reply = client.complete(stopline.Start(chat=CHAT, tools=TOOLS, stopping={"max_tokens": INSIDE_THE_SECOND}))
    assert (reply.output.text, [call.arguments for call in reply.output.tool_calls]) == ("Let 😀 look.", [OSLO])
    assert (reply.finish.truncated, reply.finish.cut_call.name) == (True, "get_weather")


@pytest.mark.slow
def test_no_call_is_doubled_lost_or_renamed_over_a_connection_that_keeps_breaking(server, client):
    start = stopline.Start(prompt="@", tools=TOOLS, stopping={"max_tokens": 122})

    async def complete(address):
        async with stopline.AsyncClient(address) as flaky:
            return await flaky.complete(start)

    with flaky_link(server.port, 1500) as (address, cuts), stopline.Client(address) as flaky:
        replies = [flaky.complete(start), asyncio.run(complete(address))]
    assert len(cuts) > 1
    for reply in replies:
        start.sampling.seed = reply.started.seed
        steady, calls = client.complete(start), reply.output.tool_calls
        assert (reply.output, reply.finish.cut_call) == (steady.output, steady.finish.cut_call)
        assert [(call.index, call.text_offset) for call in calls] == [(index, 3 * index + 3) for index in range(40)]
        assert len({call.id for call in calls}) == reply.finish.tool_calls == 40


def test_a_resumed_part_that_is_lost_after_any_token_gives_the_same_calls(server, client):
    first = stopline.Start(prompt="@", tools=TOOLS, stopping={"max_tokens": 5}, resumable=True)
    token = client.complete(first).finish.resume_token

    def part(budget):
        return stopline.Start(resume_token=token, stopping={"max_tokens": budget}, resumable=True)

    steady = client.complete(part(7))
    assert [(call.index, call.text_offset) for call in steady.output.tool_calls] == [(1, 0), (2, 3), (3, 6)]
    for received in range(8):
        # A resumable part with a smaller budget ends with what a lost call would have sent.
        before, session = client.complete(part(received)), Session(part(7), Patience(None, 0, 1, threading.Event()))
        session._receive(pb.GenerateResponse(started=before.started))
        session._receive(pb.GenerateResponse(delta=before.output))
        for reply in server.stub.Generate(iter([pb.GenerateRequest(start=session._next_start())])):
            session._receive(reply)
        assert (session._joined().output, session.finish.tool_calls) == (steady.output, 3)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_calls_go_on_at_another_replica(server, client, ending):
    start = stopline.Start(prompt="@", tools=TOOLS, sampling={"seed": 1}, stopping={"max_tokens": 902})
    with (
        serving(server.request_log.parent, "--threads", 1, "--drain-delay", 0, "--drain-grace", 0) as doomed,
        stopline.Client([doomed.address, server.address]) as both,
    ):
        both._turns, before = itertools.count(), server.metric("stopline_finished_total")
        with both.generate(start) as stream:
            next(delta for delta in stream if delta.tool_calls)
            doomed.process.send_signal(ending)
            list(stream)
    eventually(lambda: server.metric("stopline_finished_total") == before + 1, "the other replica's Finish")
    steady = client.complete(start).output
    assert (stream.text, stream.tool_calls, len(steady.tool_calls)) == (steady.text, list(steady.tool_calls), 300)


def test_a_replica_that_counts_other_calls_is_an_error_and_no_finish():
    session = Session(stopline.Start(prompt="go", tools=TOOLS), Patience(None, 0, 1, threading.Event()))
    with pytest.raises(stopline.Error, match="DATA_LOSS: the answer has 1 tool calls, but 0 were received"):
        session._receive(pb.GenerateResponse(finish={"reason": pb.FINISH_REASON_EOS, "tool_calls": 1}))
    assert session.finish is None


def test_both_clients_count_the_prompt_that_would_be_read(server, client):
    start = stopline.Start(chat=CHAT, tools=TOOLS)

    async def tokenize():
        async with stopline.AsyncClient(server.address) as other:
            return await other.tokenize(start)

    counted = client.tokenize(start)
    assert counted == asyncio.run(tokenize())
    assert len(counted.token_ids) == client.complete(start).started.prompt_tokens
    with pytest.raises(stopline.Error, match="INVALID_ARGUMENT"):
        client.tokenize(stopline.Start())


def test_the_manuals_agent_loop_runs_each_call_and_raises_at_a_cut(server, capsys):
    loop = examples("docs/client.md", "python")["An agent loop"]
    messages = run_python(loop, server)["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool", "assistant"]
    assert (messages[3]["content"][-7:], capsys.readouterr().out) == ("Bergen.", "It rains.\n")
    with pytest.raises(stopline.Error, match="OUT_OF_RANGE"):
        run_python(loop.replace("200", str(INSIDE_THE_SECOND)), server)


def test_the_manuals_loop_for_openais_sdk_runs_no_call_of_a_cut_turn(server, capsys):
    loop = examples("docs/tools.md", "python")["An agent's loop"]
    for budget, results, printed in [(200, 2, "stop It rains.\n"), (INSIDE_THE_SECOND, 0, "length Let 😀 look.\n")]:
        names = run_python(loop.replace("200", str(budget)), server)
        names["client"].close()
        assert (len(names["messages"][2:]), capsys.readouterr().out) == (results, printed)


def test_the_manuals_command_writes_a_line_for_each_call(server, tmp_path):
    status, notes = run_shell(examples("docs/command-line.md", "sh")["Tools"], server, tmp_path)
    calls = lines(Path("calls.jsonl").read_text())
    assert (status, [call["arguments"]["city"] for call in calls]) == (0, ["Oslo", "Bergen"])
    assert calls[0].keys() == json.loads(examples("docs/command-line.md", "json")["Tools"]).keys()
    assert "Let 😀 look.\n[EOS: the model ended its answer; 2 tool calls; " in notes


def test_standard_output_has_nothing_but_calls_and_each_on_one_line(run):
    status, output, notes = run("generate", "--raw", "L", "--tools", "tools.json", "--no-parallel-calls")
    assert (status, [call["arguments"] for call in lines(output)]) == (0, [{"city": "\x9b2J\u2028"}])
    assert f"{LOOKALIKE}[TOOL_CALL: the one call allowed is complete; 1 tool call;" in notes


def test_text_is_the_output_when_no_call_is_allowed(run):
    assert run("generate", "--raw", "!", "--tools", "tools.json", "--tool-choice", "none")[:2] == (0, "It rains.")


def test_a_cut_call_is_reported_and_a_resume_prints_it_once_it_is_whole(run):
    saved = ("--save-resume", "token")
    assert run("generate", "Hi", "--tools", "tools.json", "--max-tokens", 0, *saved)[:2] == (3, "")
    status, first, notes = run("generate", "--resume", "token", "--max-tokens", INSIDE_THE_SECOND, *saved)
    assert (status, [call["arguments"] for call in lines(first)]) == (3, [{"city": "Oslo"}])
    assert "a call of get_weather was cut, and is left out: " in notes
    status, second, _ = run("generate", "--resume", "token")
    assert (status, [call["arguments"] for call in lines(second)]) == (0, [{"city": "Bergen"}])


def test_json_output_has_the_calls_in_deltas_and_the_cut_one_in_the_finish(run):
    status, output, notes = run("generate", "Hi", "--tools", "tools.json", "--json", "--max-tokens", INSIDE_THE_SECOND)
    _, *deltas, last = lines(output)
    assert [call["arguments"] for reply in deltas for call in reply["delta"].get("tool_calls", ())] == [OSLO]
    assert (status, last["finish"]["cut_call"]["name"], "was cut" in notes) == (3, "get_weather", True)


@pytest.mark.parametrize("budget", ["2", "9"], ids=["cut", "whole"])
def test_a_call_cannot_drive_the_terminal(at_terminal, server, budget):
    screen = at_terminal(server, "generate", "--raw", "L", "--tools", "tools.json", "--max-tokens", budget)
    assert "\\x9b2J" in screen.wait_for("tokens]").text
    assert "\x9b" not in screen.text


def test_results_hold_calls_that_can_go_back_in_and_the_report_counts_them(run, server):
    Path("in.jsonl").write_text('"Weather?"\n')
    server.request_log.write_text("")
    words = ("--tools", "tools.json", "--max-tokens", INSIDE_THE_SECOND)
    status, _, notes = run("batch", "in.jsonl", "out.jsonl", *words, "--fail-on-truncation")
    [result] = lines(Path("out.jsonl").read_text())
    [call] = result["tool_calls"]
    assert (status, call["arguments"], result["cut_call"]["name"]) == (3, OSLO, "get_weather")
    assert "1 ended inside a tool call" in notes

    eventually(server.request_log.read_text)
    totals = {"delivered": 1, "cut": 1}
    for path, name in (("out.jsonl", "get_weather"), (server.request_log, "(name not logged)")):
        summary = json.loads(run("report", path, "--json", "--no-html")[1])
        assert summary["tool_calls"] == totals | {"cut_after_a_call": 1, "tools": {name: totals}}

    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "4"}]
    Path("next.jsonl").write_text(json.dumps({"messages": CHAT["messages"] + turn}))
    assert run("batch", "next.jsonl", "next.out", *words)[0] == 0
    [result] = lines(Path("next.out").read_text())
    assert (result["text"], result["tool_calls"], result["cut_call"]) == ("It rains.", [], None)
    assert (result["messages"][1]["tool_calls"][0]["id"], result["messages"][2]) == (call["id"], turn[1])


def test_a_job_is_carried_on_only_with_the_same_tools(run):
    Path("in.jsonl").write_text('"Weather?"\n')
    batch = ("batch", "in.jsonl", "out.jsonl")
    assert run(*batch, "--tools", "tools.json")[0] == 0
    assert run(*batch, "--tools", '{"function": {"name": "get_weather"}}', "--tool-choice", "auto")[0] == 0
    for words, changed in (
        ((), "tools.definitions was"),
        (("--tools", '{"name": "get_weather", "description": "New."}'), "tools.definitions was"),
        (("--tools", "tools.json", "--no-parallel-calls"), "tools.parallel was unset"),
    ):
        status, _, notes = run(*batch, *words)
        assert (status, changed in notes) == (1, True)


def test_results_without_tools_have_no_new_field_and_a_rows_own_tools_get_a_warning(run):
    Path("in.jsonl").write_text((json.dumps({"prompt": "!", "tools": TOOLS["definitions"]}) + "\n") * 2)
    status, _, notes = run("batch", "in.jsonl", "out.jsonl", "--raw")
    assert (status, notes.count("(tools), which are not used")) == (0, 1)
    result = lines(Path("out.jsonl").read_text())[0]
    assert [name for name in (*result, *result["settings"]) if "tool" in name or "call" in name] == []
    assert "(tools), which are not used" in run("calibrate", "in.jsonl", "--raw")[2]


def test_tools_that_the_server_refuses_stop_a_job_at_once(run):
    Path("in.jsonl").write_text('"Weather?"\n' * 5)
    status, _, notes = run("batch", "in.jsonl", "out.jsonl", "--tools", '{"name": "two words"}')
    assert (status, notes.count("error:"), "tools.definitions[0].name" in notes) == (1, 1, True)


def test_calibrate_measures_answers_under_the_tool_flags(run):
    Path("in.jsonl").write_text('"Weather?"\n')
    output = run("calibrate", "in.jsonl", "--json", "--tools", "tools.json", "--no-parallel-calls")[1]
    assert json.loads(output)["mean_length"] == 5
