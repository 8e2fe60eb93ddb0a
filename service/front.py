"""The front: where every transport's calls come in, are checked, and get a request actor."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

import trio

from actors.drafter import Drafter
from actors.link import Link
from actors.request import ModelFault, Terms, run_request
from service.call import Call
from service.compiler import Compiler
from service.errors import CallError, Status
from service.metrics import DROPPED, Metrics
from service.served import Served
from service.validation import Request, read_request
from stopline.v1 import generation_pb2 as pb
from stopping import Generation, InvalidRequest, Reason
from stopping.request import Compiled

log = logging.getLogger("stopline")

# How long after a time limit the step in flight is still waited for, so that its work is not thrown away.
STEP_GRACE = 0.1
# A Finish goes out ahead of a deadline by this share of the time allowed, within these bounds in seconds.
DEADLINE_SHARE, LEAST_MARGIN, MOST_MARGIN = 0.1, 0.03, 0.25
# Up to this many rows, a step's time is mostly that of reading the weights.
CHEAP_ROWS = {"cpu": 6, "cuda": 16}


class Front:
    def __init__(self, nursery: trio.Nursery, link: Link, metrics: Metrics, compiler: Compiler) -> None:
        self._nursery, self._link, self._metrics, self._compiler = nursery, link, metrics, compiler
        self._served: Served | None = None
        self._refusal: str | None = "the model is still loading"
        self._calls: set[Call] = set()
        self._idle = trio.Event()

    @property
    def served(self) -> Served:
        if self._served is None:
            raise CallError(Status.UNAVAILABLE, "the model is still loading")
        return self._served

    def serve(self, served: Served) -> None:
        self._served, self._refusal = served, None

    def open(self, start: pb.Start, time_left: float | None, wake: Callable[[], None], streaming: bool) -> Call:
        """Start a call, which the transport must `drop` in the end. May be used from asyncio code on this thread."""
        call = Call(wake, streaming, self._metrics)
        if self._refusal:
            call.fail(CallError(Status.UNAVAILABLE, self._refusal))
            self._record(call)
        else:
            self._calls.add(call)
            self._nursery.start_soon(self._run, call, start, time_left)
        return call

    def refuse_new_calls(self, cause: str) -> None:
        self._refusal = cause

    def finish_all(self) -> None:
        for call in self._calls:
            call.end(Reason.SHUTDOWN)

    def fail_all(self, cause: str) -> None:
        self.refuse_new_calls(cause)
        for call in self._calls:
            call.fail(CallError(Status.UNAVAILABLE, cause))

    async def wait_until_idle(self) -> None:
        while self._calls:
            self._idle = trio.Event()
            await self._idle.wait()

    async def _run(self, call: Call, start: pb.Start, time_left: float | None) -> None:
        """A call's failure is that call's alone."""
        try:
            with call.scope, call.inbox:
                await self._generate(call, start, time_left)
        except InvalidRequest as error:
            call.fail(CallError(Status.INVALID_ARGUMENT, str(error)))
        except ModelFault as error:
            log.error("request %s failed: %s", call.id, error)
            call.fail(CallError(Status.INTERNAL, str(error)))
        except Exception:
            log.exception("request %s failed", call.id)
            call.fail(CallError(Status.INTERNAL, f"the server failed; its log has the cause under request {call.id}"))
        finally:
            self._calls.remove(call)
            self._idle.set()
            self._record(call)

    async def _generate(self, call: Call, start: pb.Start, time_left: float | None) -> None:
        arrived, served = trio.current_time(), self.served
        request = await trio.to_thread.run_sync(read_request, start, served, abandon_on_cancel=True)
        compiled = await self._compiler.compile(request.rules)
        generation, drafter = await trio.to_thread.run_sync(_begin, request, served, compiled, abandon_on_cancel=True)
        call.begin(request, generation, served.fingerprint)
        salt = request.cache_salt.encode()
        lease = self._link.lease(
            call.handle, request.tokens, len(request.prompt), request.sampling, request.scoring, salt
        )
        await run_request(call.inbox, generation, lease, call, _terms(request, served, arrived, time_left), drafter)

    def _record(self, call: Call) -> None:
        if call.finish is not None:
            reason = pb.FinishReason.Name(call.finish.reason).removeprefix("FINISH_REASON_")
            self._metrics.finished.labels(reason.lower()).inc()
        else:
            self._metrics.failed.labels((call.error.status.name if call.error else DROPPED).lower()).inc()


def _begin(request: Request, served: Served, compiled: Compiled) -> tuple[Generation, Drafter | None]:
    generation = Generation(served.model, request.rules, request.prompt, resume=request.resume, compiled=compiled)
    return generation, Drafter(request.tokens) if served.speculates and not request.rules.format else None


def _terms(request: Request, served: Served, arrived: float, time_left: float | None) -> Terms:
    end_from = math.inf if request.max_time is None else arrived + request.max_time
    end_at = end_from + STEP_GRACE
    if time_left is not None:
        margin = min(max(DEADLINE_SHARE * time_left, LEAST_MARGIN), MOST_MARGIN, time_left / 2)
        end_at = min(end_at, arrived + time_left - margin)
        end_from = min(end_from, end_at - min(margin, STEP_GRACE, time_left / 4))
    return Terms(
        request.scoring,
        slow=request.rules.format is not None,
        end_from=end_from,
        end_at=end_at,
        runs_ahead=served.runs_ahead,
        cheap_rows=CHEAP_ROWS[served.engine.device] if served.speculates else 0,
    )
