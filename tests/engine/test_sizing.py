"""Dividing memory, with Qwen3.5-4B's sizes: 8 attention layers, 24 recurrent ones, and a context of 262,144."""

import re
from types import SimpleNamespace

import pytest

from engine.backend import BLOCK, CPU_CAPABILITIES, CPU_SIZING, GPU_CAPABILITIES, GPU_SIZING, CannotServe
from engine.sizing import HEADROOM, size_memory

GB = 10**9


def qwen(free, on_gpu=False, state_bytes=53_000_000):
    return SimpleNamespace(
        context=262_144,
        cache_bytes_per_token=32_768 if on_gpu else 65_536,
        state_bytes=state_bytes,
        sizing=GPU_SIZING if on_gpu else CPU_SIZING,
        capabilities=GPU_CAPABILITIES if on_gpu else CPU_CAPABILITIES,
        free_memory=lambda: free + HEADROOM,
    )


def size(backend, max_context=None, report=lambda news: None):
    return size_memory(backend, max_context, None, 256, report)


@pytest.mark.parametrize("free", [11 * GB, 14 * GB, 70 * GB])
def test_states_leave_a_gpu_its_room_for_activations(free):
    backend = qwen(free, on_gpu=True)
    sizes = size(backend)
    taken = sizes.blocks * BLOCK * backend.cache_bytes_per_token + sizes.slots * backend.state_bytes
    assert free - taken >= GB
    assert sizes.seats >= 8


@pytest.mark.parametrize("state_bytes", [0, 53_000_000])
@pytest.mark.parametrize("free", [2 * GB, 7 * GB])
def test_a_context_that_does_not_fit_is_refused_with_one_that_does(free, state_bytes):
    backend = qwen(free, state_bytes=state_bytes)
    with pytest.raises(CannotServe, match=r"lower --max-context, to \d+ for example") as refusal:
        size(backend)
    context = int(re.findall(r"\d+", str(refusal.value))[-1])
    assert context >= 4096
    assert size(backend, context).seats >= 4


def test_a_context_that_crowds_out_the_states_is_warned_of():
    news = []
    assert size(qwen(17_300_000_000), report=news.append).seats == 1
    assert re.fullmatch(r"warning: .*at once.*: lower --max-context, to \d+ for example", news[-1])
