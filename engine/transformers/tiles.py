"""How a step's chunks are cut up for the delta rule, so that many of them advance together.

A chunk is cut into *tiles*, which also end wherever its state is saved. Chunks with tiles of like length form a group.
Each *round* takes the next tile of every chunk in the group that has one left, and those with most tiles come first:

              round 0   round 1   round 2
    chunk 0   tile 0    tile 3    tile 5
    chunk 1   tile 1    tile 4
    chunk 2   tile 2
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.backend import NO_STATE, Chunk
from engine.transformers.indices import on_device

# Tiles up to this long, such as drafts, are not padded to the length of a prompt's.
SHORT_TILE = 8


class Round(NamedTuple):
    tiles: slice
    # The chunks whose states are saved after this round (None means all of them), and the slots to save them in.
    savers: Tensor | None
    slots: Tensor


class Group(NamedTuple):
    # For each chunk, the slot that it reads. The chunks in `fresh` start from zeros instead.
    sources: Tensor
    fresh: Tensor
    # [tile][token]: rows of the step. Padding repeats one of the tile's own rows, because another's might hold NaN.
    rows: Tensor
    # The flat indices into `rows` of the padding and of the real tokens, and the step's rows for the real tokens.
    padding: Tensor
    real: Tensor
    real_rows: Tensor
    rounds: list[Round]


class _Tile(NamedTuple):
    row: int
    length: int
    slots: list[int]


class _Cut(NamedTuple):
    source: int
    tiles: list[_Tile]


def group_tiles(chunks: Sequence[Chunk], longest: int, most_chunks: int, device: torch.device) -> list[Group]:
    by_width: dict[int, list[_Cut]] = {1: [], SHORT_TILE: [], longest: []}
    row = 0
    for chunk in chunks:
        tiles = list(_tiles(chunk, row, longest))
        width = max(tile.length for tile in tiles)
        by_width[next(limit for limit in by_width if width <= limit)].append(_Cut(chunk.state, tiles))
        row += len(chunk.tokens)
    tables: list[ArrayLike] = []
    rounds = []
    for cuts in by_width.values():
        cuts.sort(key=lambda cut: -len(cut.tiles))
        for first in range(0, len(cuts), most_chunks):
            rounds.append(_lay_out(cuts[first : first + most_chunks], tables))
    sent = iter(on_device(tables, device))
    groups = []
    for each in rounds:
        sources, fresh, rows, padding, real, real_rows = islice(sent, 6)
        steps = [Round(span, None if all_save else next(sent), next(sent)) for span, all_save in each]
        groups.append(Group(sources, fresh, rows, padding, real, real_rows, steps))
    return groups


def _tiles(chunk: Chunk, row: int, longest: int) -> Iterator[_Tile]:
    done = 0
    for end in sorted({len(chunk.tokens), *(count for count, _ in chunk.saves)}):
        while done < end:
            first, done = done, min(end, done + longest)
            yield _Tile(row + first, done - first, [slot for count, slot in chunk.saves if count == done])


def _lay_out(cuts: list[_Cut], tables: list[ArrayLike]) -> list[tuple[slice, bool]]:
    """Add a group's tables, in the order of its fields. Returns each round's tiles, and whether each is saved once."""
    rounds = [[cut.tiles[index] for cut in cuts if index < len(cut.tiles)] for index in range(len(cuts[0].tiles))]
    starts, lengths = np.array([(tile.row, tile.length) for tiles in rounds for tile in tiles]).T[:, :, None]
    offsets = np.arange(lengths.max())
    rows, real = starts + np.minimum(offsets, lengths - 1), offsets < lengths
    sources = np.array([cut.source for cut in cuts])
    tables += [sources.clip(0), np.flatnonzero(sources == NO_STATE)]
    tables += [rows, np.flatnonzero(~real), np.flatnonzero(real), rows[real]]
    spans, first = [], 0
    for tiles in rounds:
        if not (all_save := all(len(tile.slots) == 1 for tile in tiles)):
            tables.append([index for index, tile in enumerate(tiles) for _ in tile.slots])
        tables.append([slot for tile in tiles for slot in tile.slots])
        spans.append((slice(first, first + len(tiles)), all_save))
        first += len(tiles)
    return spans
