"""The processes that share one model, as a back end sees them. Each holds a slice of every layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Ranks:
    """A process that holds the whole model. A group of several has the same methods, which all call in one order."""

    rank, size = 0, 1

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up the ranks' tensors in place, and return the result. A CUDA graph can record this."""
        return tensor

    def all_agree(self, passed: bool) -> bool:
        """Whether a check passed on every rank. They take a fast path together or not at all."""
        return passed


ALONE = Ranks()
