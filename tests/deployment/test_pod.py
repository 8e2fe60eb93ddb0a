"""The Deployment's own arguments, environment and probes, against the real server."""

import json
import re
import signal
import time
from dataclasses import fields

import grpc
import pytest
import trustme

from service.grpc.listening import MOST_UNCOUNTED
from service.processes.workers import WORKERS
from service.server import FLUSH_SECONDS
from service.settings import Settings, variable_of
from stopline.v1.generation_pb2 import CompleteRequest
from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests.deployment.dashboard import FILTERS, PANELS
from tests.deployment.manifests import COMPONENTS, OVERLAYS, ROOT, container_of, environment, pod_of, read
from tests.deployment.pod import CONTAINER, running_pod
from tests.running import PATIENCE, eventually

REQUEST = CompleteRequest(start={"prompt": "Hello", "stopping": {"max_tokens": 4, "ignore_eos": True}})
POD = pod_of(read("base/deployment.yaml"))
RULES = read("components/alerts/rules.yaml")["spec"]["groups"][0]["rules"]
# Prometheus itself adds these.
TARGET_METRICS, TARGET_LABELS = {"up"}, {"job", "instance", "namespace", "pod"}


def complete(pod):
    with grpc.insecure_channel(f"127.0.0.1:{pod.ports['grpc']}") as channel:
        return GenerationServiceStub(channel).Complete(REQUEST, timeout=PATIENCE).finish.usage.completion_tokens


@pytest.fixture(scope="module")
def samples(tiny_llama, tmp_path_factory):
    with running_pod(tiny_llama, tmp_path_factory.mktemp("pod")) as pod:
        complete(pod)
        return pod.scrape()


def test_a_pod_passes_its_probes_serves_and_drains_within_its_grace_period(tiny_llama, tmp_path):
    with running_pod(tiny_llama, tmp_path) as pod:
        assert (pod.probe("readiness"), pod.probe("liveness")) == (200, 200)
        assert complete(pod) == 4

        pod.process.send_signal(signal.SIGTERM)
        signalled = time.monotonic()
        eventually(lambda: pod.probe("readiness") == 503, "unreadiness")
        assert pod.probe("liveness") == 200
        assert complete(pod) == 4, "calls still come until the endpoint is removed"
        assert pod.process.wait(POD["terminationGracePeriodSeconds"]) == 0
        assert time.monotonic() - signalled >= float(environment("cpu")["STOPLINE_DRAIN_DELAY"])
    assert [json.loads(line) for line in pod.log_path.read_text().splitlines()]


def test_a_pod_with_tls_and_tokens_is_probed_in_plaintext_and_serves_only_known_callers(tiny_llama, tmp_path):
    authority, token = trustme.CA(), "0123456789abcdef" * 4
    certificate = authority.issue_cert("127.0.0.1")
    secrets = {
        "stopline-tls": {
            "tls.crt": certificate.cert_chain_pems[0].bytes(),
            "tls.key": certificate.private_key_pem.bytes(),
        },
        "stopline-tokens": {"tokens": f"search {token}\n".encode()},
    }
    trust = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with (
        running_pod(tiny_llama, tmp_path, ["tls", "tokens"], secrets) as pod,
        grpc.secure_channel(f"127.0.0.1:{pod.ports['grpc']}", trust) as channel,
    ):
        assert (pod.probe("readiness"), pod.probe("liveness")) == (200, 200)
        stub = GenerationServiceStub(channel)
        with pytest.raises(grpc.RpcError) as refusal:
            stub.Complete(REQUEST, timeout=PATIENCE)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        stub.Complete(REQUEST, timeout=PATIENCE, metadata=[("authorization", f"Bearer {token}")])
        assert any(sample.labels.get("caller") == "search" for sample in pod.scrape())


