"""Pareto fronts and the volumes under them. Higher is better in every objective."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.ops.chunks import in_chunks
from torchbandit.tensors import kept


def non_dominated(
    gains: Float[Tensor, "... n p"], valid: Bool[Tensor, "... n"]
) -> Bool[Tensor, "... n"]:
    """The `valid` points that no other valid one equals or beats in all, and beats in one."""
    if not gains.numel():
        return valid

    def beaten(own: Tensor, others: Tensor) -> list[Tensor]:
        pairs = list(zip(own.unsqueeze(2).unbind(-1), others.unsqueeze(1).unbind(-1), strict=True))
        least = most = pairs[0][1] - pairs[0][0]
        for mine, theirs in pairs[1:]:
            least, most = least.minimum(lead := theirs - mine), most.maximum(lead)
        return [((least >= 0) & (most > 0)).any(2)]

    points = kept(gains, valid.unsqueeze(-1), -torch.inf).reshape(-1, *gains.shape[-2:])
    return valid & ~in_chunks(beaten, (points,), (points,), points.shape[1])[0].view_as(valid)


def beyond_nadir(
    gains: Float[Tensor, "... n p"], front: Bool[Tensor, "... n"], share: float
) -> Float[Tensor, "... p"]:
    """Below the front's worst values by this share of its range, and NaN for an empty front.

    A front with no range takes that of all the points, so that it still has a volume.
    """
    if not gains.shape[-2]:
        return gains.sum(-2) * torch.nan

    def ends(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return kept(gains, chosen, torch.inf).amin(-2), kept(gains, chosen, -torch.inf).amax(-2)

    (nadir, ideal), (least, most) = ends(front.unsqueeze(-1)), ends(gains.isfinite())
    span = torch.where(ideal > nadir, ideal - nadir, most - least)
    return kept(nadir - share * span, nadir.isfinite(), torch.nan)


def hypervolume(gains: Float[Tensor, "n p"], reference: Float[Tensor, " p"]) -> float:
    """Of the union of the boxes from `reference` up to each point."""
    import moocore

    if not len(gains := gains[(gains > reference).all(1)]):
        return 0.0
    points, corner = gains.numpy(force=True), reference.numpy(force=True)
    return float(moocore.hypervolume(points, ref=corner, maximise=True))


def free_box(
    gains: Float[Tensor, "B p m"], front: Float[Tensor, "B p n"], reference: Float[Tensor, "B p 1"]
) -> Float[Tensor, "B p m"]:
    """The sides of a box under each point that no point of the `front` dominates any part of.

    Each point of the front cuts the box in the objective where it lags the most. The box's volume
    is a lower bound on the hypervolume that the point would add. A dominated point gets a negative
    side, which says how far it is behind. Entries of -inf in `front` are no points.
    """

    def sides(gains: Tensor, front: Tensor) -> list[Tensor]:
        leads = gains.mT.unsqueeze(2) - front.unsqueeze(3)
        cuts = leads.masked_fill(leads < leads.amax(1, keepdim=True), torch.inf)
        return [cuts.amin(2).mT]

    width = front.shape[1] * front.shape[2]
    (cut,) = in_chunks(sides, (gains.mT,), (front.to(gains.dtype),), width)
    return cut.mT.minimum(gains - reference.to(gains.dtype))
