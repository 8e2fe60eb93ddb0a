"""Which heads and which columns of an MLP are one rank's.

A projection into a layer is cut by its outputs, and the projection out of it by its inputs. Each rank's result is then
a part of a sum. Embeddings, norms, routers and the head are whole on every rank.
"""

from __future__ import annotations

from dataclasses import dataclass

from engine.backend import CannotServe


@dataclass(frozen=True, slots=True)
class Share:
    rank: int
    size: int

    def of(self, count: int, what: str) -> range:
        if count % self.size:
            sizes = ", ".join(str(size) for size in range(1, 17) if not count % size)
            raise CannotServe(
                f"--tensor-parallel is {self.size}, which does not divide the model's {count} {what}: "
                f"choose a size that does, such as {sizes}"
            )
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def of_kv_heads(self, count: int) -> range:
        """With fewer KV heads than ranks, neighbours each keep a copy of the one that their query heads read."""
        if self.size % count:
            return self.of(count, "KV heads")
        head = self.rank * count // self.size
        return range(head, head + 1)


def scaled(span: range, factor: int, offset: int = 0) -> range:
    return range(offset + span.start * factor, offset + span.stop * factor)
