"""When and how the hyperparameters are fitted."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.newton import NewtonPlan, newton_step
from torchbandit.gp.optimise import Effort, optimise, scout, second_opinion, with_replicate_noise
from torchbandit.gp.posterior import ExactPosterior
from torchbandit.gp.process import Hyperparameters, Prior
from torchbandit.gp.transforms import QUIET, Targets, targets_of

Numbers = Int[np.ndarray, " B"]
Flags = Bool[np.ndarray, " B"]
Mask = Bool[Tensor, "#B 1"]

# Refits are 1, 2, 4, ... trials apart, which doubles at this many rows and at each doubling after.
FIRST_PAUSE = 12
# A full fit turns the warp off if that gains this many nats an observation.
UNWARPED_EVIDENCE = 0.25
SCOUTED_ROWS = 400


class Counts(NamedTuple):
    """What schedules each problem's refits. They stay on the host."""

    # The trials told so far, failed ones too, and those told at the last fit.
    seen: Numbers
    fitted: Numbers
    # The rows after merging, and how many of those came since that fit.
    distinct: Numbers
    fresh: Numbers
    # Whether the last full fit found the rewards far smoother without the warp.
    unwarped: Flags

    @staticmethod
    def initial(problems: int) -> "Counts":
        none = np.zeros(problems, dtype=np.int64)
        return Counts(none, none, none, none, none > 0)

    def after(self, told: Numbers, succeeded: Numbers) -> "Counts":
        """Failed trials advance the schedule too, so a failure changes nothing for the others."""
        seen, fitted, distinct, fresh, unwarped = self
        return Counts(seen + told, fitted, distinct + told, fresh + succeeded, unwarped)

    def after_fit(self, due: Flags, unwarped: Flags) -> "Counts":
        fitted = np.where(due, self.seen, self.fitted)
        return Counts(self.seen, fitted, self.distinct, self.fresh * ~due, unwarped)

    @property
    def pause(self) -> Numbers:
        """The logarithm of a power of two, so that problems of all sizes mostly refit together."""
        # Replicates add no rows, yet they too make each further reading matter less.
        size = np.maximum(self.distinct, np.minimum(self.seen >> 3, 64))
        return np.frexp(size // FIRST_PAUSE)[1]

    @property
    def doubled(self) -> Flags:
        """Whether the trials have passed a power of two, from 16, since the last fit."""
        return np.frexp(self.seen)[1] > np.frexp(np.maximum(self.fitted, 8))[1]

    @property
    def jumped(self) -> Flags:
        """Whether so much has come that one step from the last fit will not do."""
        usual = np.maximum(self.distinct >> 2, 1 << np.minimum(self.pause, 3)) + 4
        return (self.seen - self.fitted > usual) | (self.unwarped & self.doubled)


class Refit(NamedTuple):
    """What a fit starts from. `unmerged`, if given, starts with the `old` posterior's own rows."""

    old: ExactPosterior
    plan: NewtonPlan | None
    hyper: Hyperparameters
    rows: Data
    unmerged: Data | None
    counts: Counts
    due: Flags


class Fitted(NamedTuple):
    hyper: Hyperparameters
    targets: Targets
    unwarped: Flags


@dataclass(frozen=True)
class Converged:
    """After every observation, climb from the starting values to a mode of the posterior density.

    The result depends on the data alone, and not on earlier fits.
    """

    def due(self, counts: Counts) -> Flags:
        return counts.seen > counts.fitted

    def __call__(self, refit: Refit) -> Fitted:
        old, plan, hyper, rows, _, counts, due = refit
        prior, unwarped = old.prior, counts.unwarped
        where = prior.mask(due)
        hyper = prior.moved(hyper, prior.parameters.initial.where(where, hyper.vector))
        if prior.model.warps:
            hyper, unwarped = _scouted(refit._replace(hyper=hyper), due)
        hyper = _optimised(prior, plan, hyper, rows, where, Effort.EXHAUSTIVE)
        return Fitted(hyper, prior.targets(rows, hyper.warped), unwarped)


@dataclass(frozen=True)
class Online(Converged):
    """Follow the mode with one Newton step a refit, and converge after many observations at once.

    Args:
        pauses: Whether to refit only when the rows have grown by a sixth, and not in every round.
        robust: Whether, under noise, a step is slow to blame rare losses on their places.
        restarts: Whether to try a smooth, noisy explanation each time the observations double.
        replicate_noise: Whether the noise jumps to what the scatter of replicates shows.
    """

    pauses: bool = True
    robust: bool = True
    restarts: bool = True
    replicate_noise: bool = True

    def due(self, counts: Counts) -> Flags:
        return ((counts.seen ^ counts.fitted) >> (counts.pause if self.pauses else 0)) > 0

    def __call__(self, refit: Refit) -> Fitted:
        old, plan, hyper, rows, _, counts, due = refit
        prior, jumped, unwarped = old.prior, due & counts.jumped, counts.unwarped
        if prior.model.warps:
            quiet = _is_quiet(prior, hyper, rows)
            hyper = replace(hyper, warped=quiet.where(prior.mask(due & ~unwarped), hyper.warped))
        targets = prior.targets(rows, hyper.warped)
        if (stepping := due & ~jumped).any():
            hyper = self._stepped(refit._replace(hyper=hyper), targets, prior.mask(stepping))
        if self.restarts and (doubled := stepping & counts.doubled).any():
            current = ExactPosterior.of(prior, hyper, rows, targets)
            hyper = prior.moved(hyper, second_opinion(current, plan, prior.mask(doubled)))
        if jumped.any():
            hyper, unwarped = _scouted(refit._replace(hyper=hyper), jumped)
            hyper = _optimised(prior, plan, hyper, rows, prior.mask(jumped), Effort.FULL)
            targets = prior.targets(rows, hyper.warped)
        return Fitted(hyper, targets, unwarped)

    def _stepped(self, refit: Refit, targets: Targets, where: Mask) -> Hyperparameters:
        old, plan, hyper, rows, unmerged, *_ = refit
        prior, scaling = old.prior, targets.scaling
        assert scaling is not None
        if plan is None:
            vector, _, step = optimise(prior, None, hyper, rows, where, Effort.WARM)
        else:
            if unmerged is None:
                current = ExactPosterior.of(prior, hyper, rows, targets)
            else:
                # The old factor, extended, serves for the step, so a refit factorises only once.
                own = targets if unmerged is rows else targets_of(unmerged, scaling)
                current = old.solved(unmerged, old.grown(unmerged, own.counted), own)
            step = newton_step(current, plan, self.robust)
            vector = torch.addcmul(hyper.vector, step, where & scaling.varied)
        if self.replicate_noise and unmerged is not rows:
            vector = with_replicate_noise(prior, vector, rows, scaling.scale).where(where, vector)
        return _after(prior, hyper, prior.parameters.within_bounds(vector), step, where)


def _after(
    prior: Prior, hyper: Hyperparameters, vector: Tensor, step: Tensor, where: Mask
) -> Hyperparameters:
    step = step if where is prior.everyone else step.where(where, hyper.step)
    return prior.bind(vector, hyper.input_map, hyper.warped, step)


def _optimised(
    prior: Prior,
    plan: NewtonPlan | None,
    hyper: Hyperparameters,
    rows: Data,
    where: Mask,
    effort: Effort,
) -> Hyperparameters:
    vector, _, step = optimise(prior, plan, hyper, rows, where, effort)
    return _after(prior, hyper, vector, step, where)


def _scouted(refit: Refit, flags: Flags) -> tuple[Hyperparameters, Flags]:
    """Pick the mode and the warp on a sample of the rows.

    Also says which problems are quiet enough for the warp, yet far smoother without it.
    """
    old, plan, hyper, rows, _, counts, _ = refit
    prior, sample = old.prior, rows[:: -(-rows.n // SCOUTED_ROWS)]
    where, unwarped = prior.mask(flags), counts.unwarped
    warped = hyper.warped | (where & prior.model.warps)
    vector, loss = scout(prior, plan, replace(hyper, warped=warped), sample, where)
    if prior.model.warps:
        with_warp = prior.moved(replace(hyper, warped=warped), vector)
        without = replace(with_warp, warped=warped & ~where)
        other, other_loss, _ = optimise(prior, plan, without, sample, where, Effort.SCOUTING)
        smoother = loss - other_loss > UNWARPED_EVIDENCE * sample.present.sum(1, keepdim=True)
        quiet = _is_quiet(prior, with_warp, sample)
        warped = torch.where(where, quiet & ~smoother, warped)
        unwarped = np.where(flags, (quiet & smoother).numpy(force=True)[:, 0], unwarped)
        vector = vector.where(warped, other)
    return replace(hyper, vector=vector, warped=warped), unwarped


def _is_quiet(prior: Prior, hyper: Hyperparameters, rows: Data) -> Bool[Tensor, "B 1"]:
    """Whether noise is small beside the signal, without which the warp is off.

    Compressing bad rewards that come by chance would change which action has the best mean.
    """
    noise = hyper.noise
    if rows.any_known:
        scaling = prior.targets(rows, hyper.warped).scaling
        assert scaling is not None
        each = torch.where(rows.known, 1 / (rows.weight * scaling.scale.square()), noise)
        noise = each.where(rows.present, torch.nan).nanmean(1, keepdim=True)
    return noise < QUIET
