"""Moves the hyperparameters on: a step as a run goes, or a full fit that also picks the warp."""

from dataclasses import replace

import torch
from jaxtyping import Bool
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.fit import Effort, optimise, scout, with_replicate_noise
from torchbandit.gp.newton import NewtonPlan, newton_step
from torchbandit.gp.posterior import Posterior
from torchbandit.gp.prior import Hyperparameters, Prior
from torchbandit.gp.scaling import QUIET, Targets, standardise, targets_of

Mask = Bool[Tensor, "#B 1"]

# A full fit turns the warp off if that gains this many nats an observation.
PLAIN_EVIDENCE = 0.25
SCOUTED_ROWS = 400


def stepped(
    old: Posterior,
    plan: NewtonPlan | None,
    hyper: Hyperparameters,
    rows: Data,
    targets: Targets,
    unmerged: Data | None,
    where: Mask,
) -> Hyperparameters:
    """A little way towards the mode. `unmerged` starts with the `old` posterior's own rows."""
    prior, scaling = old.prior, targets.scaling
    assert scaling is not None
    if plan is None:
        vector, _ = optimise(prior, None, hyper, rows, where, Effort.WARM)
    else:
        if unmerged is None:
            current = Posterior.of(prior, hyper, rows, targets)
        else:
            # The old factor, extended, serves for the step, so a refit factorises only once.
            own = targets if unmerged is rows else targets_of(unmerged, scaling)
            current = old.solved(unmerged, old.grown(unmerged, own.counted), own)
        step = newton_step(current, plan, wary=True)
        vector = torch.addcmul(hyper.vector, step, where & scaling.varied)
    if unmerged is not rows:
        vector = with_replicate_noise(prior, vector, rows, scaling.scale).where(where, vector)
    return prior.bind(vector, hyper.frame, hyper.warped)


def converged(
    prior: Prior, plan: NewtonPlan | None, hyper: Hyperparameters, rows: Data, where: Mask
) -> tuple[Hyperparameters, Mask]:
    """Pick the mode and the warp on a sample, then fit to the end.

    Also says which problems are quiet enough for the warp, yet far smoother without it.
    """
    sample, plain = rows[:: -(-rows.n // SCOUTED_ROWS)], torch.zeros_like(hyper.warped)
    warped = hyper.warped | (where & prior.model.warp)
    vector, loss = scout(prior, plan, replace(hyper, warped=warped), sample, where)
    if prior.model.warp:
        bent = prior.bind(vector, hyper.frame, warped)
        bare = replace(bent, warped=warped & ~where)
        bare_vector, bare_loss = optimise(prior, plan, bare, sample, where, Effort.SCOUTING)
        smoother = loss - bare_loss > PLAIN_EVIDENCE * sample.present.sum(1, keepdim=True)
        quiet = is_quiet(bent, sample)
        warped, plain = torch.where(where, quiet & ~smoother, warped), quiet & smoother
        vector = vector.where(warped, bare_vector)
    start = replace(hyper, vector=vector, warped=warped)
    vector, _ = optimise(prior, plan, start, rows, where, Effort.FULL)
    return prior.bind(vector, hyper.frame, warped), plain


def is_quiet(hyper: Hyperparameters, rows: Data) -> Bool[Tensor, "B 1"]:
    """Whether noise is small beside the signal, without which the warp is off.

    Compressing bad rewards that come by chance would change which action has the best mean.
    """
    noise = hyper.noise
    if rows.any_known:
        scaling = standardise(rows, hyper.warped).scaling
        assert scaling is not None
        each = torch.where(rows.known, 1 / (rows.weight * scaling.scale.square()), noise)
        noise = each.where(rows.present, torch.nan).nanmean(1, keepdim=True)
    return noise < QUIET
