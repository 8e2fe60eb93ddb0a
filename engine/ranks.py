"""The interface through which a back end talks to the other tensor-parallel processes, called *ranks*."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Ranks:
    """The default: one process that holds the whole model.

    `engine.parallel.group.Group` overrides these methods with collectives, which every rank must call in the same
    order.
    """

    rank, size, local_rank = 0, 1, 0
    # How many ranks, this one included, share this host's memory, and how many share the same cores.
    sharing_memory = sharing_cores = 1

    def use_device(self, device: str) -> None:
        """Name the device that tensors will be on. Call this before any `sum`."""

    def gather(self, value: Any) -> list[Any]:
        """All-gather: returns every rank's value, in order of rank. Values must be plain data."""
        return [value]

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce the tensor in place, and return it. A CUDA graph can capture this."""
        return tensor

    def all_agree(self, passed: bool) -> bool:
        """Whether a check passed on every rank, so that all use a fast path or none does."""
        return all(self.gather(passed))


ALONE = Ranks()
