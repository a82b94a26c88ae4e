"""Sums of cosines: the prior part of a sample path."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.ops.chunks import in_chunks
from torchbandit.ops.dispatch import fusable


class Waves(NamedTuple):
    """value(x) = Σⱼ amplitudeⱼ cos(frequencyⱼ · x + phaseⱼ)"""

    frequency: Float[Tensor, "B F d"]
    phase: Float[Tensor, "B 1 F"]
    amplitude: Float[Tensor, "B 1 F"]


@fusable
def superpose(x: Float[Tensor, "B m d"], waves: Waves, gradient: bool) -> Sequence[Tensor]:
    """Values `[B, m]`, then their gradient `[B, m, d]` if asked, in the dtype of `x`."""
    state = [part.to(x.dtype) for part in waves]
    return in_chunks(partial(superpose_plainly, gradient), (x,), state, waves.phase.shape[-1])


def superpose_plainly(
    gradient: bool, x: Tensor, frequency: Tensor, phase: Tensor, amplitude: Tensor
) -> list[Tensor]:
    """The same in one piece, open to autograd."""
    angle = torch.baddbmm(phase, x, frequency.mT)
    results = [torch.bmm(amplitude, _cosine(angle).mT).squeeze(1)]
    if gradient:
        results.append(torch.bmm(angle.sin().mul_(amplitude), frequency).neg_())
    return results


def _cosine(angle: Tensor) -> Tensor:
    """On a CPU, NumPy's is up to three times quicker in float32, and far slower in float64."""
    if angle.is_cuda or angle.dtype != torch.float32 or angle.requires_grad:
        return angle.cos()
    return torch.from_numpy(np.cos(angle.numpy()))
