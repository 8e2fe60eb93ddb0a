import json
import signal
import subprocess
from pathlib import Path

import pytest

from service.commands import main
from tests.running import STOPLINE, eventually, serving
from tests.scripted import chain

ANSWER = "One, two, three, four, five, six."
IN, OUT, LOG = Path("in.jsonl"), Path("out.jsonl"), "requests.jsonl"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    chain.build(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    # It takes fewer calls than a run makes by default.
    flags = ("--threads", 1, "--max-context", 512, "--max-requests", 8, "--request-log", model / LOG)
    with serving(model, *flags) as server:
        yield server


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(server, capsys):
    def batch(*words):
        status = main(["batch", str(IN), str(OUT), "--server", server.address, "--temperature", "0", *words])
        return status, capsys.readouterr().err

    return batch


def ask(*prompts):
    IN.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))


def results():
    return sorted(map(json.loads, OUT.read_text().splitlines()), key=lambda result: result["row"])


def rows():
    return [result["row"] for result in results()]


def test_a_result_says_how_it_ended_and_carries_its_input(batch):
    ask({"id": "a", "prompt": "Count", "score": 1, "tags": ["x"]})
    status, said = batch("--max-tokens", "20", "--trace-eos", "--progress")
    (result,) = results()
    assert (status, "1/1" in said) == (0, True)
    expected = {
        "id": "a",
        "text": ANSWER,
        "reason": "EOS",
        "truncated": False,
        "completion_tokens": 7,
        "max_tokens": 20,
    }
    assert result.items() >= (expected | {"extra": {"score": 1, "tags": ["x"]}}).items()
    assert "".join(result["pieces"]) == ANSWER
    assert len(result["pieces"]) == len(result["eos_probabilities"]) == 7
    assert result["eos_probabilities"][-1] > 0.5 > result["eos_probabilities"][0]


def test_results_keep_every_field_of_version_1(batch):
    ask("Count")
    batch("--trace-eos")
    stored = json.loads(Path(__file__).with_name("results_v1.jsonl").read_text().splitlines()[0])
    assert results()[0].keys() >= stored.keys()
    # One more, and a file that was begun with the first release could not be carried on.
    ours, theirs = ([name for name in row["settings"] if "sampling." in name] for row in (results()[0], stored))
    assert ours == theirs


def test_a_truncated_result_is_kept_and_fails_the_run_only_if_asked(batch):
    ask("@", "E")
    assert batch("--raw", "--max-tokens", "5", "--fail-on-truncation")[0] == 3
    assert [result["reason"] for result in results()] == ["MAX_TOKENS", "EOS"]
    assert batch("--raw", "--max-tokens", "5")[0] == 0


def test_a_result_with_no_answer_fails_the_run_too_and_again_when_it_is_carried_on(batch):
    ask("?")
    for _ in range(2):
        status, said = batch("--raw", "--reasoning-close", "never", "--fail-on-truncation")
        assert (status, "1 ended while thinking" in said) == (3, True)


def test_a_full_server_slows_a_run_and_loses_no_row(batch):
    ask(*["Count"] * 24)
    assert batch("--seed", "7")[0] == 0
    assert [(result["row"], result["seed"]) for result in results()] == [(row, row + 6) for row in range(1, 25)]


def test_bad_rows_are_named_and_run_alone_once_mended(batch):
    ask("E", {"promt": "E"}, "x" * 600, "N", "E")
    status, said = batch("--raw")
    assert (status, rows()) == (4, [1, 5])
    assert all(f"in.jsonl:{line}: " in said for line in (2, 3, 4))
    before = OUT.read_bytes()
    ask(*["E"] * 6)
    assert (batch("--raw")[0], rows()) == (0, [1, 2, 3, 4, 5, 6])
    assert OUT.read_bytes().startswith(before)


def test_a_run_carries_on_at_another_priority(batch):
    ask("E", {"promt": "E"})
    assert batch("--raw", "--priority", "5")[0] == 4
    ask("E", "E")
    assert (batch("--raw")[0], rows()) == (0, [1, 2])


def test_bad_settings_are_reported_once(batch):
    ask(*["Count"] * 30)
    status, said = batch("--min-tokens", "9", "--max-tokens", "3")
    assert (status, said.count("error:")) == (1, 1)
    assert "min_tokens" in said


