"""Small linear systems, solved without a wait for the device."""

import torch
from jaxtyping import Float
from torch import Tensor

# Above this, torch may give a batch's LU factorisation to MAGMA, and then waits for its queue.
MOST_LU_ROWS = 16


def solve_positive(
    matrix: Float[Tensor, "B P P"], rhs: Float[Tensor, "B P"]
) -> Float[Tensor, "B P"]:
    """x with `matrix @ x = rhs`, for symmetric positive definite matrices.

    Nothing is raised for a singular matrix: its own x is not finite, and the others are unharmed.
    """
    if not matrix.is_cuda or matrix.shape[-1] <= MOST_LU_ROWS:
        return torch.linalg.solve_ex(matrix, rhs).result
    # `cholesky_solve` goes to MAGMA as well. Triangular solves are cuBLAS's.
    lower, failed = torch.linalg.cholesky_ex(matrix)
    whitened = torch.linalg.solve_triangular(lower, rhs.unsqueeze(2), upper=False)
    x = torch.linalg.solve_triangular(lower.mT, whitened, upper=True).squeeze(2)
    return x.masked_fill(failed.unsqueeze(1) != 0, torch.nan)
