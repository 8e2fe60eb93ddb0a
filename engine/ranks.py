"""The processes that share one model, as a back end sees them. Each holds a slice of every layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Ranks:
    """A process that holds the whole model. A group of several has the same methods, which all call in one order."""

    rank, size, local_rank = 0, 1, 0
    # How many ranks, this one included, draw on its host's memory, and on its cores.
    sharing_memory = sharing_cores = 1

    def use_device(self, device: str) -> None:
        """Say where the tensors will be. Comes before any `sum`."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank. A value is plain data."""
        return [value]

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up the ranks' tensors in place, and return the result. A CUDA graph can record this."""
        return tensor

    def all_agree(self, passed: bool) -> bool:
        """Whether a check passed on every rank. They take a fast path together or not at all."""
        return all(self.gather(passed))


ALONE = Ranks()
