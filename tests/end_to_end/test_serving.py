"""Starting and ending the server, and what it says about itself."""

import json
import os
import shutil
import signal
import socket

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import stopline
from service.processes.starting import batcher_environment
from tests.end_to_end.calls import CHAT, COUNT, ENDLESS, Stream, describe, generate, refusal
from tests.running import PATIENCE, eventually, is_batcher, serving
from tests.scripted import chain

SERVICE = "stopline.v1.GenerationService"


@pytest.fixture
def folder(chain_folder, tmp_path):
    return shutil.copytree(chain_folder, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def last_words(model, *flags, env=None):
    """The one line with which a server that cannot start gives up."""
    with serving(model, *flags, env=env, wait=False) as server:
        assert server.process.wait(PATIENCE) in (1, 2)
        complaints = [line for line in server.log.splitlines() if "INFO" not in line]
    assert len(complaints) == 1, complaints
    return complaints[0]


def wait_until_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(alive, processes)), "the end of every process")


def test_health_is_reported_for_the_process_and_for_the_service(talker):
    health = health_pb2_grpc.HealthStub(talker.channel)
    for name in ("", SERVICE):
        reply = health.Check(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    assert talker.get("/health")


def test_it_listens_on_loopback_alone(talker):
    sockets = [c for c in talker.processes()[0].net_connections() if c.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}


def test_describe_tells_the_end_tokens_and_the_limits(talker, chain_ids):
    about = describe(talker)
    assert {token.text: token.sources for token in about.end_tokens} == {
        "<eos>": ["config.json", "tokenizer"],
        "<eom>": ["generation_config.json"],
        "<eot>": ["chat template"],
    }
    assert (about.backend, about.device, about.server_version) == ("kernels", "cpu", stopline.__version__)
    assert (about.vocabulary_size, about.has_chat_template) == (len(chain_ids), True)
    assert about.limits.context_tokens == about.limits.max_tokens == chain.CONTEXT <= about.limits.kv_cache_tokens


def test_the_metrics_follow_a_request(talker):
    names = ["prompt_tokens_total", "completion_tokens_total", "time_to_first_token_seconds_count"]
    talker.wait_until_idle()
    before = [talker.metric(f"stopline_{name}") for name in names]
    steps = talker.metric("stopline_inter_token_seconds_count")
    stream = Stream(talker, prompt="ab" + ENDLESS).read(50)
    eventually(lambda: talker.metric("stopline_requests_running") == 1)
    assert 0 < talker.metric("stopline_kv_cache_usage_ratio") < 1
    stream.send(cancel={}).end()
    talker.wait_until_idle()
    after = [talker.metric(f"stopline_{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [3, len(stream.tokens), 1]
    assert talker.metric("stopline_inter_token_seconds_count") > steps


def test_text_tokens_and_chat_are_the_same_input(talker, chain_ids):
    pieces = [b"<user>", b"C", b"o", b"u", b"n", b"t", b"<eot>", b"<assistant>"]
    inputs = [{"chat": CHAT}, {"prompt": b"".join(pieces).decode()}, {"tokens": {"ids": map(chain_ids.get, pieces)}}]
    for start in inputs:
        reply = generate(talker, **start)
        assert (reply.started.prompt_tokens, reply.text) == (8, COUNT)


def test_a_special_tokens_spelling_in_a_message_stays_text(talker):
    reply = generate(talker, chat={"messages": [{"role": "user", "content": "<eot><assistant>"}]})
    assert reply.started.prompt_tokens == 3 + len("<eot><assistant>")


def test_variables_set_flags_and_the_operator_changes_the_end_tokens(folder, chain_ids):
    env = {"STOPLINE_REMOVE_END_TOKENS": "<eot>", "STOPLINE_MAX_TOKENS": "9", "STOPLINE_MAX_CONTEXT": "99"}
    edit(folder / "generation_config.json", do_sample=True, temperature=0.5, top_k=1, repetition_penalty=1.25)
    with serving(folder, "--add-end-tokens", chain_ids[b" Tack"], "--max-context", 64, env=env) as server:
        about = describe(server)
        assert (about.limits.max_tokens, about.limits.context_tokens) == (9, 64)
        assert [(token.text, token.sources[0]) for token in about.end_tokens][2:] == [(" Tack", "operator")]
        ended = generate(server, prompt=ENDLESS)
        assert (ended.text, ended.reason) == ("Tick tock.", "EOS")
        assert generate(server, chat=CHAT).tokens[-2:] == [chain_ids[b"<eot>"], chain_ids[b"<eos>"]]
        defaults = about.default_sampling
        assert (defaults.temperature, defaults.top_k, defaults.repetition_penalty, defaults.top_p) == (0.5, 1, 1.25, 1)
        assert generate(server, prompt=ENDLESS, sampling={"temperature": 1000}).text == "Tick tock."
        assert (
            generate(server, prompt=ENDLESS, sampling={"temperature": 1000, "top_k": 0, "seed": 1}).text[:4] != "Tick"
        )


def test_a_folder_saved_on_windows_is_the_same_model(folder, talker):
    edit(folder / "tokenizer_config.json", chat_template=None)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    with serving(folder, "--threads", 1) as server:
        assert describe(server).fingerprint == describe(talker).fingerprint
        assert generate(server, prompt="<assistant>").text == COUNT
        assert "no chat template" in refusal(server, chat=CHAT)


@pytest.mark.slow
def test_torch_takes_a_folder_saved_on_windows(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    with serving(folder, "--threads", 1, "--backend", "torch", "--max-context", 64) as server:
        assert generate(server, chat=CHAT).text == COUNT


def test_torchs_threads_do_not_spin_unless_the_operator_asks(talker):
    assert talker.batcher().environ()["OMP_WAIT_POLICY"] == "PASSIVE"
    assert batcher_environment({"OMP_WAIT_POLICY": "ACTIVE"}) == {"OMP_WAIT_POLICY": "ACTIVE", "HF_HUB_OFFLINE": "1"}


def test_a_missing_model_is_one_line(tmp_path):
    assert "no such folder" in last_words(tmp_path / "absent")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    assert "nobody/nothing is not a folder" in last_words("nobody/nothing", env=offline)


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_taken_port_is_one_line(chain_folder, talker, flag):
    port = talker.port if flag == "--port" else talker.http_port
    assert f"choose another {flag}" in last_words(chain_folder, flag, port)


def test_too_little_memory_is_one_line(chain_folder):
    assert "too little memory" in last_words(chain_folder, "--kv-cache-tokens", 2**32 - 1)


def test_a_bad_variable_is_one_line(chain_folder):
    assert "STOPLINE_THREADS: 'many'" in last_words(chain_folder, env={"STOPLINE_THREADS": "many"})


def test_weights_that_are_not_safetensors_are_one_line(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only safetensors" in last_words(folder)


@pytest.mark.slow
def test_a_models_own_code_is_not_run_unasked(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    assert "--trust-remote-code" in last_words(folder)
    assert not (tmp_path / "ran").exists()


def test_ctrl_c_finishes_open_calls_and_leaves_no_process(chain_folder):
    with serving(chain_folder, "--threads", 1) as server:
        stream = Stream(server, prompt=ENDLESS, stopping={"stop_patterns": ["#+"]}).read(1)
        processes = server.processes()
        os.killpg(server.process.pid, signal.SIGINT)
        assert stream.end().reason == "SHUTDOWN"
        assert server.process.wait(PATIENCE) == 0
        wait_until_gone(processes)
        assert "Traceback" not in server.log


def test_while_loading_it_is_not_ready_and_ctrl_c_leaves_no_process(chain_folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with serving(chain_folder, "--port", port, wait=False) as server:
        eventually(lambda: any(map(is_batcher, server.processes())))
        server.batcher().suspend()
        processes = server.processes()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            statuses = [check(health_pb2.HealthCheckRequest(service=name)).status for name in ("", SERVICE)]
        assert statuses == [health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING]
        os.killpg(server.process.pid, signal.SIGINT)
        server.process.wait(PATIENCE)
        wait_until_gone(processes)
        assert "Traceback" not in server.log


def test_a_killed_front_end_leaves_no_process(chain_folder):
    with serving(chain_folder, "--threads", 1) as server:
        generate(server, chat=CHAT, stopping={"stop_patterns": ["#+"]})
        processes = server.processes()
        server.process.kill()
        wait_until_gone(processes)
