"""The costly part of a request's rules: its patterns, its format and its tools, from a cache or a worker process."""

from __future__ import annotations

import copy
from functools import partial

from service.processes.cache import Cache
from service.processes.tool_compiler import ToolCompiler
from service.processes.workers import CPU_SECONDS, Workers
from stopping import Format, InvalidRequest, Rules
from stopping.errors import invalid
from stopping.request import Compiled, compile_rules

MOST_CACHED_BYTES = 16 << 20


class Compiler:
    def __init__(self) -> None:
        self._workers = Workers()
        self._tools = ToolCompiler(self._workers)
        self._cache: Cache[tuple[tuple[str, ...], Format | None], Compiled | InvalidRequest] = Cache(MOST_CACHED_BYTES)

    async def compile(self, rules: Rules) -> Compiled:
        """Raises `InvalidRequest`. If this is cancelled, the worker is killed."""
        patterns, format = rules.stop_patterns, rules.format
        compiled = await self._compile(patterns, format) if patterns or format else Compiled()
        return compiled._replace(tools=await self._tools.compile(rules.tools)) if rules.tools else compiled

    async def aclose(self) -> None:
        await self._workers.aclose()

    async def _compile(self, patterns: tuple[str, ...], format: Format | None) -> Compiled:
        key = (patterns, format)
        async with self._cache.claiming([key]) as known:
            if (result := known.get(key)) is None:
                async with self._workers.batch([partial(compile_rules, *key)]) as batch:
                    done = await batch.next()
                field = f"format.{format.kind}" if format else "stopping.stop_patterns"
                too_costly = f" is too costly to compile (the limit is {CPU_SECONDS} s): simplify it"
                result = done.result or invalid(field, too_costly)
                self._cache.put(key, result, done.size + sum(map(len, (*patterns, format.source if format else ""))))
        if isinstance(result, InvalidRequest):
            # A copy, or the cache would keep every caller's traceback.
            raise copy.copy(result)
        return result
