"""Lets all ranks fall back from a fast path together, and words the log line about FP8. None of this needs Triton."""

from __future__ import annotations

from collections.abc import Callable

import torch

from engine.backend import gigabytes, one_line
from engine.gpu.support import FailedCheck
from engine.ranks import Ranks

# The first compute capability with instructions that convert FP8.
FP8_CAPABILITY = (8, 9)


def failure(check: Callable[[], None], ranks: Ranks) -> str | None:
    """Run `check` on every rank. Returns why it failed, here or on another rank, or None if it passed on all."""
    cause = None
    try:
        check()
    except Exception as error:
        cause = one_line(error)
    return None if ranks.all_agree(cause is None) else cause or "on another rank"


def require_fp8(device: str) -> None:
    if (found := _capability(device)) < FP8_CAPABILITY:
        raise FailedCheck("they need compute capability {}.{}, and this GPU has {}.{}".format(*FP8_CAPABILITY, *found))


def fp8_news(stored: int, widened: int, cause: str | None, dtype: torch.dtype, size: int) -> str:
    """The log line that says how many FP8 matrices were widened, why, and how much memory all the weights take."""
    bits, take = f"{8 * dtype.itemsize} bits", f"take {gigabytes(size)}"
    if cause:
        return f"warning: FP8 products cannot be used ({cause}), so the weights are widened to {bits} and {take}"
    if widened:
        return f"{widened} of {stored} FP8 matrices are widened to {bits}, and the weights {take}"
    return f"FP8 weights stay in 8 bits, and the weights {take}"


def _capability(device: str) -> tuple[int, int]:
    """A CPU counts as capable, because Triton's interpreter supports every type."""
    return FP8_CAPABILITY if device == "cpu" else torch.cuda.get_device_capability(device)
