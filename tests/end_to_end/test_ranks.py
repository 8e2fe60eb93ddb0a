"""Servers with two ranks: what they answer, and how they end."""

import os
import secrets
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest

import stopline
from actors.messages import SILENCE
from stopline.v1 import generation_pb2 as pb
from tests.deployment.manifests import free_ports
from tests.ecosystem.smol import published_smol
from tests.engine.hybrids import build_hybrid
from tests.random_models import build
from tests.running import STOPLINE, eventually, serving

TWO = ("--tensor-parallel", 2, "--threads", 1, "--device", "cpu")
PROMPTS = ["a", "The quick brown fox jumps over the lazy dog. " * 3]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build(tmp_path_factory.mktemp("ranks"), max_position_embeddings=16_384)


def start(prompt, tokens):
    return pb.Start(prompt=prompt, sampling={"temperature": 0}, stopping={"ignore_eos": True, "max_tokens": tokens})


def answers(server, prompts=PROMPTS, tokens=24):
    """Each prompt twice, so that the second finds its prefix. Resume tokens hold the fingerprint and the tokens."""
    with stopline.Client(server.address) as client:
        done = [client.complete(start(prompt, tokens)) for prompt in prompts * 2]
    assert all(len(each.output.token_ids) == tokens for each in done)
    return [list(each.output.token_ids) for each in done], server.stub.Describe(pb.DescribeRequest()).fingerprint


@pytest.fixture(scope="module")
def alone(model):
    # Without the flag, these belong to some other program.
    stray = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    with serving(model, "--threads", 1, "--device", "cpu", env=stray) as server:
        return answers(server)


def ranks_of(server):
    return sorted((each for each in server.processes() if "actors.rank_main" in each.cmdline()), key=rank_of)


def rank_of(process):
    return int(next(word for word in process.cmdline() if word.startswith('{"rank"')).split()[1].rstrip(","))


def listening(processes):
    return {c.laddr for each in processes for c in each.net_connections() if c.status == psutil.CONN_LISTEN}


def endless_call(server):
    call = server.stub.Generate(iter([pb.GenerateRequest(start=start("a", 16_000))]))
    next(call), next(call)
    return call


def assert_unavailable(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call)
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
    return caught.value.details()


def assert_all_end(servers, processes, status=1):
    eventually(lambda: all(server.process.poll() is not None for server in servers), "the exit")
    assert [server.process.returncode for server in servers] == [status] * len(servers), servers[0].log

    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(is_gone, processes)), "the end of every process")


