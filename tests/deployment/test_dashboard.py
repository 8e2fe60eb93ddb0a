"""Every query of the dashboard, in a real Prometheus that scrapes two real servers under known traffic."""

from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

import stopline
from stopping import Reason
from tests.deployment.dashboard import FILTERS, PANELS, scraping
from tests.end_to_end.calls import BREAKS, CHAT, ENDLESS, THINKS, Stream, generate, refusal
from tests.running import eventually, serving
from tests.scripted import chain

pytestmark = pytest.mark.slow

CALLS_A_TOOL = 'T|<tool_call>[|{"name": "f", "arguments": |{}}|]</tool_call>|<eot>'
TOOLS = {"definitions": [{"name": "f"}]}
WHOLE = {"chat": CHAT}
CUT = {"prompt": ENDLESS, "stopping": {"max_tokens": 3}}
LANDED = {"prompt": ENDLESS, "stopping": {"max_tokens": 6, "land_within": 5}}
LOOPING = {"prompt": ENDLESS, "stopping": {"repetition": {"max_period": 4, "repeats": 9}}}
UNANSWERED = {"prompt": THINKS, "reasoning": {"open": "<think>", "close": "</think>"}, "stopping": {"max_tokens": 3}}
WHOLE_CALL = {"prompt": "T", "tools": TOOLS}
CUT_CALL = WHOLE_CALL | {"stopping": {"max_tokens": 2}}
# Each is (replica, caller, request, how many). "rare" has one answer, so its series appears at 1 and never rises.
TRAFFIC = [
    (0, "title", WHOLE, 10),
    (1, "title", WHOLE, 6),
    (0, "reply", CUT, 5),
    (1, "reply", LANDED, 3),
    (1, "reply", WHOLE, 2),
    (0, "agent", WHOLE_CALL, 7),
    (0, "agent", CUT_CALL, 2),
    (1, "agent", UNANSWERED, 4),
    (1, "rare", LOOPING, 1),
]
# Those, and the three anonymous answers of `crowd_the_cache`, which are cut.
ANSWERS, TRUNCATED = 43, 18
FAILED = {"invalid_argument": 5, "internal": 2, "resource_exhausted": 1}
# The time range and the rate interval, in seconds. It holds the whole test.
RANGE = 3600
# Prometheus extrapolates a counter by up to a scrape interval at either end. Many scrapes make that a small share.
SCRAPES_AFTER, TOLERANCE = 50, 0.06


def send(server, caller, request, times):
    with stopline.Client(server.address, caller=caller) as client:
        for _ in range(times):
            client.complete(stopline.Start(**request))


def crowd_the_cache(server, ids):
    """Three answers that do not fit in the KV cache together. Their prompts mislead speculation's first drafts."""
    prompt = [ids[piece] for piece in (b"Tick", b" tock.", b" Tack", b"fine", b"fine", ENDLESS.encode())]
    server.batcher().suspend()
    streams = [Stream(server, tokens={"ids": prompt}, stopping={"max_tokens": 200}).read() for _ in range(3)]
    server.batcher().resume()
    assert [stream.end().reason for stream in streams] == ["MAX_TOKENS"] * 3


def fill_and_freeze(server, stack):
    """Leaves one call running and two waiting, with a batcher that is suspended so that no gauge moves."""
    for prompt, tokens in [(ENDLESS, 1), ("abc" + ENDLESS, 0), ("de" + ENDLESS, 0)]:
        stack.callback(Stream(server, prompt=prompt).read(tokens).call.cancel)
    eventually(lambda: server.metric("stopline_requests_waiting") == 2, "the queue")
    server.batcher().suspend()
    assert generate(server, prompt=ENDLESS).status == "RESOURCE_EXHAUSTED"


def read_samples(servers):
    """The servers' own figures, summed, by each sample's name and label values."""
    samples = Counter()
    for server in servers:
        for family in text_string_to_metric_families(server.get("/metrics")):
            for sample in family.samples:
                samples[sample.name.removeprefix("stopline_"), *sample.labels.values()] += sample.value
    return samples


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = tmp_path_factory.mktemp("chain")
    ids = chain.build(model, [*chain.TALK, CALLS_A_TOOL])
    flags = [
        "--max-context 256 --kv-cache-tokens 256 --speculation on",
        "--max-running 1 --max-requests 3 --max-context 65536 --max-tokens 65000 --run-ahead on --speculation off",
    ]
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(model, "--threads", 1, *line.split())) for line in flags]
        # Answers from before the first scrape lie outside every time range.
        send(servers[0], "earlier", CUT, 9)
        servers[0].wait_until_idle()
        before = read_samples(servers)
        # The first has a ServiceMonitor's labels, and the second those of a plain scrape config.
        addresses = [f"127.0.0.1:{server.http_port}" for server in servers]
        targets = dict(zip(addresses, [{"namespace": "team", "pod": "stopline-0"}, {}], strict=True))
        prometheus = stack.enter_context(scraping(tmp_path_factory.mktemp("prometheus"), targets))
        prometheus.wait_for_scrapes(2, len(targets))

        for replica, *calls in TRAFFIC:
            send(servers[replica], *calls)
        crowd_the_cache(servers[0], ids)
        for _ in range(FAILED["invalid_argument"]):
            refusal(servers[0], prompt="")
        for _ in range(FAILED["internal"]):
            assert generate(servers[0], prompt=BREAKS).status == "INTERNAL"
        for server in servers:
            server.wait_until_idle()
        fill_and_freeze(servers[1], stack)

        prometheus.wait_for_scrapes(SCRAPES_AFTER, len(targets))
        after, at = read_samples(servers), prometheus.last_good_time()
        yield SimpleNamespace(prometheus=prometheus, addresses=addresses, at=at, now=after, rise=after - before)


