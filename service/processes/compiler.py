"""Compiles a request's stop patterns, format and tools in a worker process, and caches the results."""

from __future__ import annotations

import copy
import sys
from dataclasses import replace
from functools import partial

from service.heap import allocated_bytes
from service.processes.cache import Cache
from service.processes.tool_compiler import ENTRY_BYTES, ToolCompiler
from service.processes.workers import LIMITS, Workers
from stopping import Format, InvalidRequest, Rules
from stopping.errors import invalid
from stopping.formats.rehearsal import single_bytes
from stopping.request import Compiled, compile_rules

MOST_CACHED_BYTES = 48 << 20
MOST_MATCHER_BYTES = 64 << 20
# Compiled patterns take up to so many times the memory of their pickle.
_UNPICKLED = 8


class Compiler:
    def __init__(self) -> None:
        self._workers = Workers()
        self._tools = ToolCompiler(self._workers)
        self._cache: Cache[tuple[tuple[str, ...], Format | None], Compiled | InvalidRequest] = Cache(MOST_CACHED_BYTES)

    async def compile(self, rules: Rules, caller: str = "") -> Compiled:
        """Raises `InvalidRequest`. If this is cancelled, the worker is killed."""
        patterns, format = rules.stop_patterns, rules.format
        compiled = await self._compile(patterns, format, caller) if patterns or format else Compiled()
        return compiled._replace(tools=await self._tools.compile(rules.tools, caller)) if rules.tools else compiled

    async def aclose(self) -> None:
        await self._workers.aclose()

    async def _compile(self, patterns: tuple[str, ...], format: Format | None, caller: str) -> Compiled:
        key = (patterns, format)
        async with self._cache.claiming([key], caller) as known:
            if (result := known.get(key)) is None:
                async with self._workers.batch([partial(_compile_and_weigh, *key)], caller) as batch:
                    done = await batch.next()
                field = f"format.{format.kind}" if format else "stopping.stop_patterns"
                too_costly = f" is too costly to compile ({LIMITS}): simplify it"
                result = done.result or invalid(field, too_costly)
                held = result.format.held_bytes if isinstance(result, Compiled) and result.format else 0
                sources = sum(map(sys.getsizeof, (*patterns, format.source if format else "")))
                self._cache.put(key, result, ENTRY_BYTES + sources + (held or _UNPICKLED * done.size), caller)
        if isinstance(result, InvalidRequest):
            # Raise a copy, or the cached error would keep every caller's traceback.
            raise copy.copy(result)
        return result


def _compile_and_weigh(patterns: tuple[str, ...], format: Format | None) -> Compiled:
    """Runs in a worker. A grammar of a few lines can need a matcher of any size, so one is built and measured."""
    compiled = compile_rules(patterns, format)
    if not compiled.format or compiled.format.format.kind != "grammar":
        return compiled
    before = allocated_bytes()
    matcher = single_bytes().matcher(compiled.format.lark)
    matcher.compute_bitmask()
    if (size := allocated_bytes() - before) > MOST_MATCHER_BYTES:
        cause = f" needs {size >> 20} MiB to match but the limit is {MOST_MATCHER_BYTES >> 20} MiB"
        raise invalid("format.grammar", cause, ": shorten its terminals")
    return compiled._replace(format=replace(compiled.format, matcher_bytes=max(0, size)))
