"""The entry point for gRPC and HTTP calls: it admits and validates each one, and starts its request actor."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import trio

from actors.closings import Closings
from actors.drafter import Drafter
from actors.link import Link
from actors.request import ModelFault, RequestConfig, run_request
from service.calls import footprint
from service.calls.admission import Admission
from service.calls.call import Call, Wake
from service.calls.counting import Counted, count_tokens
from service.calls.group import CallGroup, Prompt, work_for
from service.calls.memory import Memory
from service.calls.replay import catch_up, stoppable
from service.calls.validation import Request, later_choice, read_request
from service.calls.weights import rule_bytes
from service.errors import CallError, Status, log_fault
from service.model.loaded import LoadedModel
from service.network.callers import Caller
from service.processes.compiler import Compiler
from service.telemetry.records import Records
from service.threads import SMALL_BYTES, Threads
from stopline.v1 import generation_pb2 as pb
from stopping import Generation, InvalidRequest, Progress, Reason
from stopping.errors import Field, Phrase
from stopping.formats.originals import MOST_COPIES
from stopping.request import Compiled

log = logging.getLogger("stopline")
Result = TypeVar("Result")

# How long after a time limit the step in flight is still waited for, so that its work is not thrown away.
STEP_GRACE = 0.1
# A Finish is sent ahead of a deadline by this share of the time allowed, within these bounds in seconds. With
# land_on_time, it is also sent that far ahead of max_time_ms.
DEADLINE_SHARE, LEAST_MARGIN, MOST_MARGIN = 0.1, 0.03, 0.25
# The commands wait while they get exactly these words, so they can never change.
_LOADING = "the model is still loading"
# Seconds in which every other waiting command polls once more.
_LAST_POLLS = 0.3
_NO_TIME_LIMIT = Phrase(
    Field("stopping.land_on_time"), " has no time to keep: set ", Field("stopping.max_time_ms"), " or a gRPC deadline"
)


class Dispatcher:
    """Owns every open call, from its admission until its record is written."""

    def __init__(
        self,
        nursery: trio.Nursery,
        link: Link,
        compiler: Compiler,
        admission: Admission,
        memory: Memory,
        records: Records,
        stall_timeout: float,
    ) -> None:
        self._nursery, self._link, self._compiler = nursery, link, compiler
        self._admission, self._records, self._stall_timeout = admission, records, stall_timeout
        self._loaded: LoadedModel | None = None
        self._refusal: str | None = _LOADING
        self._calls: set[Call] = set()
        self._closings = Closings()
        # The transports use these too, for what they do before and after a call.
        self.memory, self.threads = memory, Threads()
        self._idle = trio.Event()
        # Set when a caller asks for the model before it has loaded.
        self._asked_early = trio.Event()

    @property
    def loaded(self) -> LoadedModel:
        """Raises `CallError` until the model has loaded."""
        if self._loaded is None:
            self._asked_early.set()
            raise CallError(Status.UNAVAILABLE, self._refusal or _LOADING)
        return self._loaded

    async def fail_to_load(self, cause: str) -> None:
        """If callers are polling for the model, wait until they have been told `cause`. Call it with a timeout."""
        if self._loaded is None:
            self._refusal = cause
            if self._asked_early.is_set():
                self._asked_early = trio.Event()
                await self._asked_early.wait()
                await trio.sleep(_LAST_POLLS)

    def serve(self, loaded: LoadedModel) -> None:
        """Start to accept calls."""
        self._loaded, self._refusal = loaded, None
        self.memory.suit_cache(loaded.engine.cache_tokens)

    def check_room(self, caller: Caller, calls: int = 1) -> None:
        """Raises `CallError` if so many calls would be refused now, whatever they asked for."""
        if self._refusal:
            raise CallError(Status.UNAVAILABLE, self._refusal)
        self._admission.check(caller.name, calls)

    def open(self, start: pb.Start, group: CallGroup, wake: Wake, time_left: float | None = None) -> Call:
        """Start a call, which the transport must `drop` in the end. May be used from asyncio code on this thread.

        A call that is refused at once is returned already over, and `wake` is not called. Admitting a group's first
        call admits the whole group, and that call must have started before the group's next one is opened.
        """
        prompt, stall_timeout = group.prompt_of(start), self._stall_timeout if group.streamed else None
        call = Call(group, prompt, wake, stall_timeout, self._records.metrics)
        try:
            if self._refusal or not group.request:
                self.check_room(group.caller)
            self._admission.enter(call)
        except CallError as error:
            call.error = error
            self._record(call)
        else:
            self._calls.add(call)
            self._nursery.start_soon(self._run, call, prompt.choices, time_left)
            prompt.choices += 1
        return call

    async def tokenize(self, start: pb.Start, caller: Caller, reply: Callable[[Counted], Result]) -> Result:
        """Tokenize a start's input and return `reply` of the result, both in a worker thread. Raises `CallError`."""
        if self._refusal:
            raise CallError(Status.UNAVAILABLE, self._refusal)
        loaded = self.loaded
        try:
            return await self.threads.run(caller.name, work_for(start), lambda: reply(count_tokens(start, loaded)))
        except InvalidRequest as error:
            raise CallError.from_invalid(error) from None

    def refuse_new_calls(self, cause: str) -> None:
        self._refusal = cause

    def finish_all(self) -> None:
        """End every open call with the reason SHUTDOWN, which keeps its text and gives it a resume token."""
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

    async def _run(self, call: Call, choice: int, time_left: float | None) -> None:
        """Run one call. Every exception is caught, so that one call's failure cannot end the others."""
        try:
            with call.running():
                await self._generate(call, choice, time_left)
        except CallError as error:
            call.fail(error)
        except InvalidRequest as error:
            call.fail(CallError.from_invalid(error))
        except ModelFault as error:
            log.error("%s", error, extra={"fields": {"request_id": call.id}})
            call.fail(CallError(Status.INTERNAL, str(error)))
        except Exception:
            call.fail(log_fault(call.id))
        finally:
            self._admission.leave(call)
            self._calls.remove(call)
            self._idle.set()
            self._record(call)

    def _record(self, call: Call) -> None:
        self._records.write(call.ended(), self._loaded.tokenizer if self._loaded else None)

    async def _generate(self, call: Call, choice: int, time_left: float | None) -> None:
        arrived, loaded, group = trio.current_time(), self.loaded, call.group
        async with group.setting_up:
            request = await self._read(call.prompt, choice, group)
            # Only a warning, since a caller may set land_on_time on every call and a deadline on only some.
            if request.rules.land_on_time and request.max_time is None and time_left is None:
                request = replace(request, warnings=(*request.warnings, _NO_TIME_LIMIT))
            tokens = request.tokens + request.replay.tokens if request.replay else request.tokens
            self._admission.enqueue(call, len(tokens), request.rules.max_tokens, admitted=bool(group.request))
            group.request = group.request or request
            compiled = await self._compile(call, request)
            call.hold(footprint.choice_bytes(request), "the prompt of each choice")
            begin = partial(_begin, request, tokens, loaded, compiled)
            # Queued as small: its memory is already counted, and a long replay would block the large inputs' threads.
            size = min(call.prompt.work, SMALL_BYTES)
            generation, replayed, drafter = await self.threads.run(group.caller.name, size, begin)
        call.begin(request, generation, loaded.fingerprint, replayed, lambda: self._admission.dequeue(call))
        if call.over:
            return
        end_from, end_at = time_limits(request.max_time, time_left, generation.lands_on_time)
        async with call.prompt.scores.needed(request.scoring) as scoring:
            config = RequestConfig(
                scoring,
                slow=bool(request.rules.format or request.rules.tools),
                end_from=arrived + end_from,
                end_at=arrived + end_at,
                cheap_rows=loaded.engine.capabilities.cheap_rows if loaded.speculates else 0,
                runs_ahead=loaded.runs_ahead,
                streamed=group.streamed,
                closings=self._closings,
            )
            salt = f"{group.caller.name if group.caller.proven else ''}\0{request.cache_salt}".encode()
            prompt_length, sampling = len(request.prompt), request.sampling
            lease = self._link.lease(call.handle, tokens, prompt_length, sampling, scoring, salt, call.standing)
            await run_request(call.inbox, generation, lease, call, config, drafter)

    async def _read(self, prompt: Prompt, choice: int, group: CallGroup) -> Request:
        if prompt.request is None:
            read = partial(read_request, prompt.start, self.loaded, like=group.request)
            request = await self.threads.run(group.caller.name, prompt.work, read)
            scored = " and its log probabilities" if request.scoring.prompt else ""
            group.hold.grow(footprint.prompt_bytes(request), f"the prompt{scored}")
            prompt.request = request
        return later_choice(prompt.request, prompt.start, choice) if choice else prompt.request

    async def _compile(self, call: Call, request: Request) -> Compiled:
        group, rules = call.group, request.rules
        if group.compiled is None:
            compiled = await self._compiler.compile(rules, group.caller.name)
            shared, group.rule_bytes = rule_bytes(rules, compiled)
            group.hold.grow(shared - footprint.format_bytes(compiled), "the stops and tools")
            group.compiled = compiled
        if format := group.compiled.format:
            # Calls share a format's tables if they also have the same stop tokens.
            key = (id(format), rules.stop_token_ids)
            group.hold.share(key, footprint.format_bytes(group.compiled), "the format", MOST_COPIES)
        call.hold(group.rule_bytes, "the stops, format and tools of each choice")
        return group.compiled


