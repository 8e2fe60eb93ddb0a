"""Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from actors.link import Link
from service.admission import Admission
from service.errors import Status
from stopping import Reason

# A call that went away, by cancel, deadline or lost connection, before its end.
DROPPED = "DROPPED"
# Later callers share the label "other".
MOST_CALLER_LABELS = 100
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics(Collector):
    def __init__(self, link: Link, admission: Admission) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._link, self._admission = link, admission
        self._callers: set[str] = set()
        self.blocks = 0
        self.registry = registry = CollectorRegistry()
        self.finished = Counter("stopline_finished", "Generations that got a Finish.", ["reason"], registry=registry)
        self._finished_by_caller = Counter(
            "stopline_finished_by_caller",
            "The same, in more detail.",
            ["caller", "reason", "landed"],
            registry=registry,
        )
        self.failed = Counter("stopline_failed", "Calls that ended without a Finish.", ["status"], registry=registry)
        self.prompt_tokens = Counter("stopline_prompt_tokens", "Prompt tokens of accepted requests.", registry=registry)
        self.output_tokens = Counter("stopline_completion_tokens", "Tokens generated and kept.", registry=registry)
        self.first_token = Histogram(
            "stopline_time_to_first_token_seconds",
            "From arrival to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.inter_token = Histogram(
            "stopline_inter_token_seconds", "Between a request's steps.", buckets=_SECONDS, registry=registry
        )
        for reason in Reason:
            self.finished.labels(reason.name.lower())
        for status in (*(status.name for status in Status if status is not Status.OUT_OF_RANGE), DROPPED):
            self.failed.labels(status.lower())
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_finish(self, caller: str, reason: str, landed: bool) -> None:
        if len(self._callers) < MOST_CALLER_LABELS:
            self._callers.add(caller)
        self.finished.labels(reason).inc()
        self._finished_by_caller.labels(
            caller if caller in self._callers else "other", reason, str(landed).lower()
        ).inc()

    def collect(self) -> Iterator[Metric]:
        load = self._link.load
        yield GaugeMetricFamily("stopline_requests_running", "Requests that hold KV cache blocks.", load.running)
        yield GaugeMetricFamily("stopline_requests_waiting", "Accepted requests that hold none.", load.waiting)
        waiting = self._admission.waiting_tokens
        yield GaugeMetricFamily(
            "stopline_waiting_tokens", "Prompt tokens of requests with no first token yet.", waiting
        )
        usage = load.used_blocks / self.blocks if self.blocks else 0
        yield GaugeMetricFamily("stopline_kv_cache_usage_ratio", "The share of blocks held by live requests.", usage)
        yield CounterMetricFamily("stopline_preemptions", "Times that a request lost its blocks.", load.preemptions)
        drafts = CounterMetricFamily("stopline_draft_tokens", "Tokens guessed ahead of the model.", labels=["outcome"])
        drafts.add_metric(["accepted"], self._link.accepted_drafts)
        drafts.add_metric(["rejected"], self._link.rejected_drafts)
        yield drafts
        wasted = self._link.wasted_tokens
        yield CounterMetricFamily("stopline_wasted_tokens", "Tokens computed after their request's end.", wasted)
