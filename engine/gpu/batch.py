"""Converts a step's chunks to the arrays that the Triton kernels read.

Each token is a *row*. Attention takes rows in *tiles*, each described by four numbers: its first row, its number of
rows, where the sequence's block table starts in `blocks`, and the first row's position. A short chunk (a decoded token
and its draft) has one tile for each row. A prefill chunk is cut into tiles large enough to fill the tensor cores.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from engine.backend import BLOCK, Chunk
from engine.gpu.staging import Arrays

SHORT_CHUNK = 8


@dataclass(frozen=True, slots=True)
class StepTensors:
    # For each row. The slot is block * BLOCK + offset, or -1 for padding, which is not cached.
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    # The rows that need logits.
    wanted: Tensor
    decode_tiles: Tensor
    prefill_tiles: Tensor
    blocks: Tensor


def lay_out(chunks: Sequence[Chunk], tile_rows: int, padded_to: int = 0) -> Arrays:
    """The fields of a `StepTensors`, padded to `padded_to` rows.

    If all chunks are short, only the last field's length then varies, so the others keep the addresses that a graph
    needs.
    """
    tokens, positions, slots, wanted, decode, prefill, blocks = (array("i") for _ in range(7))
    for chunk in chunks:
        row, count, start = len(tokens), len(chunk.tokens), chunk.start
        if count == 1 and chunk.wanted:
            # Most chunks of a large step are one decoded token.
            tokens.append(chunk.tokens[0])
            positions.append(start)
            slots.append(chunk.blocks[start // BLOCK] * BLOCK + start % BLOCK)
            wanted.append(row)
            decode.fromlist([row, 1, len(blocks), start])
            blocks += _as_array(chunk.blocks)
            continue
        tokens.extend(chunk.tokens)
        positions.extend(range(start, start + count))
        slots.extend([chunk.blocks[p // BLOCK] * BLOCK + p % BLOCK for p in range(start, start + count)])
        wanted.extend(range(row + count - chunk.wanted, row + count))
        tiles, each = (decode, 1) if count <= SHORT_CHUNK else (prefill, tile_rows)
        # Later rows have more keys to read, so their tiles are launched first.
        for first in reversed(range(0, count, each)):
            tiles.extend((row + first, min(each, count - first), len(blocks), start + first))
        blocks += _as_array(chunk.blocks)
    for row in range(len(tokens), padded_to):
        tokens.append(0)
        positions.append(0)
        slots.append(-1)
        # A row before position 0 has no keys.
        decode.extend((row, 1, 0, -1))
    wanted.extend([0] * (padded_to - len(wanted)))
    return {
        "tokens": np.array(tokens, np.int32),
        "positions": np.array(positions, np.int32),
        "slots": np.array(slots, np.int32),
        "wanted": np.array(wanted, np.int32),
        "decode_tiles": np.array(decode, np.int32).reshape(-1, 4),
        "prefill_tiles": np.array(prefill, np.int32).reshape(-1, 4),
        "blocks": np.array(blocks, np.int32),
    }


def _as_array(blocks: Sequence[int]) -> array[int]:
    return blocks if isinstance(blocks, array) else array("i", blocks)
