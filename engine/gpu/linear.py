"""The one matrix product by weights. Whatever changes how weights are stored or split changes this class."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from engine.models.spec import Projection, Weight

# Gives a weight on the device, in the type that the model runs in.
Load = Callable[[Weight], Tensor]


class Linear:
    """Projections that take the same input, as one product. Their outputs lie side by side, in the order given."""

    def __init__(self, load: Load, *projections: Projection) -> None:
        parts = [load(projection.weight) for projection in projections]
        self._weight = (torch.cat(parts) if len(parts) > 1 else parts[0]).T
        self._bias = None
        if any(projection.bias for projection in projections):
            pairs = zip(projections, parts, strict=True)
            self._bias = torch.cat(
                [load(each.bias) if each.bias else part.new_zeros(len(part)) for each, part in pairs]
            )

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[row][inputs] to [row][outputs], in `out` if that is given."""
        if self._bias is None:
            return torch.mm(x, self._weight, out=out)
        return torch.addmm(self._bias, x, self._weight, out=out)
