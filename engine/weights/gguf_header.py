"""The header of one GGUF file: its keys and values, and where each tensor is.

    "GGUF" | version | counts | key, type, value ... | name, shape, type, offset ... | padding | the tensors, aligned

The types and their sizes come from the gguf package, but its reader is not used. That reader makes two NumPy views of
each string, which for a large vocabulary costs many seconds and hundreds of megabytes, and it trusts every count.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGUFValueType

from engine.backend import CannotServe
from engine.weights.stored import StoredTensor

# Several times what the largest vocabularies need. These bound the memory that a damaged count or length can cost.
MOST_HEADER_BYTES, MOST_VALUES, MOST_ENTRIES = 100_000_000, 4_000_000, 65_536
MOST_DIMENSIONS = 4
_CUT_SHORT = "it is cut short"


@dataclass(frozen=True, slots=True)
class Header:
    # As plain Python: strings, numbers, booleans and lists of them.
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(file: Path, with_tokenizer: bool) -> Header:
    """Every tensor of the result lies within the file. Raises `CannotServe`."""
    try:
        with file.open("rb") as stream:
            _check_opening(file, stream.read(8))
            return _Reader(file, stream).header(with_tokenizer)
    except OSError as error:
        raise CannotServe(f"{file} cannot be read: {error.strerror}") from None
    except ValueError as error:
        cause = "a string is not UTF-8" if isinstance(error, UnicodeError) else error
        raise CannotServe(f"{file} is not a whole GGUF file ({cause}): download it again") from None


def _check_opening(file: Path, opening: bytes) -> None:
    if opening == b"version ":
        raise CannotServe(f"{file} is a Git LFS pointer, not the weights: run git lfs pull")
    if opening.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise CannotServe(f"{file} is a web page, not the weights: download the file that the page links to")
    if opening[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise CannotServe(f"{file} is in GGML's format from before GGUF: convert the model again")
    if len(opening) < 8:
        raise ValueError(_CUT_SHORT if opening else "it is empty")
    if opening[:4] != b"GGUF":
        raise ValueError("it does not begin with GGUF")
    if int.from_bytes(opening[4:], "big") in (1, 2, 3):
        raise CannotServe(f"{file} is for big-endian machines: use the model's little-endian file")
    if (version := int.from_bytes(opening[4:], "little")) not in (2, 3):
        raise CannotServe(f"{file} is GGUF version {version}, but only 2 and 3 are read: convert the model again")


class _Reader:
    """Its methods raise `ValueError` with a clause that names the damage."""

    def __init__(self, file: Path, stream: BinaryIO) -> None:
        self._file, self._stream, self._size = file, stream, file.stat().st_size
        self._position, self._values_left = stream.tell(), MOST_VALUES

    def header(self, with_tokenizer: bool) -> Header:
        tensor_count, key_count = self._unpack("<QQ")
        if max(tensor_count, key_count) > MOST_ENTRIES:
            raise ValueError(f"it claims {tensor_count} tensors and {key_count} keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._name()) in metadata:
                raise ValueError(f"it has {key} twice")
            metadata[key] = self._value(key, keep=with_tokenizer or not key.startswith("tokenizer."))
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        start, expected, tensors = self._position + -self._position % alignment, 0, {}
        # Tensors must be contiguous, so that a damaged type or shape shows up as a wrong offset for the next tensor.
        for offset, name, dtype, shape, size in sorted(entries):
            if offset != expected or name in tensors:
                raise ValueError(f"{name} is out of place")
            if start + offset + size > self._size:
                raise ValueError(_CUT_SHORT)
            tensors[name] = StoredTensor(self._file, dtype, shape, start + offset, size)
            expected += size + -size % alignment
        return Header({key: value for key, value in metadata.items() if value is not None}, tensors)

    def _tensor_entry(self) -> tuple[int, str, str, tuple[int, ...], int]:
        name, (dimensions,) = self._name(), self._unpack("<I")
        if not 1 <= dimensions <= MOST_DIMENSIONS:
            raise ValueError(f"{name} has {dimensions} dimensions")
        # GGUF gives the columns first.
        shape, (number, offset) = self._unpack(f"<{dimensions}Q")[::-1], self._unpack("<IQ")
        if number not in gguf.GGML_QUANT_SIZES:
            raise CannotServe(
                f"{self._file} stores {name} as type {number}, which is unknown: use another type, such as Q4_K_M"
            )
        kind = gguf.GGMLQuantizationType(number)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % block_weights or 0 in shape:
            raise ValueError(f"{name} cannot have the shape {shape} as {kind.name}")
        return offset, name, kind.name, shape, math.prod(shape) // block_weights * block_bytes

    def _value(self, key: str, keep: bool) -> Any:
        (kind,), count = self._unpack("<I"), 1
        if is_list := kind == GGUFValueType.ARRAY:
            kind, count = self._unpack("<IQ")
        self._values_left -= count
        if self._values_left < 0:
            raise ValueError(f"{key} claims {count} values")
        if kind == GGUFValueType.STRING:
            # `general.*` holds names and descriptions, which affect no answer, so invalid UTF-8 there is tolerated.
            errors = "replace" if key.startswith("general.") else "strict"
            strings = (self._string() for _ in range(count))
            values: list[Any] = [string.decode(errors=errors) for string in strings if keep]
        elif kind in gguf.GGUFReader.gguf_scalar_to_np:
            dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
            data = self._take(count * dtype.itemsize)
            values = np.frombuffer(data, dtype).tolist() if keep else []
        else:
            raise ValueError(f"{key} has a value of type {kind}")
        return None if not keep else values if is_list else values[0]

    def _name(self) -> str:
        """Read a key or tensor name. Errors quote it, so it must be short and printable."""
        if len(name := self._string().decode()) > 256 or not name.isprintable():
            raise ValueError("a name in its header is garbled")
        return name

    def _string(self) -> bytes:
        return self._take(int.from_bytes(self._take(8), "little"))

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > MOST_HEADER_BYTES:
            raise ValueError(f"its header claims a length of {count} bytes")
        if self._position > self._size:
            raise ValueError(_CUT_SHORT)
        return self._stream.read(count)
