"""Commands that are run while the server is still starting."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest

from tests.end_to_end.calls import COUNT, ENDLESS, Stream
from tests.running import PATIENCE, STOPLINE, eventually, is_batcher, serving


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def starting(chain_folder):
    """A server whose port has only just opened, and a function that runs a command against it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with serving(chain_folder, "--port", port, "--threads", 1, wait=False) as server, contextlib.ExitStack() as stack:

        def run(*words, stdin=subprocess.DEVNULL):
            pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([STOPLINE, *words, f"--server=127.0.0.1:{port}"], **pipes))
            stack.callback(process.kill)
            return process

        eventually(lambda: accepts(port))
        yield server, run


def hold_loading(server):
    eventually(lambda: any(map(is_batcher, server.processes())))
    server.batcher().suspend()


def says_it_waits(process):
    return process.stderr.readline().startswith("the model is loading at 127.0.0.1:")


def ending(process):
    return process.wait(PATIENCE), process.stdout.read(), process.stderr.read()


def test_commands_wait_and_say_so_once_until_the_model_is_ready_or_they_are_stopped(starting, tmp_path):
    server, run = starting
    generate = run("generate", "Count")
    hold_loading(server)
    (tmp_path / "lines").write_text("Count\n")
    with open(tmp_path / "lines") as lines:
        chat = run("chat", stdin=lines)
    hurried, interrupted = run("generate", "Count", "--timeout", "0.2"), run("generate", "--raw", "Count")
    assert all(map(says_it_waits, (generate, chat, hurried, interrupted)))
    interrupted.send_signal(signal.SIGINT)
    assert ending(interrupted) == (130, "", "")
    status, _, notes = ending(hurried)
    assert (status, "still loading after 0.2 s: raise --timeout" in notes) == (1, True)
    server.batcher().resume()
    for process in (generate, chat):
        status, answer, notes = ending(process)
        assert (status, answer.strip(), "loading" in notes) == (0, COUNT, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda server: server.batcher().kill(), "the model failed to load: the batcher"),
        (lambda server: os.killpg(server.process.pid, signal.SIGKILL), "stopped while loading"),
    ],
)
def test_a_waiting_command_ends_with_the_cause_when_the_start_fails(starting, end, cause):
    server, run = starting
    hold_loading(server)
    generate = run("generate", "Count")
    assert says_it_waits(generate)
    end(server)
    status, _, notes = ending(generate)
    assert (status, cause in notes) == (1, True), notes


@pytest.mark.slow
def test_a_draining_server_is_not_waited_for(chain_folder):
    with serving(chain_folder, "--threads", 1, "--drain-delay", 0, "--drain-grace", PATIENCE) as server:
        stream = Stream(server, prompt=ENDLESS).read(1)
        server.process.terminate()
        eventually(lambda: "draining" in server.log)
        done = subprocess.run(
            [STOPLINE, "generate", "Count", "--server", server.address], capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (1, "error: UNAVAILABLE: the server is shutting down\n")
        del stream