def shown(run, title, seconds=RANGE, **chosen):
    [panel] = (panel for panel in PANELS if panel["title"] == title)
    return run.prometheus.shown(panel, run.at, seconds, **chosen)


def per_second(counts):
    return {name: count / RANGE for name, count in counts.items()}


def quantiles(run, histogram):
    """Interpolated in a bucket, as Prometheus does."""
    name = f"{histogram}_seconds_bucket"
    buckets = sorted((float(key[1]), run.rise[key]) for key in run.now if key[0] == name)

    def quantile(share):
        rank = share * buckets[-1][1]
        (lower, below), (upper, count) = next(pair for pair in pairwise([(0, 0), *buckets]) if pair[1][1] >= rank)
        return lower + (upper - lower) * (rank - below) / (count - below)

    return {f"p{percent}": quantile(percent / 100) for percent in (50, 95, 99)}


def expected(run):
    """Each panel's values by their legends. What the traffic does not fix comes from the servers' own /metrics."""
    rise, (labelled, plain) = run.rise, (f"stopline-0 {run.addresses[0]}", run.addresses[1])
    reasons = dict.fromkeys((reason.name.lower() for reason in Reason), 0)
    cut_reasons = {"max_tokens": 17, "repetition": 1, "context": 0, "time": 0, "cancelled": 0, "shutdown": 0}
    statuses = {key[1]: 0 for key in run.now if key[0] == "failed_total"}
    by_caller = {"reply": 8 / 10, "agent": 6 / 13, "rare": 1, "anonymous": 1}
    calls = ANSWERS + sum(FAILED.values())
    accepted, rejected = rise["draft_tokens_total", "accepted"], rise["draft_tokens_total", "rejected"]
    wasted, preemptions = rise["wasted_tokens_total",], rise["preemptions_total",]
    usage, memory = run.now["kv_cache_usage_ratio",], run.now["request_memory_bytes",]
    assert all([accepted, rejected, wasted, preemptions, usage, memory]), "a query that always gave 0 would pass"
    single = {
        "Answers": ANSWERS,
        "Truncated": TRUNCATED / ANSWERS,
        "Truncated, not landed": (TRUNCATED - 3) / ANSWERS,
        "Cut tool calls": 2,
        "Whole tool calls": 7,
        "Unanswered": 4,
    }
    return {title: {title: value} for title, value in single.items()} | {
        "Truncation rate by caller": by_caller,
        "Truncated answers by caller": {"reply": 8, "agent": 6, "anonymous": 3, "rare": 1},
        "Truncated answers by reason": {"max_tokens": 17, "repetition": 1},
        "Truncation rate over time": {name: n / ANSWERS for name, n in (cut_reasons | {"all": TRUNCATED}).items()},
        "Truncation rate over time, by caller": by_caller,
        "Cut tool calls and unanswered over time": per_second({"cut tool calls": 2, "unanswered": 4}),
        "Answers by finish reason": per_second(reasons | cut_reasons | {"eos": ANSWERS - TRUNCATED}),
        "Tokens a second": per_second({kind: rise[f"{kind}_tokens_total",] for kind in ("prompt", "completion")}),
        "Open requests": {"running": 1, "waiting": 2},
        "Waiting prompt tokens": {labelled: 0, plain: 7},
        "Time to first token": quantiles(run, "time_to_first_token"),
        "Inter-token latency": quantiles(run, "inter_token"),
        "Failed calls by status": per_second(statuses | FAILED),
        "Share of calls that fail": {"refused": 1 / calls, "server faults": 2 / calls},
        "KV cache usage": {labelled: 0, plain: usage},
        "Preemptions a second": per_second({labelled: preemptions, plain: 0}),
        "Request memory": {labelled: 0, plain: memory},
        "Wasted tokens a second": per_second({"after the end": wasted, "rejected drafts": rejected}),
        "Draft acceptance rate": {"accepted": accepted / (accepted + rejected)},
    }


@pytest.mark.parametrize("title", [panel["title"] for panel in PANELS])
def test_a_panel_shows_what_happened(run, title):
    assert shown(run, title) == pytest.approx(expected(run)[title], rel=TOLERANCE)


def test_the_callers_with_most_cut_answers_come_first(run):
    assert list(shown(run, "Truncated answers by caller")) == ["reply", "agent", "anonymous", "rare"]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_time_with_no_answers_has_no_shares_and_no_nan(run, panel):
    values = shown(run, panel["title"], seconds=3)
    if any(function in panel["targets"][0]["expr"] for function in ("/", "histogram_quantile", "sort_desc")):
        assert values == {}
    elif "[" in panel["targets"][0]["expr"]:
        assert set(values.values()) == {0}


def test_the_filters_offer_what_is_scraped_and_narrow_each_other(run):
    offered = {name: run.prometheus.choices(name) for name in FILTERS}
    assert offered == {"namespace": ["team"], "pod": ["stopline-0"], "instance": sorted(run.addresses)}
    assert run.prometheus.choices("instance", pod="stopline-0") == run.addresses[:1]
    assert run.prometheus.choices("pod", namespace="other") == []


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_holds_in_every_panel(run, name):
    first = {name: {"namespace": "team", "pod": "stopline-0", "instance": run.addresses[0]}[name]}
    assert shown(run, "Answers", **first) == pytest.approx({"Answers": 27}, rel=TOLERANCE)
    rates = {"reply": 1, "anonymous": 1, "agent": 2 / 9}
    assert shown(run, "Truncation rate by caller", **first) == pytest.approx(rates, rel=TOLERANCE)
    assert [panel["title"] for panel in PANELS if shown(run, panel["title"], **{name: "other"})] == []
