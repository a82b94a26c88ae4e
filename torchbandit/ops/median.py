"""A median that CUDA also accepts under `torch.use_deterministic_algorithms`."""

import torch
from jaxtyping import Float
from torch import Tensor


def nanmedian(values: Float[Tensor, "B m"]) -> Float[Tensor, "B 1"]:
    """Each row's lower median, leaving out NaN. It is NaN for a row with nothing else."""
    if not (values.is_cuda and torch.are_deterministic_algorithms_enabled()):
        return values.nanmedian(1, keepdim=True).values
    # torch refuses its own kernel there, because the index that it also gives may vary among ties.
    count = (~values.isnan()).sum(1, keepdim=True)
    return values.sort(1).values.gather(1, (count - 1).clamp_min(0) // 2)
