"""Square roots of large, nearly singular covariance matrices, for exact draws."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

# Narrow panels skip more of the upper triangle, and many cost launches.
LEAST_WIDTH, MOST_PANELS = 64, 32


class Root(NamedTuple):
    """A Cholesky factor L, as panels of columns from the diagonal down, in half the memory."""

    panels: list[Float[Tensor, "B rows columns"]]

    @staticmethod
    def of(part: Callable[[slice, slice], Tensor], variance: Float[Tensor, "B m"]) -> "Root":
        """`part(rows, columns)` is a copy of part of the matrix.

        Each problem gets the least jitter that it needs, beside its largest `variance`.
        """
        jitter = 1e-12 * variance.amax(1, keepdim=True)
        step = max(LEAST_WIDTH, -(-variance.shape[1] // MOST_PANELS))
        for _ in range(6):
            panels: list[Tensor] = []
            failed = torch.zeros_like(jitter, dtype=torch.bool)
            for start in range(0, variance.shape[1], step):
                block = part(slice(start, None), slice(start, start + step))
                _, height, width = block.shape
                for earlier in panels:
                    block.baddbmm_(left := earlier[:, -height:], left[:, :width].mT, alpha=-1)
                block.diagonal(dim1=1, dim2=2).add_(jitter)
                top, info = torch.linalg.cholesky_ex(block[:, :width])
                rest = torch.linalg.solve_triangular(
                    top.mT, block[:, width:], upper=True, left=False
                )
                panels.append(torch.cat([top, rest], 1))
                failed |= info.bool().unsqueeze(1)
            if not failed.any():
                return Root(panels)
            jitter = torch.where(failed, 100 * jitter, jitter)
        raise ValueError(
            "the kernel is not positive semi-definite, so nothing can be drawn from it"
        )

    def colour(self, standard: Float[Tensor, "*B k m"]) -> Float[Tensor, "*B k m"]:
        """Each row times Lᵀ. A root of one problem serves any number."""
        total = torch.zeros_like(standard)
        parts = standard.split(self.panels[0].shape[2], -1)
        for own, panel in zip(parts, self.panels, strict=True):
            total[..., -panel.shape[1] :] += own @ panel.squeeze(0).mT
        return total

    def dense(self) -> Float[Tensor, "B m m"]:
        m = self.panels[0].shape[1]
        pad = torch.nn.functional.pad
        return torch.cat([pad(panel, (0, 0, m - panel.shape[1], 0)) for panel in self.panels], 2)
