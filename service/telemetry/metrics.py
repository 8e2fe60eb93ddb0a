"""The Prometheus metrics that /metrics serves. docs/operating.md lists them, and k8s/ has alerts and a dashboard."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from actors.link import Link
from service.errors import CallError, Status
from stopping import Reason

# The status of a call whose client went away before the end: by a cancel, a deadline or a lost connection.
DROPPED = "DROPPED"
# Bounds the number of series. Callers beyond this many share the label "other".
MOST_CALLER_LABELS = 100
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class _Histogram:
    """A histogram of seconds that takes no lock, so only one thread may use it."""

    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def family(self, name: str, meaning: str) -> HistogramMetricFamily:
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        return HistogramMetricFamily(name, meaning, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum)


class Metrics(Collector):
    """One server's metrics. Calls update the counters, and the engine's load is read from `link` at each scrape."""

    def __init__(self, link: Link, waiting_tokens: Callable[[], int]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._link, self._waiting_tokens = link, waiting_tokens
        self._callers: set[str] = set()
        self.blocks = 0
        self.registry = registry = CollectorRegistry()
        self.finished = Counter("stopline_finished", "Generations that got a Finish.", ["reason"], registry=registry)
        self._finished_by_caller = Counter(
            "stopline_finished_by_caller",
            "Generations that got a Finish, by caller.",
            ["caller", "reason", "landed"],
            registry=registry,
        )
        self.unanswered = Counter(
            "stopline_unanswered", "Generations that ended inside their reasoning, with no answer.", registry=registry
        )
        self.tool_calls = Counter("stopline_tool_calls", "Whole tool calls given to callers.", registry=registry)
        self.cut_calls = Counter("stopline_cut_calls", "Generations that ended inside a tool call.", registry=registry)
        self.failed = Counter("stopline_failed", "Calls that ended without a Finish.", ["status"], registry=registry)
        self.request_memory = Gauge(
            "stopline_request_memory_bytes", "Memory that open requests hold.", registry=registry
        )
        # These change with every token, where prometheus_client's locks would be a tenth of the front end's work.
        self.prompt_tokens = self.output_tokens = 0
        self.first_token, self.inter_token = _Histogram(), _Histogram()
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

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        """Counts a `CallError` as a failure, for a request that is refused before it has a `Call` to record it."""
        try:
            yield
        except CallError as error:
            self.failed.labels(error.status.name.lower()).inc()
            raise

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("stopline_prompt_tokens", "Prompt tokens of accepted requests.", self.prompt_tokens)
        yield CounterMetricFamily("stopline_completion_tokens", "Tokens generated and kept.", self.output_tokens)
        yield self.first_token.family("stopline_time_to_first_token_seconds", "From arrival to the first token.")
        yield self.inter_token.family("stopline_inter_token_seconds", "Time between a request's steps.")
        load = self._link.load
        yield GaugeMetricFamily("stopline_requests_running", "Requests that hold KV cache blocks.", load.running)
        yield GaugeMetricFamily("stopline_requests_waiting", "Accepted requests with no KV blocks.", load.waiting)
        waiting = self._waiting_tokens()
        yield GaugeMetricFamily(
            "stopline_waiting_tokens", "Prompt tokens of requests with no first token yet.", waiting
        )
        usage = load.used_blocks / self.blocks if self.blocks else 0
        yield GaugeMetricFamily("stopline_kv_cache_usage_ratio", "The share of KV cache blocks in use.", usage)
        yield CounterMetricFamily("stopline_preemptions", "Times that a request lost its KV blocks.", load.preemptions)
        drafts = CounterMetricFamily("stopline_draft_tokens", "Speculative decoding's drafts.", labels=["outcome"])
        drafts.add_metric(["accepted"], self._link.accepted_drafts)
        drafts.add_metric(["rejected"], self._link.rejected_drafts)
        yield drafts
        wasted = self._link.wasted_tokens
        yield CounterMetricFamily("stopline_wasted_tokens", "Tokens computed after their request's end.", wasted)