def _begin(
    request: Request, tokens: tuple[int, ...], loaded: LoadedModel, compiled: Compiled
) -> tuple[Generation, Progress | None, Drafter | None]:
    with stoppable():
        generation = Generation(loaded.model, request.rules, request.prompt, resume=request.resume, compiled=compiled)
    replayed = catch_up(generation, request.replay) if request.replay else None
    return generation, replayed, Drafter(tokens) if loaded.speculates and not request.rules.format else None


def time_limits(max_time: float | None, time_left: float | None, lands: bool) -> tuple[float, float]:
    """`RequestConfig`'s `end_from` and `end_at`, in seconds from the call's arrival."""
    if lands:
        limits = [limit - _margin(limit) for limit in (max_time, time_left) if limit is not None]
        return math.inf, min(limits, default=math.inf)
    end_from = math.inf if max_time is None else max_time
    end_at = end_from + STEP_GRACE
    if time_left is not None:
        margin = _margin(time_left)
        end_at = min(end_at, time_left - margin)
        end_from = min(end_from, end_at - min(margin, STEP_GRACE, time_left / 4))
    return end_from, end_at


def _margin(allowed: float) -> float:
    return min(max(DEADLINE_SHARE * allowed, LEAST_MARGIN), MOST_MARGIN, allowed / 2)
