"""The Triton back end's linear layer, for weights in 16 bits or in FP8."""

from __future__ import annotations

from torch import Tensor

from engine.gpu import fp8
from engine.gpu.loader import Loader
from engine.models.spec import Projection


class Linear:
    """Projections that take the same input, as one product. Their outputs lie side by side, in the order given."""

    def __init__(self, loader: Loader, *projections: Projection) -> None:
        self.matrix, self._bias = loader.matrix(projections), loader.bias(projections)
        self._scratch = None if self.matrix.scales is None else loader.scratch

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[row][inputs] to [row][outputs], in `out` if that is given."""
        return fp8.product(x, self.matrix, self._bias, self._scratch, out)