@contextmanager
def two_hosts(model, *flags, address="127.0.0.1", programs=((STOPLINE,), (STOPLINE,)), others=()):
    """The leader's server and the follower's. `others` are flags for the follower alone."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": address, "MASTER_PORT": str(free_ports(1)[0])}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                serving(model, *TWO, *flags, *own, env=shared | {"RANK": str(rank)}, wait=False, program=programs[rank])
            )
            for rank, own in enumerate([(), others])
        ]


def test_two_ranks_answer_as_one_on_loopback_alone_and_end_together(model, alone):
    with serving(model, *TWO) as server:
        assert answers(server) == alone
        processes = server.processes()
        assert {each.ip.removeprefix("::ffff:") for each in listening(processes)} == {"127.0.0.1"}
        call = endless_call(server)
        ranks_of(server)[1].kill()
        assert "rank 1" in assert_unavailable(call)
        assert_all_end([server], processes)


@slow
def test_a_hybrids_states_are_kept_on_every_rank(tmp_path):
    folder = build_hybrid(tmp_path)
    with (
        serving(folder, "--threads", 1, "--backend", "torch") as one,
        serving(folder, *TWO, "--speculation", "on") as two,
    ):
        assert answers(two) == answers(one)


@slow
def test_a_size_that_does_not_divide_the_heads_is_one_line(model):
    with serving(model, *TWO, "--tensor-parallel", 3, wait=False) as server:
        assert_all_end([server], [])
        assert server.log.count("does not divide the model's 4 attention heads") == 1
        assert "Traceback" not in server.log


@slow
def test_a_refusal_by_the_leader_alone_after_loading_ends_both_servers_with_its_cause(model):
    with two_hosts(model, "--max-context", 20_000) as servers:
        assert_all_end(servers, [])
        for server in servers:
            assert server.log.count("--max-context is 20000 but") == 1
            assert "Traceback" not in server.log


@slow
@pytest.mark.parametrize(
    ("rank", "number", "when"),
    [
        (0, signal.SIGKILL, "busy"),
        (1, signal.SIGKILL, "idle"),
        (1, signal.SIGKILL, "loading"),
        (0, signal.SIGSTOP, "idle"),
        (1, signal.SIGSTOP, "busy"),
        (1, signal.SIGSTOP, "loading"),
    ],
)
def test_a_lost_rank_ends_the_server_and_is_named(model, rank, number, when):
    with serving(model, *TWO, "--step-timeout", 1000, wait=when != "loading") as server:
        eventually(lambda: "is waiting for the others" in server.log)
        processes, call = server.processes(), when == "busy" and endless_call(server)
        ranks_of(server)[rank].send_signal(number)
        if call:
            assert f"rank {rank}" in assert_unavailable(call)
        assert_all_end([server], processes)
        assert f"ERROR rank {rank} " in server.log


@slow
def test_no_rank_outlives_a_front_end_that_is_killed(model):
    with serving(model, *TWO) as server:
        processes = server.processes()
        server.process.kill()
        assert_all_end([server], processes, -signal.SIGKILL)


@slow
def test_separate_servers_outlast_an_idle_spell_and_drain_when_all_are_told_at_once(model, alone):
    [probe] = free_ports(1)
    with two_hosts(model, "--drain-grace", 150, others=("--probe-port", probe)) as (leader, follower):
        leader.wait_until_ready()
        eventually(lambda: "ready: rank 1 of 2" in follower.log)
        assert urllib.request.urlopen(f"http://127.0.0.1:{probe}/health").status == 200
        assert {each.port for each in listening(follower.processes()[:1])} == {probe}
        time.sleep(SILENCE + 5)
        assert answers(leader) == alone
        processes = leader.processes() + follower.processes()
        call = leader.stub.Generate(iter([pb.GenerateRequest(start=start("a", 300))]))
        next(call)
        for server in (follower, leader):
            os.killpg(server.process.pid, signal.SIGTERM)
        assert list(call)[-1].finish.reason == pb.FINISH_REASON_MAX_TOKENS
        assert_all_end([leader, follower], processes, status=0)


@slow
def test_a_stopped_leader_ends_the_other_hosts_server_too(model):
    with two_hosts(model) as (leader, follower):
        leader.wait_until_ready()
        processes = leader.processes() + follower.processes()
        os.killpg(leader.process.pid, signal.SIGSTOP)
        assert_all_end([follower], follower.processes())
        assert "rank 0 has been silent" in follower.log
        os.killpg(leader.process.pid, signal.SIGCONT)
        assert_all_end([leader], processes)


@slow
def test_servers_that_differ_both_say_how(model):
    with two_hosts(model, others=("--max-running", 7)) as servers:
        assert_all_end(servers, [])
        assert all("--max-running, which is 256 on rank 0 and 7 on rank 1" in server.log for server in servers)


@slow
def test_torchrun_starts_the_ranks(model, alone):
    flags = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", "--no-python")
    with serving(model, *TWO, program=(sys.executable, "-m", "torch.distributed.run", *flags, STOPLINE)) as server:
        # torchrun gives each rank a session of its own, which `serving` would not end.
        processes = server.processes()
        try:
            assert answers(server) == alone
        finally:
            server.process.terminate()
            eventually(lambda: not psutil.wait_procs(processes[1:], timeout=1)[1], "the end of every process")


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by a veth pair and by nothing else. Each end of it is named `wire`."""
    names = [f"stopline-{secrets.token_hex(4)}" for _ in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need root and ip")
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1])
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{index + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


CALLER = """
import subprocess, sys
from types import SimpleNamespace
import grpc
from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests.end_to_end.test_ranks import answers, assert_unavailable, endless_call
server = SimpleNamespace(address=sys.argv[1], stub=GenerationServiceStub(grpc.insecure_channel(sys.argv[1])))
print(answers(server))
call = endless_call(server)
subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
print(assert_unavailable(call))
"""


@slow
def test_ranks_in_two_network_namespaces_answer_as_one_until_their_link_is_cut(model, alone, namespaces):
    inside = [("ip", "netns", "exec", name) for name in namespaces]
    with two_hosts(model, address="192.0.2.1", programs=[(*each, STOPLINE) for each in inside]) as servers:
        servers[0].wait_until_ready()
        processes = [process for server in servers for process in server.processes()]
        said = subprocess.check_output(
            [*inside[0], sys.executable, "-c", CALLER, servers[0].address], text=True, timeout=300
        )
        assert said.splitlines() == [str(alone), f"rank 1 has been silent for {SILENCE} s"]
        assert_all_end(servers, processes)


def usage(process):
    """Bytes read, bytes held, and the most that was resident."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return process.io_counters().read_chars, *(int(status[name].split()[0]) << 10 for name in ("RssAnon", "VmHWM"))


@slow
def test_each_rank_reads_and_holds_at_most_three_fifths_of_a_real_model(model):
    folder, asked = Path(published_smol("1.7B")), (["The capital of France is"], 8)
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    flags = ("--max-context", 256, "--kv-cache-tokens", 256, "--step-timeout", 1000)
    with serving(folder, *TWO, *flags, wait=False) as server:
        # What torch and transformers take by themselves.
        with serving(model, *TWO, *flags) as tiny:
            bare = list(map(usage, ranks_of(tiny)))
        server.wait_until_ready()
        split = answers(server, *asked)
        for rank, without in zip(ranks_of(server), bare, strict=True):
            read, held, peak = (total - own for total, own in zip(usage(rank), without, strict=True))
            # On a CPU the weights are float32, twice their size in the file.
            shares = read / stored, held / (2 * stored), peak / (2 * stored)
            print("read {:.1%}, held {:.1%}, peak {:.1%}".format(*shares))
            assert max(shares) <= 0.6
    with serving(folder, "--device", "cpu", *flags) as server:
        assert split == answers(server, *asked)
