"""Points to screen, in groups. The best of each group starts an ascent."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.protocols import Posterior
from torchbandit.spaces.base import Domain
from torchbandit.streams import Stream
from torchbandit.tensors import CPU, DOUBLE

GROUPS = 8
# Some surround the best observed action, at these radii in lengthscales.
LOCAL_RADII = (0.02, 0.4, 1.2)
# The others cover a larger cube and are clamped, since upper bounds often peak on a face.
OVERHANG = 1.3
# Under linear constraints a projection leaves those on the faces, so the last are drawn inside.
INNER_GROUPS = 3


class Layout(NamedTuple):
    """A group spans `radius · step_scale + width`, around `local · leader + middle`."""

    local: Float[Tensor, "groups 1"]
    middle: Float[Tensor, "groups 1"]
    radius: Float[Tensor, "groups 1"]
    width: Float[Tensor, "groups d"]
    # The lower and upper bounds, and the same in float32.
    bounds: tuple[Tensor, Tensor]
    rough_bounds: tuple[Tensor, Tensor]

    @staticmethod
    def of(space: Domain) -> "Layout":
        encoding, upper = space.encoding, space.encoding.upper
        radius = torch.zeros(GROUPS, 1, dtype=DOUBLE, device=CPU)
        radius[: len(LOCAL_RADII), 0] = radius.new_tensor(LOCAL_RADII)
        local = (radius > 0).double()
        # Clamping would tie the options of a category.
        width = torch.full_like(upper, OVERHANG)
        width[encoding.categorical] = 1
        return Layout(
            local,
            (1 - local) / 2,
            radius * 2 * min(6 / encoding.features, 1) ** 0.5,
            (1 - local) * width,
            (upper * 0, upper),
            (upper.float() * 0, upper.float()),
        )


def draw_candidates(
    posterior: Posterior, layout: Layout, size: int, stream: Stream
) -> Float[Tensor, "B groups size d"]:
    """Float32 points, since they only rank starts."""
    width = torch.addcmul(layout.width, layout.radius, posterior.step_scale)
    corner = torch.addcmul(layout.middle, layout.local, posterior.leader).sub_(width, alpha=0.5)
    corner, width = corner.float().unsqueeze(2), width.float().unsqueeze(2)
    features = width.shape[-1]
    x = stream.spread(GROUPS * size, features, torch.float32).view(-1, GROUPS, size, features)
    return torch.addcmul(corner, width, x, out=x).clamp_(*layout.rough_bounds)
