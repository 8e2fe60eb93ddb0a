"""Whatever happens to the kernel cache or its disk, a start costs at most the compiling and one line."""

import ctypes
import errno
import os
import resource
import shutil
import struct
from pathlib import Path

import numba
import pytest

from engine.backend import Chunk
from engine.cpu import backend, compiler
from engine.loading import Options, load_backend

NUMBER = 0x1234_5678_9ABC


def add(value):
    return value + NUMBER


def start():
    """Whether the function came from the cache, and the line for the log."""
    entry = compiler.entry_point(add)
    assert entry(1) == NUMBER + 1
    return bool(entry.stats.cache_hits), compiler.cache_fault(entry)


@pytest.fixture
def kept(monkeypatch, tmp_path):
    """The file that a first start leaves."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert start() == (False, None)
    [path] = tmp_path.rglob("*.nbc")
    return path


def flip_a_bit_of_the_code(path):
    number = struct.pack("<q", NUMBER)
    stored = bytearray(path.read_bytes())
    # Some processors take the number in parts.
    stored[stored.index(number) if number in stored else len(stored) // 2] ^= 1
    path.write_bytes(stored)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "garbage": lambda path: path.write_bytes(b"\x80garbage" * 100),
    "a flipped bit": flip_a_bit_of_the_code,
    "a folder": lambda path: (path.unlink(), (path / "inner").mkdir(parents=True)),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_replaced(kept, damage):
    DAMAGE[damage](kept)
    cached, fault = start()
    assert (cached, "compiled again" in fault, "cannot be written" in fault) == (False, True, False)
    assert start() == (True, None)


def test_a_file_that_cannot_be_read_is_replaced(kept, monkeypatch):
    # Permissions would not stop root.
    def read_bytes(path, read=Path.read_bytes):
        if path == kept:
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    with monkeypatch.context() as failing:
        failing.setattr(Path, "read_bytes", read_bytes)
        assert "(Input/output error), so the kernels were compiled again" in start()[1]
    assert start() == (True, None)


@pytest.mark.parametrize("level", [0, 1])
def test_a_file_in_a_folders_place_is_replaced(kept, level):
    shutil.rmtree(kept.parents[level])
    kept.parents[level].touch()
    assert [start(), start()] == [(False, None), (True, None)]


def test_a_full_disk_under_a_damaged_cache_is_one_line_and_leaves_no_half_file(kept):
    kept.write_bytes(b"")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        _, fault = start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("compiled again" in fault, "cannot be written" in fault, "\n" in fault) == (True, True, False)
    assert list(kept.parent.iterdir()) == [kept]


def test_a_folder_that_cannot_be_made_costs_only_the_compiling(kept, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(kept))
    assert "cannot be written (Not a directory)" in start()[1]


def start_routine(name, number):
    """As with the forms, only a closure tells one of these from another. Returns what `start` does."""

    def write(out):
        out[0] = number

    routine, out = compiler.routine(name, write, numba.types.CPointer(numba.int64)), ctypes.c_int64()
    routine.ctypes(ctypes.byref(out))
    assert out.value == number
    return bool(routine.cache_hits), compiler.cache_fault(routine)


def test_a_routine_never_runs_anothers_code_and_its_damaged_file_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert [start_routine("one", 1), start_routine("two", 2)] == [(False, None)] * 2
    one, two = sorted(tmp_path.rglob("*.nbc"))
    shutil.copy(one, two)
    assert "compiled again" in start_routine("two", 2)[1]
    assert [start_routine("one", 1), start_routine("two", 2)] == [(True, None)] * 2


def test_the_fault_is_reported_once_while_loading(tiny_llama, monkeypatch):
    monkeypatch.setattr(backend, "cache_fault", lambda entry: "the cache was damaged")
    news = []
    loaded = load_backend(Options(str(tiny_llama), backend="kernels", threads=1), news.append)
    loaded.allocate(1)
    for _ in range(2):
        loaded.forward([Chunk([0], 0, [0], 1)])
    assert [line for line in news if line.startswith("warning")] == ["warning: the cache was damaged"]
