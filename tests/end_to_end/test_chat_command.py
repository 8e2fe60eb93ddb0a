"""`stopline chat`, at a terminal and from a pipe."""

import json
import re
import subprocess

import pytest

from tests.end_to_end.calls import COUNT
from tests.running import PATIENCE, STOPLINE, eventually, serving
from tests.scripted import chain


@pytest.fixture(scope="module")
def rambler(tmp_path_factory):
    """Its answer to any chat never ends."""
    folder = tmp_path_factory.mktemp("rambler")
    chain.build(folder, ["<assistant>|Tick| tock.| Tack| tuck.| Tick| tock."])
    with serving(folder, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(chain_folder, tmp_path_factory):
    """Has a small context, and logs what it is asked."""
    log = tmp_path_factory.mktemp("cramped") / "requests"
    with serving(chain_folder, "--threads", 1, "--max-context", 40, "--request-log", log) as server:
        server.prompt_lengths = lambda: [json.loads(line)["prompt_tokens"] for line in log.read_text().splitlines()]
        yield server


def piped(server, lines, *words):
    command = [STOPLINE, "chat", "--server", server.address, *map(str, words)]
    data = lines.encode() if isinstance(lines, str) else lines
    done = subprocess.run(command, input=data, capture_output=True, timeout=PATIENCE)
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_each_answer_is_followed_by_its_reason(talker):
    status, answers, notes = piped(talker, "Hello\n\nAgain\n/quit\nNever sent\n")
    assert (status, answers) == (0, f"{COUNT}\n" * 2)
    assert notes == "[EOS: the model ended its answer; 7 tokens]\n" * 2


def test_a_cut_answer_is_continued_exactly_and_held_text_is_kept(talker):
    status, answers, notes = piped(talker, "Hi\n/more\n/more\n/more\n", "--max-tokens", 2, "--stop", "two, three, X")
    assert (status, answers) == (0, f"{COUNT}\n")
    assert notes.count("TRUNCATED by MAX_TOKENS") == notes.count("/more continues it") == 3
    assert notes.endswith("[EOS: the model ended its answer; 1 token]\n")


def test_held_text_is_released_when_an_answer_is_not_continued(talker):
    status, answers, notes = piped(talker, "Hi\nAgain\n", "--max-tokens", 2, "--stop", "two, X")
    assert (status, answers, notes.count("'two' is held back")) == (0, "One, two\n" * 2, 2)


@pytest.mark.parametrize("line", ["/mroe", "/undo 2"])
def test_a_script_ends_at_a_command_that_does_not_exist(talker, line):
    assert piped(talker, f"{line}\nHi\n")[:2] == (1, "")


def test_the_http_port_is_told_from_the_grpc_port(talker):
    assert "answers HTTP, not gRPC" in piped(talker, "Hi", "--server", f"127.0.0.1:{talker.http_port}")[2]
    assert "not a URL" in piped(talker, "Hi", "--server", f"http://{talker.address}")[2]


def test_the_history_holds_whole_answers_and_can_be_taken_back(cramped):
    before = len(cramped.prompt_lengths())
    piped(cramped, "a\n/more\nb\n/undo\nbcd\n/new\nx\\\ny\n", "--max-tokens", 2)
    first, _, second, other, fresh = eventually(lambda: (got := cramped.prompt_lengths()[before:])[4:] and got)
    turn = len("One, two, three, four") + 5
    assert (second, other, fresh) == (first + turn, first + turn + 2, first + 2)


def test_a_full_context_releases_held_text_and_says_how_to_go_on(cramped):
    status, answers, notes = piped(cramped, "a" * 35 + "\n/more\nb\nNever sent\n", "--stop", "two, X")
    assert (status, answers) == (1, "One, two\n")
    assert re.search("(?s)TRUNCATED by CONTEXT.*/new makes room.*no cut answer.*error: INVALID_ARGUMENT", notes)


def test_landing_that_was_asked_for_is_not_switched_off(rambler):
    _, answers, notes = piped(rambler, "Hi\n/more\n", "--max-tokens", 5, "--land-within", 3)
    assert (answers[-2:], "landed on a clean end" in notes, "no cut answer" in notes) == (".\n", True, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_as_people_save_it_reads_the_same(talker, encoding):
    assert piped(talker, "/new\r\nHello\r\n/quit\r\nmore".encode(encoding))[:2] == (0, f"{COUNT}\n")


def test_a_private_server_needs_a_chat_template(tmp_path):
    chain.build(tmp_path, template=None)
    done = subprocess.run([STOPLINE, "chat", "--model", tmp_path], input=b"Hi", capture_output=True, timeout=PATIENCE)
    assert (done.returncode, b"no chat template" in done.stderr) == (1, True)


def test_ctrl_c_stops_the_answer_and_not_the_chat(at_terminal, rambler):
    screen = at_terminal(rambler, "chat").wait_for("> ").type("Hello\r").wait_for("Tick")
    screen.type("\x03").wait_for("TRUNCATED by CANCELLED").wait_for("> ")
    screen.type("/more\r").wait_for("Tick").type("\x03").wait_for("TRUNCATED by CANCELLED").wait_for("> ")
    screen.type("/what\r").wait_for("Commands:").wait_for("> ")
    assert screen.type("\x04").process.wait(PATIENCE) == 0
    rambler.wait_until_idle()


def test_at_a_terminal_a_refused_message_is_forgotten_and_pasted_lines_are_one(at_terminal, cramped):
    before = len(cramped.prompt_lengths())
    screen = at_terminal(cramped, "chat").wait_for("> ").type("a" * 50 + "\r").wait_for("error: ").wait_for("> ")
    screen.type("\x1b[200~a\rb\x1b[201~\r").wait_for("[EOS").wait_for("> ")
    assert screen.type("/quit\r").process.wait(PATIENCE) == 0
    assert eventually(lambda: cramped.prompt_lengths()[before:]) == [len("a\nb") + 3]