@pytest.mark.parametrize(("lost", "left"), [(1, b""), (2, b""), (300, b""), (300, b"\0" * 64)])
def test_a_torn_last_line_is_mended(batch, lost, left):
    ask("a", "b", "c")
    batch()
    OUT.write_bytes(OUT.read_bytes()[:-lost] + left)
    ask("a", "b", "c", "d")
    assert (batch()[0], rows()) == (0, [1, 2, 3, 4])


def test_a_run_survives_ctrl_c_and_sigkill_and_keeps_a_second_run_out(server, batch):
    ask(*["@"] * 60)
    words = ["--raw", "--max-tokens", "150", "--concurrency", "2"]
    command = [STOPLINE, "batch", IN, OUT, "--server", server.address, "--temperature", "0", *words]
    OUT.touch()
    for ending, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        before = OUT.read_bytes()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            eventually(lambda before=before: OUT.stat().st_size > len(before))
            process.send_signal(signal.SIGSTOP)
            second = batch(*words)
            process.send_signal(ending)
            process.send_signal(signal.SIGCONT)
            said = process.communicate()[1]
        assert (process.returncode, second[0]) == (status, 1)
        assert "another run" in second[1]
        assert "Traceback" not in said
        assert OUT.read_bytes().startswith(before)
    assert (batch(*words)[0], rows()) == (0, list(range(1, 61)))
    assert {result["reason"] for result in results()} == {"MAX_TOKENS"}


def test_input_that_was_only_saved_again_is_the_same_input(batch):
    ask("a", "b")
    batch()
    before = OUT.read_bytes()
    IN.write_text(IN.read_text().replace("\n", "\r\n\r\n"), "utf-16")
    assert (batch()[0], OUT.read_bytes()) == (0, before)


@pytest.mark.parametrize(
    ("prompts", "words", "spoil", "cause"),
    [
        ("abc", ["--max-tokens", "9"], bytes, "stopping.max_tokens was 512 and is now 9"),
        ("abc", ["--system", "Be brief."], bytes, "system was unset"),
        ("abc", ["--stop", "x" * 90], bytes, "stopping.stop_strings was unset"),
        ("abc", ["--raw"], lambda data: data[:-9], "raw was unset"),
        ("axc", [], bytes, "row 2 came from other input"),
        ("a", [], bytes, "row 2 came from other input"),
        ("ab", [], lambda data: data * 2, "a second result"),
        ("ab", [], lambda data: data + b"oops\n", "out.jsonl:3: the line is damaged"),
        ("ab", [], lambda data: b"my notes", "not a result"),
        ("ab", [], lambda data: data.replace(b'"version": 1', b'"version": 2'), "newer"),
    ],
)
def test_a_file_from_another_run_is_left_untouched(batch, prompts, words, spoil, cause):
    ask("a", "b")
    batch()
    OUT.write_bytes(before := spoil(OUT.read_bytes()))
    ask(*prompts)
    status, said = batch(*words)
    assert (status, OUT.read_bytes()) == (1, before)
    assert cause in said


def test_the_report_reads_what_batch_and_the_server_write(batch, model, capsys):
    ask("?", "@", "E")
    (model / LOG).write_text("")
    batch("--raw", "--reasoning-open", "<think>", "--reasoning-close", "</think>", "--max-tokens", "4")
    eventually(lambda: (model / LOG).read_text().count("\n") == 3)
    summaries = []
    for path in (OUT, model / LOG):
        assert main(["report", str(path), "--json"]) == 0
        summaries.append(json.loads(capsys.readouterr().out))
    assert summaries[0] == summaries[1]
    assert summaries[0]["parts"].items() >= {"complete": 1, "answer_cut": 1, "thinking_cut": 1}.items()


@pytest.mark.slow
def test_a_lost_server_stops_the_run_and_a_private_one_finishes_it(model):
    ask(*["@"] * 100)
    command = [STOPLINE, "batch", IN, OUT, "--raw", "--max-tokens", "60", "--concurrency", "2", "--temperature", "0"]
    OUT.touch()
    with serving(model, "--threads", 1) as server:
        process = subprocess.Popen([*command, "--server", server.address], stderr=subprocess.PIPE, text=True)
        eventually(lambda: OUT.stat().st_size)
    assert "the same command carries on" in process.communicate()[1]
    assert process.returncode == 1
    subprocess.run([*command, "--model", model, "--serve-flags=--threads 1"], check=True)
    assert rows() == list(range(1, 101))
