"""How kernels are compiled, and where the machine code is kept between starts.

numba does not promise the options below, nor `get_host_cpu_features`, `CFunc` or a `_cache`, so pyproject.toml
bounds its version. There is no public option in place of `_nrt`, without which each panel's product counts references.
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
    """A function's machine code includes all that it calls, so the folder is named after all the kernels' source."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or home, "stopline", hashlib.sha256(source).hexdigest()[:16])
    # A container's user may have no home at all.
    return None if folder.parts[0] == "~" else folder


def kernel(function: Function, inline: bool = False) -> Function:
    """Compile a function that only other kernels call.

    There is no fast-math, so sums keep the order in which they are written; and no reference counting, whose atomic
    operations the threads would fight over.
    """
    options = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=inline, **options)(function))


def inline_kernel(function: Function) -> Function:
    """A kernel that is compiled into its callers. numba passes each array as seven words, which a hot call repeats."""
    return kernel(function, inline=True)


def entry_point(function: Function) -> Function:
    """Compile a kernel that Python calls. It runs without the GIL, and is cached with all that it calls."""
    dispatcher = numba.njit(_nrt=False, error_model="numpy", nogil=True)(function)
    if folder := _cache_folder():
        dispatcher._cache = CodeCache(folder, function)
    return cast(Function, dispatcher)


def routine(name: str, function: Callable[..., None], *arguments: Any) -> CFunc:
    """Compile and cache a kernel that others call by its address, and so need not be compiled with."""
    function.__name__ = function.__qualname__ = name
    compiled = CFunc(function, (arguments, numba.void), {}, {"_nrt": False, "error_model": "numpy"})
    if folder := _cache_folder():
        compiled._cache = CodeCache(folder, function)
    compiled.compile()
    return compiled


def cache_fault(entry: Any) -> str | None:
    """Once an entry point has been called or a routine made, what was wrong with its cache."""
    return entry._cache.fault if isinstance(entry._cache, CodeCache) else None
