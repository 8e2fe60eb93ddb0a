"""Which attention heads and MLP columns each tensor-parallel rank holds.

As in Megatron, the projections into attention or an MLP are split by outputs, and the projection out of it by inputs.
The ranks' results are then summed. Embeddings, norms, routers and the output head are replicated.
"""

from __future__ import annotations

from dataclasses import dataclass

from engine.backend import CannotServe


@dataclass(frozen=True, slots=True)
class Share:
    rank: int
    size: int

    def of(self, count: int, what: str) -> range:
        """This rank's range of `count` heads or columns.

        Raises `CannotServe`, naming `what`, unless they divide evenly.
        """
        if count % self.size:
            sizes = ", ".join(str(size) for size in range(1, 17) if not count % size)
            raise CannotServe(
                f"--tensor-parallel is {self.size}, which does not divide the model's {count} {what}: "
                f"choose a size that does, such as {sizes}"
            )
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def of_kv_heads(self, count: int) -> range:
        """This rank's KV heads. With fewer KV heads than ranks, neighbouring ranks each keep a copy of the same one."""
        if self.size % count:
            return self.of(count, "KV heads")
        head = self.rank * count // self.size
        return range(head, head + 1)


def scaled(span: range, factor: int, offset: int = 0) -> range:
    return range(offset + span.start * factor, offset + span.stop * factor)
