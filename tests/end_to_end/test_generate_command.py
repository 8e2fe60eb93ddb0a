"""`stopline generate`, as a shell and a person at a terminal see it."""

import json
import os
import shlex
import signal
import socket
import subprocess

import pytest
import trustme

from tests.end_to_end.calls import AS_PERSON, BREAKS, COUNT, ENDLESS, ESCAPES, SPLITS_A_CHARACTER, THINKS, WRITES_JSON
from tests.running import PATIENCE, STOPLINE, eventually, serving


@pytest.fixture
def environment(talker):
    return os.environ | {"STOPLINE_SERVER": talker.address}


@pytest.fixture
def run(environment, tmp_path):
    def run(*words, stdin=b"", **variables):
        command, env = [STOPLINE, "generate", *map(str, words)], environment | variables
        done = subprocess.run(command, input=stdin, capture_output=True, env=env, cwd=tmp_path, timeout=PATIENCE)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


@pytest.fixture
def piped(environment):
    command = [STOPLINE, "generate", "--raw", ENDLESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        assert process.stdout.read(4) == b"Tick"
        yield process
        process.kill()


def test_the_answer_alone_goes_to_standard_output(run):
    status, answer, notes = run("Count to ten", "--stop", "five")
    assert (status, answer) == (0, "One, two, three, four, ")
    assert notes.strip() == "[STOP_STRING: stop string 'five'; 5 tokens]"


def test_a_truncated_answer_is_marked_and_exits_with_3(run):
    status, answer, notes = run("Count", "--max-tokens", 2, "--stop", ".")
    assert (status, answer) == (3, "One, two")
    assert "TRUNCATED by MAX_TOKENS" in notes
    assert "warning: the stop string '.'" in notes


def test_fail_on_truncation_shows_the_servers_status(run):
    status, answer, notes = run("Count", "--max-tokens", 2, "--fail-on-truncation")
    assert (status, answer) == (3, "One, two")
    assert "OUT_OF_RANGE" in notes


def test_a_refusal_or_a_fault_exits_with_1(run):
    status, _, notes = run("Count", "--top-p", 2)
    assert (status, notes.startswith("error: INVALID_ARGUMENT: sampling.top_p")) == (1, True)
    status, _, notes = run("--raw", BREAKS)
    assert (status, "error: INTERNAL" in notes) == (1, True)


def test_a_missing_server_is_one_line(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, notes = run("Count", "--server", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (status, notes.count("\n")) == (1, 1)
    assert "stopline serve" in notes


def test_a_secured_server_is_reached_with_tls_and_a_token(run, chain_folder, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    (tmp_path / "tokens").write_text("me made-up-token\n")
    own = ("--tls-cert", tmp_path / "own", "--tls-key", tmp_path / "own")
    with serving(chain_folder, *own, "--tls-client-ca", tmp_path / "ca", "--token-file", tmp_path / "tokens") as server:
        plain, secured = ("Count", "--server", server.address), ("--tls-ca", "ca", *own)
        assert "the --tls flags" in run(*plain)[2]
        assert "set STOPLINE_TOKEN" in run(*plain, *secured)[2]
        assert run(*plain, *secured, STOPLINE_TOKEN="made-up-token\n")[:2] == (0, COUNT)


def test_a_timeout_keeps_the_text(run):
    def ends_in_time():
        status, answer, notes = run("--raw", ENDLESS, "--timeout", 1)
        return (status, answer[:4], "TRUNCATED by TIME" in notes) == (3, "Tick", True)

    eventually(ends_in_time, "a Finish")


def test_a_timeout_of_any_length_is_taken(run):
    assert run("Count", "--timeout", "1e30")[:2] == (0, COUNT)


def test_an_end_inside_the_trace_is_no_success(run, talker):
    before = talker.metric("stopline_unanswered_total")
    status, answer, notes = run("--raw", THINKS, "--reasoning", "--reasoning-close", "</never>")
    assert (status, answer, "there is no answer" in notes, "TRUNCATED" in notes) == (3, "", True, False)
    eventually(lambda: talker.metric("stopline_unanswered_total") == before + 1, "the count")


def test_the_trace_goes_to_standard_error(run):
    status, answer, notes = run("--raw", THINKS, "--reasoning-max-tokens", 2, "--stop", " Q:", "--trace-eos")
    assert (status, answer) == (0, "Seven.")
    assert "Let" in notes
    assert "the thinking was cut" in notes
    assert notes.count("probability of ending") == 7


def test_a_schema_file_lands(run, tmp_path):
    (tmp_path / "person.json").write_text(AS_PERSON["json_schema"], encoding="utf-16")
    status, answer, notes = run("--raw", WRITES_JSON, "--json-schema", "person.json", "--max-tokens", 12)
    assert (status, json.loads(answer)["name"]) == (3, "Ada")
    assert "landed on a clean end; first cut at /tags" in notes


def test_json_lines_hold_every_reply_and_standard_input_is_the_prompt(run):
    status, output, _ = run("-", "--system", "Be", "--json", "--logprobs", 2, stdin=b"\xef\xbb\xbfa\r\nb")
    started, *deltas, finish = map(json.loads, output.splitlines())
    assert (status, finish["finish"]["reason"]) == (0, "FINISH_REASON_EOS")
    assert started["started"]["prompt_tokens"] == len("<system>Be") + len("a\nb") + 4
    assert "".join(delta["delta"].get("text", "") for delta in deltas) == COUNT
    assert len(deltas[0]["delta"]["logprobs"][0]["top"]) == 2


def test_a_resume_file_goes_on_and_is_removed_when_spent(run, tmp_path, talker):
    saved = ("--save-resume", "my token")
    first = run("--raw", SPLITS_A_CHARACTER, "--stop", "<end>", "--max-tokens", 2, "--server", talker.address, *saved)
    assert (tmp_path / "my token").stat().st_mode & 0o077 == 0
    advice = shlex.split(first[2].partition("go on with: stopline generate")[2])
    second = run(*advice, "--max-tokens", 3, STOPLINE_SERVER="")
    third = run(*advice)
    assert [part[:2] for part in (first, second, third)] == [(3, "caf"), (3, "é "), (0, "")]
    assert not (tmp_path / "my token").exists()


def test_a_token_from_json_output_resumes(run, tmp_path):
    output = run("Count", "--max-tokens", 2, "--json", "--save-resume", "unused")[1]
    (tmp_path / "token").write_text(json.loads(output.splitlines()[-1])["finish"]["resume_token"] + "\r\n")
    assert run("--resume", "token")[:2] == (0, COUNT.removeprefix("One, two"))


def test_a_resume_file_that_cannot_be_written_is_an_error(run):
    status, _, notes = run("Count", "--max-tokens", 2, "--save-resume", "/dev/full")
    assert (status, "cannot write /dev/full" in notes) == (1, True)


def test_a_pipe_gets_the_exact_text_as_utf_8_in_any_locale(run):
    assert run("--raw", ESCAPES, PYTHONIOENCODING="latin-1")[:2] == (0, "\x1b[2J終")


def test_a_closed_pipe_ends_the_command_quietly_and_frees_the_request(piped, talker):
    piped.stdout.close()
    assert (piped.stderr.read(), piped.wait(PATIENCE)) == (b"", 1)
    talker.wait_until_idle()


def test_ctrl_c_cancels_and_says_so(piped):
    piped.send_signal(signal.SIGINT)
    assert b"TRUNCATED by CANCELLED" in piped.communicate(timeout=PATIENCE)[1]
    assert piped.returncode == 3


@pytest.mark.parametrize(
    ("keys", "ending", "status"),
    [
        ("wrap\n", "CANCELLED: cancelled; landed", 3),
        ("budget 1\n", "TRUNCATED by MAX_TOKENS", 3),
        ("stop \\n\nstop Tack tuck\n", "stop string 'Tack tuck'", 0),
        ("\x03", "TRUNCATED by CANCELLED", 3),
    ],
)
def test_lines_typed_at_a_terminal_steer(at_terminal, talker, keys, ending, status):
    screen = (
        at_terminal(talker, "generate", "--raw", ENDLESS).wait_for("Tick").type("what\n").wait_for("to steer, type")
    )
    assert screen.type(keys).wait_for(ending).process.wait(PATIENCE) == status


def test_a_models_text_cannot_drive_the_terminal(at_terminal, talker):
    screen = at_terminal(talker, "generate", "--raw", ESCAPES, "--max-tokens", "2").wait_for("tokens]")
    assert "\\x1b[2J終" in screen.text
    assert "\x1b[1;33m[TRUNCATED" in screen.text
    plain = at_terminal(talker, "generate", "--raw", ESCAPES, NO_COLOR="1", PYTHONIOENCODING="ascii").wait_for(
        "tokens]"
    )
    assert "\x1b" not in plain.text
    assert "\\u7d42" in plain.text
