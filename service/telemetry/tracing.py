"""One OpenTelemetry span for each call, with the `gen_ai.*` attributes, sent over OTLP/gRPC from a thread."""

from __future__ import annotations

import time
from typing import Any

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import stopline
from service.telemetry.ended import EndedCall

_ATTRIBUTES = {
    "request_id": "gen_ai.response.id",
    "max_tokens": "gen_ai.request.max_tokens",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "cached_prompt_tokens": "gen_ai.usage.cache_read.input_tokens",
}


class Tracing:
    def __init__(self, endpoint: str, model: str) -> None:
        ours = Resource.create({"service.name": "stopline", "service.version": stopline.__version__})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer, self._model = self._provider.get_tracer("stopline"), model

    def write(self, call: EndedCall, fields: dict[str, Any]) -> None:
        """The span is made when the call has ended, so a running one costs nothing."""
        attributes = {
            _ATTRIBUTES.get(name, f"stopline.{name}"): value for name, value in fields.items() if value is not None
        }
        attributes |= {
            "gen_ai.operation.name": call.operation,
            "gen_ai.provider.name": "stopline",
            "gen_ai.request.model": self._model,
        }
        if call.accepted:
            sampling = call.accepted.sampling
            for name in ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty"):
                attributes[f"gen_ai.request.{name}"] = getattr(sampling, name)
            if sampling.seed < 2**63:
                attributes["gen_ai.request.seed"] = sampling.seed
        if call.finish is not None:
            attributes["gen_ai.response.model"] = self._model
            # Beside `stopline.reasoning_tokens`, which queries may rely on.
            attributes["gen_ai.usage.reasoning.output_tokens"] = call.finish.usage.reasoning_tokens
            # The conventions' word for a turn that asks for tools, whichever token then ended it.
            asks = call.finish.tool_calls and not call.finish.truncated
            attributes["gen_ai.response.finish_reasons"] = ["tool_call" if asks else fields["reason"].lower()]
        if failed := fields["status"] != "OK":
            attributes["error.type"] = fields["status"]
        parent = TraceContextTextMapPropagator().extract({"traceparent": call.traceparent or ""})
        began = time.time_ns() - int(fields["seconds"] * 1e9)
        span = self._tracer.start_span(
            f"{call.operation} {self._model}", parent, SpanKind.SERVER, attributes, None, began
        )
        if failed:
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