@pytest.mark.slow
def test_the_image_keeps_the_compiled_kernels_on_the_cache_volume(tiny_llama, tmp_path):
    variables = dict(re.findall(r"^ENV (\w*HOME|STOPLINE_\w+)=(\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    [cache] = (mount["mountPath"] for mount in CONTAINER["volumeMounts"] if mount["name"] == "cache")
    assert all(value.startswith(cache) for name, value in variables.items() if name.endswith("HOME"))
    with running_pod(tiny_llama, tmp_path, image_variables=variables) as pod:
        assert complete(pod) == 4
    assert list((tmp_path / cache.lstrip("/")).rglob("*.nbc"))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_variable_is_a_setting_with_a_good_value(overlay):
    # The server ignores a variable that it does not know, so a misspelt one would go unnoticed.
    readers = {variable_of(setting): setting.metadata["read"] for setting in fields(Settings)}
    for name, value in environment(overlay, COMPONENTS).items():
        readers[name](value)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_grace_period_outlasts_the_drain(overlay):
    variables = environment(overlay)
    drain = float(variables["STOPLINE_DRAIN_DELAY"]) + float(variables["STOPLINE_DRAIN_GRACE"])
    assert drain + 2 * FLUSH_SECONDS < POD["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(("overlay", "for_the_batcher"), [("cpu", 700 + 1300 + 300), ("gpu", 3000)])
def test_the_memory_limit_holds_the_front_end_at_its_worst_beside_the_model(overlay, for_the_batcher):
    variables, container = environment(overlay), container_of(read(f"overlays/{overlay}/deployment.yaml"))
    formula = re.search(r"^\d+ \+ REQUEST_MEMORY .*", (ROOT / "docs/operating.md").read_text(), re.MULTILINE)[0]
    at_rest, fixed, a_call = map(float, re.findall(r"[\d.]+", formula))
    front_end = (
        at_rest + int(variables["STOPLINE_REQUEST_MEMORY"]) + fixed + a_call * int(variables["STOPLINE_MAX_REQUESTS"])
    )
    limit = int(container["resources"]["limits"]["memory"].removesuffix("Gi")) << 10
    assert fixed == MOST_UNCOUNTED >> 20
    assert front_end + WORKERS * 350 + for_the_batcher <= limit


def check_names(query, samples):
    selectors = re.findall(r"\b(up|(?:stopline|process)_\w+)(\{[^}]*\})?", query)
    assert selectors
    grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", query)))) - TARGET_LABELS
    labels = set(TARGET_LABELS)
    for metric, matchers in selectors:
        if metric in TARGET_METRICS:
            continue
        found = [sample for sample in samples if sample.name == metric]
        assert found, f"there is no metric {metric}"
        labels |= found[0].labels.keys()
        for label, values in re.findall(r'(\w+)=~?"([^"]*)"', matchers):
            if label not in TARGET_LABELS:
                assert label in found[0].labels
                # A caller's series appear only as they are counted, but other metrics list every value from the start.
                assert set(values.split("|")) <= {sample.labels.get(label) for sample in samples}
    assert grouped <= labels


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_every_metric_and_label_that_an_alert_names_exists(rule, samples):
    check_names(rule["expr"], samples)


def test_every_metric_and_label_that_the_dashboard_names_exists(samples):
    for name, variable in FILTERS.items():
        assert name in TARGET_LABELS
        check_names(variable["query"], samples)
    for target in (target for panel in PANELS for target in panel["targets"]):
        check_names(target["expr"], samples)
        for label in set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) - TARGET_LABELS:
            assert f"by ({label})" in target["expr"]


def test_a_graph_of_shares_keeps_a_sane_axis_when_all_are_zero():
    # Without a soft maximum, Grafana draws an axis from 0 to 100, which this unit shows as 10,000%.
    graphs = [panel["fieldConfig"]["defaults"] for panel in PANELS if panel["type"] == "timeseries"]
    tops = [graph["custom"].get("axisSoftMax", 100) for graph in graphs if graph["unit"] == "percentunit"]
    assert 0 < min(tops) <= max(tops) <= 1


def test_every_metric_that_the_autoscaler_reads_exists(samples):
    metrics = read("components/autoscaling/autoscaler.yaml")["spec"]["metrics"]
    assert {metric["pods"]["metric"]["name"] for metric in metrics} <= {sample.name for sample in samples}
