"""Products with a lower triangular W that skip most of its zeros. torch has no such routine."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

MOST_PANELS, LEAST_ROWS = 8, 32
# k panels repay their extra operations from k² times this many multiplications.
CPU_WORK, CUDA_WORK = 2**19, 2**28
# From here a product is a third quicker with the points along its rows, which fill BLAS's tiles.
MANY_POINTS = 64


class Triangle:
    """W as panels of rows, each cut off after the diagonal, for use on points like `x`."""

    def __init__(self, whitener: Float[Tensor, "B n n"], x: Float[Tensor, "B m d"]) -> None:
        (problems, m, _), n = x.shape, whitener.shape[1]
        worth = math.isqrt(problems * m * n * n // (CUDA_WORK if x.is_cuda else CPU_WORK))
        panels = [whitener]
        if (count := min(worth, n // LEAST_ROWS, MOST_PANELS)) > 1:
            rows = -(-n // (8 * count)) * 8
            panels = [whitener[:, top : top + rows, : top + rows] for top in range(0, n, rows)]
        *self._upper, self._last = (panel.to(x.dtype) for panel in panels)
        self._transposed = self._last.mT

    def whiten(self, c: Float[Tensor, "B m n"]) -> Float[Tensor, "B m n"]:
        """W c for each row c."""
        last = torch.bmm(c, self._transposed)
        if not self._upper:
            return last
        parts = [torch.bmm(c[..., : panel.shape[2]], panel.mT) for panel in self._upper]
        return torch.cat([*parts, last], 2)

    def norm(self, c: Float[Tensor, "B m n"]) -> Float[Tensor, "B m 1"]:
        """|W c|"""
        if c.shape[1] < MANY_POINTS:
            return torch.linalg.vector_norm(self.whiten(c), 2, -1, True)
        total = torch.bmm(self._last, c.mT).square_().sum(1)
        for panel in self._upper:
            total += torch.bmm(panel, c.mT[:, : panel.shape[2]]).square_().sum(1)
        return total.sqrt_().unsqueeze(2)

    def subtracted(self, start: Tensor, z: Float[Tensor, "B m n"]) -> Float[Tensor, "B m n"]:
        """start - Wᵀ z for each row z."""
        last = z[..., -self._last.shape[1] :] if self._upper else z
        total = torch.baddbmm(start, last, self._last, alpha=-1)
        for panel in self._upper:
            _, rows, end = panel.shape
            total[..., :end].sub_(torch.bmm(z[..., end - rows : end], panel))
        return total
