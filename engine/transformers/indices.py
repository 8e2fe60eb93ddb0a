"""Uploads a step's index arrays in one copy, since each copy to a GPU has a fixed cost."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def on_device(tables: Sequence[ArrayLike], device: str | torch.device) -> list[Tensor]:
    arrays = [np.asarray(table, np.int64) for table in tables]
    # CUDA has read pageable memory by the time the call returns, so the array need not outlive it.
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays])).to(device, non_blocking=True)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
