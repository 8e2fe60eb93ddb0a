"""A GGUF file's header reads as the gguf package reads it, and a damaged one is a single line."""

import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from engine.backend import CannotServe
from engine.weights.gguf_header import read_header
from engine.weights.gguf_shards import digest_shards, read_shards
from tests.gguf_files import write

KEYS = {
    "general.architecture": "llama",
    "a.count": 7,
    "a.number": 0.5,
    "a.switch": True,
    "a.numbers": [1, -2],
    "tokenizer.ggml.tokens": ["é", "", "b c"],
}
VALUES = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float32)
KINDS = [gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "BF16", "Q4_0", "Q5_1", "Q8_0")]
STORED = {f"as.{kind.name}": (gguf.quantize(VALUES, kind), kind) for kind in KINDS}


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "model.gguf", KEYS, STORED)


def refusal(file):
    with pytest.raises(CannotServe) as raised:
        read_shards(file, with_tokenizer=True)
    assert str(raised.value).isprintable()
    return str(raised.value)


@pytest.mark.parametrize("more", [{}, {"general.alignment": 256}])
def test_keys_and_tensors_are_those_that_the_gguf_package_reads(tmp_path, more):
    file = write(tmp_path / "model.gguf", KEYS | more, STORED)
    header = read_header(file, with_tokenizer=True)
    assert header.metadata == KEYS | more
    assert header.tensors.keys() == STORED.keys()
    for theirs in gguf.GGUFReader(file).tensors:
        ours = header.tensors[theirs.name]
        assert (ours.dtype, ours.shape, ours.offset) == (theirs.tensor_type.name, (3, 64), theirs.data_offset)
        assert np.array_equal(ours.floats(), gguf.dequantize(theirs.data, theirs.tensor_type))


def test_the_engine_keeps_no_tokenizer(file):
    assert KEYS.keys() - read_shards(file).metadata.keys() == {"tokenizer.ggml.tokens"}


def test_a_file_that_is_cut_anywhere_is_refused(file):
    end = max(stored.offset + stored.size for stored in read_shards(file).tensors.values())
    for size in reversed(range(1, end)):
        os.truncate(file, size)
        assert "cut short" in refusal(file)


def test_no_changed_byte_of_a_header_is_a_crash_or_costs_memory(file):
    data, start = file.read_bytes(), min(stored.offset for stored in read_shards(file).tensors.values())
    tracemalloc.start()
    try:
        for place in range(start):
            for value in (0x09, 0xFF):
                file.write_bytes(data[:place] + bytes([value]) + data[place + 1 :])
                try:
                    read_shards(file, with_tokenizer=True)
                except CannotServe as error:
                    assert str(error).isprintable()  # noqa: PT017, since some changes are harmless
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!doctype html><html>", "web page"),
        (b"PK\x03\x04 and so on", "does not begin with GGUF"),
        (b"tjgg\x03\0\0\0", "from before GGUF"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\x04\0\0\0", "version 4"),
    ],
)
def test_another_kind_of_file_is_named(file, content, cause):
    file.write_bytes(content)
    assert cause in refusal(file)


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "cause"),
    [
        (b"GGUF", 4, "Q", 2**40, "claims 1099511627776 tensors"),
        (b"a.numbers", 8, "Q", 10**8, "a.numbers claims 100000000 values"),
        (b"tokenizer.ggml.tokens", 16, "Q", 10**9, "claims a length"),
        (b"tokenizer.ggml.tokens", 24, "B", 0xFF, "not UTF-8"),
        (b"as.Q4_0", 4, "Q", 33, "cannot have the shape"),
        (b"as.Q4_0", 20, "I", 31, "type 31, which is unknown"),
        (b"as.F32", 20, "I", 1, "as.F16 is out of place"),
        (b"as.Q4_0", 24, "Q", 0, "out of place"),
    ],
)
def test_a_wrong_count_type_or_place_is_refused_however_large_the_file(file, after, skip, layout, value, cause):
    data = bytearray(file.read_bytes())
    struct.pack_into(f"<{layout}", data, data.index(after) + len(after) + skip, value)
    file.write_bytes(data)
    os.truncate(file, 2 * 10**9)
    assert cause in refusal(file)


@pytest.mark.parametrize("given", [1, 3])
def test_any_shard_gives_the_whole_model(tmp_path, file, given):
    write(tmp_path / "split.gguf", KEYS, STORED, shards=3)
    header = read_shards(tmp_path / f"split-0000{given}-of-00003.gguf", with_tokenizer=True)
    assert header.metadata.items() > KEYS.items()
    assert digest_shards(header.tensors) == digest_shards(read_shards(file).tensors)


def test_a_missing_foreign_or_renamed_shard_is_refused(tmp_path):
    first = write(tmp_path / "split.gguf", KEYS, STORED, shards=3)
    write(tmp_path / "other.gguf", KEYS, dict([*STORED.items()][:5]), shards=3)
    second = tmp_path / "split-00002-of-00003.gguf"
    second.unlink()
    assert f"{second} is missing" in refusal(first)
    for wrong in ("other-00002-of-00003.gguf", "split-00003-of-00003.gguf"):
        second.write_bytes((tmp_path / wrong).read_bytes())
        assert f"{second} is not shard 2 of the same model" in refusal(first)
    assert "one of several shards" in refusal(first.rename(tmp_path / "renamed.gguf"))
