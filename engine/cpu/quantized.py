"""The quantized types that stay packed, and their order in a strip.

A *block* is 32 weights along the depth. Each is an unsigned number u of a few bits, which stands for

    scale * (u - zero)       or       scale * u - minimum

A *span* is one block, or eight in the K types, and has one header for its scales. A strip holds the file's bits and no
more, but side by side for all its columns: a *line* is one field of every column. For Q5_K:

    span:   scale | minimum | three lines of 6-bit factors on those two | block 0 | block 1 | ... | block 7
    block:  quads 0 and 1 | 2 and 3 | 4 and 5 | 6 and 7 | the fifth bits of all eight

A *quad* is four weights in a row, one in each byte of a column's 32-bit word. So one instruction multiplies a quad of
every column by four activations, and no sum ever runs across a register.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_WEIGHTS, QUADS = 32, 8
NIBBLES, ONES = 0x0F0F0F0F, 0x01010101

Bytes = NDArray[np.uint8]
# Each of these has one element for every span of every column.
Field = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Quantized:
    name: str
    bits: int
    # Blocks in a span.
    blocks: int
    # The zero point. None for the types that subtract a minimum instead.
    zero: int | None
    # How many scales a block has.
    parts: int
    # The size of a span's header, for one column.
    header_bytes: int
    # Splits spans in the file's layout, [...][bytes], into the header's fields and the quads.
    split: Callable[[Bytes], tuple[list[Field], list[Field]]]

    @property
    def span_bytes(self) -> int:
        return self.header_bytes + self.blocks * 4 * self.bits

    def fill(self, strips: Bytes, rows: Bytes) -> None:
        """`strips` is [strip][bytes], and `rows` is [strip][column][bytes] as the file has them."""
        count, columns, _ = rows.shape
        header, quads = self.split(rows.reshape(count, columns, -1, self.span_bytes).swapaxes(1, 2))
        lines = [line for first in range(0, len(quads), QUADS) for line in self._join(quads[first : first + QUADS])]
        spans, start = strips.reshape(count, -1, columns * self.span_bytes), 0
        for field in header + lines:
            end = start + columns * field.itemsize
            spans[:, :, start:end].view(field.dtype)[...] = field
            start = end

    def _join(self, quads: list[Field]) -> list[Field]:
        """Pack one block's quads into lines: the low nibbles, and then each quad's 1 or 2 high bits, lowest first."""
        if self.bits == 8:
            return quads
        lines = [quads[first] & NIBBLES | (quads[first + 1] & NIBBLES) << 4 for first in range(0, QUADS, 2)]
        extra = self.bits - 4
        for line in range(extra):
            share = quads[line * QUADS // extra : (line + 1) * QUADS // extra]
            tops = [(quad >> 4 & ONES * (2**extra - 1)) << (extra * place) for place, quad in enumerate(share)]
            lines.append(np.bitwise_or.reduce(tops))
        return lines


def _fields(spans: Bytes, start: int, count: int, dtype: Any = np.uint32) -> list[Field]:
    fields = spans[..., start : start + count * np.dtype(dtype).itemsize].view(dtype)
    return list(np.ascontiguousarray(np.moveaxis(fields, -1, 0)))


def _nibbles(words: list[Field]) -> list[Field]:
    """The files put a run of weights in the low nibbles, and the next run in the high ones."""
    return [word & NIBBLES for word in words] + [word >> 4 & NIBBLES for word in words]


def _split_q8_0(spans: Bytes) -> tuple[list[Field], list[Field]]:
    return _fields(spans, 0, 1, np.uint16), [word ^ np.uint32(ONES << 7) for word in _fields(spans, 2, 8)]


def _split_q4_0(spans: Bytes) -> tuple[list[Field], list[Field]]:
    return _fields(spans, 0, 1, np.uint16), _nibbles(_fields(spans, 2, 4))


def _split_q5_0(spans: Bytes) -> tuple[list[Field], list[Field]]:
    [fifths], lows = _fields(spans, 2, 1), _nibbles(_fields(spans, 6, 4))
    # The multiplication copies the four bits at every seventh position, which puts one at the bottom of each byte.
    quads = [low | ((fifths >> (4 * index) & 15) * 0x204081 & ONES) << 4 for index, low in enumerate(lows)]
    return _fields(spans, 0, 1, np.uint16), quads


def _header_and_nibbles(spans: Bytes, start: int) -> tuple[list[Field], list[Field]]:
    words = _fields(spans, start, 32)
    quads = [quad for first in range(0, 32, QUADS) for quad in _nibbles(words[first : first + QUADS])]
    return _fields(spans, 0, 2, np.uint16) + _fields(spans, 4, 3), quads


def _split_q4_k(spans: Bytes) -> tuple[list[Field], list[Field]]:
    return _header_and_nibbles(spans, 16)


def _split_q5_k(spans: Bytes) -> tuple[list[Field], list[Field]]:
    (header, lows), fifths = _header_and_nibbles(spans, 48), _fields(spans, 16, QUADS)
    return header, [low | (fifths[index % QUADS] >> (index // QUADS) & ONES) << 4 for index, low in enumerate(lows)]


def _split_q6_k(spans: Bytes) -> tuple[list[Field], list[Field]]:
    quads = []
    for half in range(2):
        lows, tops = _nibbles(_fields(spans, 64 * half, 16)), _fields(spans, 128 + 32 * half, QUADS)
        quads += [low | (tops[i % QUADS] >> (i // QUADS * 2) & 3 * ONES) << 4 for i, low in enumerate(lows)]
    return _fields(spans, 208, 1, np.uint16) + _fields(spans, 192, 16, np.int8), quads


QUANTIZED = {
    kind.name: kind
    for kind in (
        Quantized("Q8_0", bits=8, blocks=1, zero=128, parts=1, header_bytes=2, split=_split_q8_0),
        Quantized("Q4_0", bits=4, blocks=1, zero=8, parts=1, header_bytes=2, split=_split_q4_0),
        Quantized("Q5_0", bits=5, blocks=1, zero=16, parts=1, header_bytes=2, split=_split_q5_0),
        Quantized("Q4_K", bits=4, blocks=8, zero=None, parts=1, header_bytes=16, split=_split_q4_k),
        Quantized("Q5_K", bits=5, blocks=8, zero=None, parts=1, header_bytes=16, split=_split_q5_k),
        Quantized("Q6_K", bits=6, blocks=8, zero=32, parts=2, header_bytes=18, split=_split_q6_k),
    )
}
