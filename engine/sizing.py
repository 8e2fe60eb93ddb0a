"""Divides the memory that the weights leave free between the KV cache and recurrent states."""

from __future__ import annotations

from typing import NamedTuple

from engine import machine
from engine.backend import BLOCK, Backend, CannotServe, Report, blocks_for, gigabytes
from engine.states import SLOTS_TO_START, SNAPSHOTS_EACH

# Left free for activations, logits and the front end.
HEADROOM = 300_000_000
# On a CPU a slot takes memory only once it is used, so keeping few snapshots of finished requests saves memory.
CPU_IDLE_SNAPSHOTS = 48


class Sizes(NamedTuple):
    context: int
    blocks: int
    # How many requests can run at once.
    seats: int
    # For recurrent states: see `States`.
    slots: int
    idle_snapshots: int


def size_memory(
    backend: Backend, max_context: int | None, cache_tokens: int | None, max_running: int, report: Report
) -> Sizes:
    """Choose the context length and the caches' sizes, and log them. Raises `CannotServe` if they do not fit."""
    context, tokens = max_context or backend.context, cache_tokens
    if context > backend.context:
        raise CannotServe(f"--max-context is {context} but the model's context is {backend.context}: lower it")
    if max_context and tokens and tokens < context:
        raise CannotServe(f"--kv-cache-tokens is {tokens} but --max-context is {context}: it must hold one context")
    free = max(0, backend.free_memory() - HEADROOM)
    least_cache = blocks_for(tokens or context) * BLOCK * backend.cache_bytes_per_token
    slots = _count_slots(backend, free, least_cache, max_running)
    for_states = slots * backend.state_bytes
    if tokens is None:
        useful = backend.sizing.most_cache_tokens or max_running * context
        room = int(free * backend.sizing.cache_share) - for_states
        tokens = max(context, min(useful, room // backend.cache_bytes_per_token // BLOCK * BLOCK))
    context, blocks = min(context, tokens), blocks_for(tokens)
    size = blocks * BLOCK * backend.cache_bytes_per_token
    way_out, roomy = f"lower {'--kv-cache-tokens' if cache_tokens else '--max-context'}", _roomy_tokens(backend, free)
    if roomy:
        way_out += f", to {roomy} for example"
    machine.require_memory(f"a KV cache of {tokens} tokens needs", size, free - for_states, way_out)
    report(f"context of {context} tokens; KV cache of {blocks * BLOCK} tokens, {gigabytes(size)} when full")
    if not slots:
        return Sizes(context, blocks, max_running, 0, 0)
    seats = min(max_running, slots // SLOTS_TO_START)
    report(f"{slots} recurrent states, {gigabytes(for_states)} when full")
    if seats < max_running:
        limit = f"there is memory for the recurrent states of {seats} requests, so no more than that run at once"
        is_crowded_out = slots < _count_slots(backend, free, 0, max_running)
        report(f"warning: {limit}: {way_out}" if is_crowded_out else limit)
    return Sizes(context, blocks, seats, slots, slots if backend.capabilities.accelerated else CPU_IDLE_SNAPSHOTS)


def _roomy_tokens(backend: Backend, free: int) -> int:
    """A size to suggest in errors: a power of two of tokens that fits beside any states. 0 if not even a block fits."""
    room = int(free * backend.sizing.cache_share) // (2 if backend.state_bytes else 1)
    tokens = room // backend.cache_bytes_per_token
    return 1 << (tokens.bit_length() - 1) if tokens >= BLOCK else 0


def _count_slots(backend: Backend, free: int, least_cache: int, max_running: int) -> int:
    """How many state slots to allocate: at most half of the cache's share, and fewer if the KV cache needs the room."""
    if not backend.state_bytes:
        return 0
    machine.require_memory("recurrent states need", SLOTS_TO_START * backend.state_bytes, free, "use a smaller model")
    room = int(min(free // 2, free - least_cache) * backend.sizing.cache_share)
    useful = max_running * (SLOTS_TO_START + SNAPSHOTS_EACH) + CPU_IDLE_SNAPSHOTS
    return max(SLOTS_TO_START, min(useful, room // backend.state_bytes))
