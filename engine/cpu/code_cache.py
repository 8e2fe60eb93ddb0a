"""A disk cache for compiled kernels that survives damaged files and unwritable folders.

It replaces numba's own cache, in which a damaged file stops every start and a flipped bit would be executed. Here each
compiled function is one file, with no index: a SHA-256 of its name and contents, and then the contents. The worst that
a fault can cause is a recompile.
"""

from __future__ import annotations

import hashlib
import pickle
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

DIGEST_BYTES = 32


class CodeCache:
    """The cache of one function. The methods are those that numba's dispatcher calls."""

    def __init__(self, folder: Path, function: Any) -> None:
        self.cache_path: Path = folder / function.__name__
        self._bytecode = function.__code__.co_code
        self._damage = self._unwritable = ""

    @property
    def fault(self) -> str | None:
        """One line for the operator, if anything was wrong."""
        faults = [f"could not be read ({self._damage}), so the kernels were compiled again"] if self._damage else []
        if self._unwritable:
            way_out = "until there is room, or NUMBA_CACHE_DIR names a folder that can be written"
            faults.append(f"cannot be written ({self._unwritable}): every start will compile the kernels {way_out}")
        return f"the kernel cache in {self.cache_path.parent} {', and '.join(faults)}" if faults else None

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self._path(signature, context.codegen())
        try:
            if not path.exists():
                return None
            stored = path.read_bytes() if path.is_file() else b""
            contents = stored[DIGEST_BYTES:]
            if stored[:DIGEST_BYTES] == _digest(path, contents):
                return CompileResult._rebuild(context, *pickle.loads(contents))
            self._damage = "a file is damaged"
        except Exception as error:
            self._damage = _cause(error)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # Code with dynamic globals holds addresses that are valid only in this process.
        if compiled.library.has_dynamic_globals:
            return
        path, contents = self._path(signature, compiled.codegen), dumps(compiled._reduce())
        # Other servers may share the folder, and must never see half a file.
        draft = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            self._make_way(path)
            draft.write_bytes(_digest(path, contents) + contents)
            draft.replace(path)
        except OSError as error:
            self._unwritable = _cause(error)
            with suppress(OSError):
                draft.unlink()

    def _make_way(self, path: Path) -> None:
        for folder in (self.cache_path.parent, self.cache_path):
            if folder.is_file():
                folder.unlink()
        self.cache_path.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.rmtree(path)

    def _path(self, signature: Any, codegen: Any) -> Path:
        versions = (sys.implementation.cache_tag, sys.abiflags, numba.__version__, llvmlite.__version__)
        # The key includes the name, because two forms' routines have the same bytecode and signature.
        key = (versions, codegen.magic_tuple(), self.cache_path.name, self._bytecode, str(signature))
        return self.cache_path / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.nbc"


def _digest(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def _cause(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or type(error).__name__
