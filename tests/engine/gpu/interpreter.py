"""Patches to Triton's interpreter, which runs the kernels on a CPU.

Triton is imported late, since it reads TRITON_INTERPRET on import.
"""

import inspect
from dataclasses import replace
from functools import cache

import numpy as np
import torch


def complete(monkeypatch):
    """Make it compute as a GPU does."""
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    # If torch imported Triton first, Triton's own functions, such as tl.sum, were defined for the compiler.
    for module in (tl, tl.standard):
        for name, value in list(vars(module).items()):
            if isinstance(value, triton.JITFunction):
                setattr(module, name, interpreter.InterpretedFunction(value.fn))

    # The interpreter keeps bfloat16 as uint16, and its dot would multiply those as integers.
    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = interpreter.InterpreterBuilder.create_dot
    monkeypatch.setattr(
        interpreter.InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )

    # It also cuts float32 short where a GPU rounds it.
    def converted(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(values, source, target, rounding)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    convert = interpreter._convert_float
    monkeypatch.setattr(interpreter, "_convert_float", converted)


def speed_up(monkeypatch):
    """Leave out work that changes no result, and that takes about half of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It tests every integer sum and product for overflow, and then drops the verdict unless `debug` is set.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # At each call of a function such as tl.sum, it searches whole modules for the built-ins to replace.
    def patch_builtins(owner, builder, scope):
        for name in _builtins_of(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins)

    # It builds a table of all the types for each look-up.
    numpy_type = cache(look_up := interpreter._get_np_dtype)

    def cached_numpy_type(kind):
        return look_up(kind) if kind.scalar.is_ptr() else numpy_type(kind.scalar)

    monkeypatch.setattr(interpreter, "_get_np_dtype", cached_numpy_type)


@cache
def _builtins_of(owner):
    import triton.language as tl

    return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]
