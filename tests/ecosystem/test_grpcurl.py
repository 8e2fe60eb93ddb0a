"""grpcurl against the real model, knowing the service by reflection alone."""

import json
import re
import shlex

import pytest

from tests.ecosystem.programs import ROOT, attempt, required, run
from tests.running import SMOL, serving

pytestmark = pytest.mark.slow

SERVICE = "stopline.v1.GenerationService"


@pytest.fixture(scope="module")
def grpcurl():
    return required("grpcurl", ROOT / ".tools/bin", "run `make ecosystem-tools`")


@pytest.fixture(scope="module")
def address(grpcurl):
    with serving(SMOL) as server:
        yield server.address


def replies(output):
    return [json.loads(reply) for reply in re.findall(r"^\{$.*?^\}$", output, re.MULTILINE | re.DOTALL)]


def test_the_commands_in_the_manual_run(grpcurl, address):
    commands = re.findall(
        r"^(?:\$ )?grpcurl (.*)", (ROOT / "docs/api.md").read_text().replace("\\\n", ""), re.MULTILINE
    )
    assert commands
    for command in commands:
        assert "127.0.0.1:50051" in command
        words = shlex.split(command.replace("127.0.0.1:50051", address))
        got = replies(run(grpcurl, *words))
        assert got[0]["started"]["prompt_tokens"] > 0
        assert got[-1]["finish"]["usage"]["completion_tokens"] > 0
        text = "".join((reply.get("delta") or reply.get("output") or {}).get("text", "") for reply in got)
        stops = json.loads(words[words.index("-d") + 1])["start"]["stopping"]["stop_strings"]
        assert not any(stop in text for stop in stops)


def test_a_stream_stops_before_its_stop_string(grpcurl, address):
    start = {"prompt": "One, two, three,", "sampling": {"temperature": 0}, "stopping": {"stop_strings": [" six"]}}
    _, *deltas, last = replies(
        run(grpcurl, "-plaintext", "-d", json.dumps({"start": start}), address, f"{SERVICE}/Generate")
    )
    assert "".join(reply["delta"].get("text", "") for reply in deltas) == " four, five,"
    assert (last["finish"]["reason"], last["finish"]["matched_text"]) == ("FINISH_REASON_STOP_STRING", " six")


def test_a_refusal_names_the_field(grpcurl, address):
    request = json.dumps({"start": {"prompt": "One,", "sampling": {"top_p": 2}}})
    done = attempt(grpcurl, "-plaintext", "-d", request, address, f"{SERVICE}/Complete")
    assert "Code: InvalidArgument" in done.stderr
    assert "sampling.top_p" in done.stderr


def test_reflection_lists_and_describes_the_service(grpcurl, address):
    assert {SERVICE, "grpc.health.v1.Health"} <= set(run(grpcurl, "-plaintext", address, "list").split())
    described = run(grpcurl, "-plaintext", address, "describe", SERVICE)
    assert set(re.findall(r"rpc (\w+)", described)) == {"Generate", "Complete", "Describe", "Tokenize"}
    assert "bool truncated = 2;" in run(grpcurl, "-plaintext", address, "describe", "stopline.v1.Finish")
    for symbol, kind in ((f"{SERVICE}.Generate", "method"), ("stopline.v1.Finish.landed", "field")):
        assert f"is a {kind}" in run(grpcurl, "-plaintext", address, "describe", symbol)


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health_says_serving(grpcurl, address, service):
    said = run(grpcurl, "-plaintext", "-d", json.dumps({"service": service}), address, "grpc.health.v1.Health/Check")
    assert json.loads(said) == {"status": "SERVING"}
