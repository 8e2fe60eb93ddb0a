"""The decorators that compile kernels, and the location of the kernel cache.

This package uses parts of numba that are not public (the options below, `get_host_cpu_features`, `CFunc` and `_cache`),
so pyproject.toml bounds numba's version. `_nrt=False` turns off reference counting, and has no public equivalent.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc

from engine.cpu.code_cache import CodeCache

Function = TypeVar("Function", bound=Callable[..., Any])


def _cache_folder() -> Path | None:
    """The folder is named by a hash of this whole package, since a kernel's machine code includes all that it calls."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or home, "stopline", hashlib.sha256(source).hexdigest()[:16])
    # A container's user may have no home at all.
    return None if folder.parts[0] == "~" else folder


def kernel(function: Function, inline: bool = False) -> Function:
    """Compile a function that only other kernels call.

    Fast-math is off, so that sums keep the order in which they are written. Reference counting is off, because the
    threads would contend on its atomic operations.
    """
    options = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=inline, **options)(function))


def inline_kernel(function: Function) -> Function:
    """A kernel that is inlined into its callers. Calls are costly, because numba passes each array as seven words."""
    return kernel(function, inline=True)


def entry_point(function: Function) -> Function:
    """Compile a kernel that Python calls. It runs without the GIL, and is cached with all that it calls."""
    dispatcher = numba.njit(_nrt=False, error_model="numpy", nogil=True)(function)
    if folder := _cache_folder():
        dispatcher._cache = CodeCache(folder, function)
    return cast(Function, dispatcher)


def routine(name: str, function: Callable[..., None], *arguments: Any) -> CFunc:
    """Compile and cache a kernel that is called through its address, and so is compiled apart from its callers."""
    function.__name__ = function.__qualname__ = name
    compiled = CFunc(function, (arguments, numba.void), {}, {"_nrt": False, "error_model": "numpy"})
    if folder := _cache_folder():
        compiled._cache = CodeCache(folder, function)
    compiled.compile()
    return compiled


def cache_fault(entry: Any) -> str | None:
    """What went wrong with a compiled entry point's or routine's cache, as a line for the log, or None."""
    return entry._cache.fault if isinstance(entry._cache, CodeCache) else None
