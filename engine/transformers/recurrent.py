"""Per-sequence recurrent states for the gated-delta layers of transformers' own model classes.

Such a layer mixes tokens in two places, a short convolution and the delta rule, and calls a module-level function for
each. Those two functions are wrapped. Given the `recurrent` argument, which transformers passes down, the wrappers keep
the step's chunks apart. Without it they call the originals. The projections, gates and norms are unchanged.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.activations import ACT2FN

from engine.backend import NO_STATE, CannotServe, Chunk
from engine.transformers.delta import TILE, TILE_BY_CHANNEL, delta_rule
from engine.transformers.indices import on_device
from engine.transformers.tiles import Group, group_tiles

CONVOLUTION = "causal_conv1d_forward"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
# These bound the bytes of a layer's states that are gathered at once. A CPU's allocator reuses only small buffers.
MOST_GATHERED_ON_CPU, MOST_GATHERED_ON_GPU = 16 << 20, 256 << 20


class Slots:
    """Each layer's convolution inputs and state, as [slot][...] in float32, allocated when the layer first runs."""

    def __init__(self, count: int) -> None:
        # A chunk with no state reads the first slot, and discards it.
        self._count = max(count, 1)
        self.inputs: dict[torch.nn.Module, Tensor] = {}
        self.states: dict[torch.nn.Module, Tensor] = {}

    def of(self, kind: dict[torch.nn.Module, Tensor], layer: torch.nn.Module, like: Tensor, *shape: int) -> Tensor:
        if layer not in kind:
            # Left unwritten, so that on a CPU a slot takes memory only once it is used.
            kind[layer] = like.new_empty(self._count, *shape, dtype=torch.float32)
        return kind[layer]

    def bytes_per_slot(self) -> int:
        return sum(tensor[0].nbytes for tensor in (*self.inputs.values(), *self.states.values()))


class _Taps(NamedTuple):
    """Indices into a table of the step's rows, followed by the inputs that came before each chunk."""

    # For each chunk, the slot that it reads. The chunks in `fresh` start from zeros instead.
    sources: Tensor
    fresh: Tensor
    # [tap][row]: the inputs before each row, oldest first.
    earlier: Tensor
    # [save][tap]: the inputs to keep, and for each save its slot.
    saved: Tensor
    targets: Tensor


class Recurrent:
    """One step's chunk boundaries, and the slots that each chunk reads and writes."""

    def __init__(self, chunks: Sequence[Chunk], slots: Slots) -> None:
        self._chunks, self._slots = chunks, slots
        self._taps: dict[int, _Taps] = {}
        self._groups: dict[tuple[int, int], list[Group]] = {}

    def convolve(
        self, conv1d: torch.nn.Conv1d, hidden_states: Tensor, *_: Any, activation: str | None, **__: Any
    ) -> Tensor:
        """Takes and returns [1][channel][row]."""
        # Remember the layer for `apply_rule`, which is called next and is not told which layer it is in.
        self._layer = conv1d
        rows, weights = hidden_states[0].T, conv1d.weight[:, 0].T.contiguous().float()
        if (reach := len(weights) - 1) not in self._taps:
            self._taps[reach] = _taps(self._chunks, reach, rows.device)
        taps, slots = self._taps[reach], self._slots.of(self._slots.inputs, conv1d, rows, reach, rows.shape[1])
        before = slots.index_select(0, taps.sources)
        if len(taps.fresh):
            before.index_fill_(0, taps.fresh, 0)
        table = torch.cat([rows.float(), before.flatten(0, 1)])
        slots.index_copy_(0, taps.targets, table[taps.saved])
        output = table[: len(rows)] * weights[-1]
        for earlier, weight in zip(taps.earlier, weights[:-1], strict=True):
            output.addcmul_(table.index_select(0, earlier), weight)
        if conv1d.bias is not None:
            output += conv1d.bias
        if activation:
            output = ACT2FN[activation](output)
        return output.to(rows.dtype).T[None]

    def apply_rule(
        self, query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        """Takes and returns [1][row][head][size]. `beta` lacks the last axis, and `g` may lack it."""
        slots = self._slots.of(self._slots.states, self._layer, value, value.shape[2], key.shape[3], value.shape[3])
        decay, tile = (g[0], TILE_BY_CHANNEL) if g.ndim == 4 else (g[0, :, :, None], TILE)
        at_once = max(1, (MOST_GATHERED_ON_CPU if slots.is_cpu else MOST_GATHERED_ON_GPU) // slots[0].nbytes)
        if (tile, at_once) not in self._groups:
            self._groups[tile, at_once] = group_tiles(self._chunks, tile, at_once, slots.device)
        groups = self._groups[tile, at_once]
        return delta_rule(query[0], key[0], value[0], decay, beta[0, :, :, None], slots, groups)[None], None


def _taps(chunks: Sequence[Chunk], reach: int, device: torch.device) -> _Taps:
    lengths = np.array([len(chunk.tokens) for chunk in chunks])
    firsts, total = lengths.cumsum() - lengths, lengths.sum()

    def before(chunk: Any, count: Any) -> Any:
        """The last inputs once `count` tokens of `chunk` have run, for arrays of both."""
        chunk, places = chunk[:, None], count[:, None] + np.arange(-reach, 0)
        return places + np.where(places >= 0, firsts[chunk], total + (chunk + 1) * reach)

    owners = np.repeat(np.arange(len(chunks)), lengths)
    saves = [(index, count, slot) for index, chunk in enumerate(chunks) for count, slot in chunk.saves]
    savers, counts, targets = np.array(saves, np.int64).reshape(-1, 3).T
    sources = np.array([chunk.state for chunk in chunks])
    earlier = before(owners, np.arange(total) - firsts[owners]).T
    tables = [sources.clip(0), np.flatnonzero(sources == NO_STATE), earlier, before(savers, counts), targets]
    return _Taps(*on_device(tables, device))


def wrap_delta_layers(model: torch.nn.Module) -> bool:
    """Make the model's gated-delta layers take the `recurrent` argument. Returns whether its code has any."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    rules = [(file, name) for file in files for name in DELTA_RULES if file and name in vars(file)]
    for file, name in rules:
        if CONVOLUTION not in vars(file):
            raise CannotServe(
                f"{type(model).__name__} cannot be served: its code gives no way to replace the convolution of its "
                "delta layers. Upgrade transformers, and do without --trust-remote-code"
            )
        _wrap(file, CONVOLUTION, Recurrent.convolve)
        _wrap(file, name, Recurrent.apply_rule)
    return bool(rules)


def _wrap(file: ModuleType, name: str, ours: Callable[..., Any]) -> None:
    own = getattr(file, name)
    if not (isinstance(own, functools.partial) and own.func is _either):
        setattr(file, name, functools.partial(_either, own, ours))


def _either(
    own: Callable[..., Any], ours: Callable[..., Any], /, *args: Any, recurrent: Recurrent | None = None, **kwargs: Any
) -> Any:
    return own(*args, **kwargs) if recurrent is None else ours(recurrent, *args, **kwargs)
