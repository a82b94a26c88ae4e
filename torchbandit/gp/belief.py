"""Decides, as observations arrive, when to extend the posterior and when to refit it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.counts import Counts, Flags, Numbers
from torchbandit.gp.fit import second_opinion
from torchbandit.gp.kernels import Frame
from torchbandit.gp.low_rank import Basis, LowRankPosterior, find_basis
from torchbandit.gp.newton import NewtonPlan, plan_newton
from torchbandit.gp.posterior import Posterior
from torchbandit.gp.prior import Hyperparameters, Prior
from torchbandit.gp.refit import Mask, converged, is_quiet, stepped
from torchbandit.gp.scaling import Targets, standardise
from torchbandit.spaces.base import Actions

# The factor of this many distinct observations takes 3 GiB.
MOST_ROWS = 20_000
# More new rows than this are quicker to factorise afresh than to append.
MOST_APPENDED = 8
# Continuous actions rarely repeat, so looking for replicates pays only on long horizons.
FIRST_MERGE = 128
# An observation leaves when forgetting has cut its share of the present variance to this.
NEGLIGIBLE = 0.01


class Belief(NamedTuple):
    """A posterior, with what schedules its upkeep.

    The posterior is a pure function of its hyperparameters, its rows and these counts, which makes
    resuming exact. The first `factored` rows went through Cholesky, and the rest were appended.
    """

    posterior: Posterior
    counts: Counts
    factored: int
    plan: NewtonPlan | None
    basis: Basis | None

    @staticmethod
    def initial(prior: Prior) -> "Belief":
        hyper = prior.initial()
        rows = Data.of(Actions(hyper.frame.centre), weight=0.0)
        plan, basis = plan_newton(prior) if prior.learns else None, find_basis(prior)
        posterior = _condition(prior, hyper, rows, basis)
        return Belief(posterior, Counts.initial(prior.problems), 0, plan, basis)

    def restored(
        self, hyper: Hyperparameters, rows: Data, counts: Counts, factored: int
    ) -> "Belief":
        first, later = rows[: factored or 1], rows[factored or 1 :]
        fresh = np.maximum(counts.fresh - later.present.sum(1).numpy(force=True), 0)
        posterior = self._rebuilt(hyper, first, counts._replace(fresh=fresh)).posterior
        posterior = posterior.extended(later) if later.n else posterior
        return self._replace(posterior=posterior, counts=counts, factored=factored)

    def updated(self, new: Data, told: Numbers, succeeded: Numbers) -> "Belief":
        """After `new`, which holds this many of each problem's trials."""
        if not self.posterior.prior.learns:
            return self._fixed(new)
        counts = self.counts.after(told, succeeded)
        due, appendable = counts.due, self.factored > 0 and new.n <= MOST_APPENDED
        if appendable and not due.any():
            return Belief(self.posterior.extended(new), counts, *self[2:])
        return self._refitted(new, counts, due, appendable)

    def _fixed(self, new: Data) -> "Belief":
        posterior = self.posterior
        appended = posterior.rows.n + new.n - self.factored
        patience = 512 if isinstance(posterior, LowRankPosterior) else 32
        appendable = self.factored and new.n <= MOST_APPENDED
        changes_form = self.basis is not None and new.any_known and not posterior.rows.any_known
        if appendable and not changes_form and appended < max(patience, self.factored // 4):
            return self._replace(posterior=posterior.extended(new))
        rows = self._tidied(self._joined(new), None)
        return self._rebuilt(self._reframed(posterior.hyper, rows, None), rows, self.counts)

    def _refitted(self, new: Data, counts: Counts, due: Flags, appendable: bool) -> "Belief":
        """The problems that are not `due` keep their model."""
        old, prior, jumped = self.posterior, self.posterior.prior, due & counts.jumped
        rows = told = old.rows.appended(new) if appendable else self._joined(new)
        repeats = prior.space.size is not None or prior.forgets or counts.distinct >= FIRST_MERGE
        if (merging := due & repeats).any() or rows.n > 2 * counts.distinct.max():
            rows = self._tidied(rows, self._mask(merging))
            left = rows.present.sum(1).numpy(force=True)
            counts = counts._replace(distinct=np.where(merging, left, counts.distinct))
        hyper, plain = self._reframed(old.hyper, rows, due), counts.plain
        if prior.model.warp:
            warped = is_quiet(hyper, rows).where(self._mask(due & ~plain), hyper.warped)
            hyper = replace(hyper, warped=warped)
        targets = standardise(rows, hyper.warped)

        if (stepping := due & ~jumped).any():
            unmerged = told if appendable else None
            hyper = stepped(old, self.plan, hyper, rows, targets, unmerged, self._mask(stepping))
        if (doubled := stepping & counts.doubled).any():
            current = Posterior.of(prior, hyper, rows, targets)
            vector = second_opinion(current, self.plan, self._mask(doubled))
            hyper = prior.bind(vector, hyper.frame, hyper.warped)
        if jumped.any():
            hyper, found = converged(prior, self.plan, hyper, rows, self._mask(jumped))
            plain = np.where(jumped, found.numpy(force=True)[:, 0], plain)
            targets = standardise(rows, hyper.warped)
        return self._rebuilt(hyper, rows, counts.after_fit(due, plain), targets)

    def _reframed(self, hyper: Hyperparameters, rows: Data, due: Flags | None) -> Hyperparameters:
        prior = self.posterior.prior
        if not prior.contexts:
            return hyper
        frame = prior.frame_for(rows)
        if due is not None:
            where, pairs = self._mask(due).unsqueeze(-1), zip(frame, hyper.frame, strict=True)
            frame = Frame(*(new.where(where, old) for new, old in pairs))
        return prior.bind(hyper.vector, frame, hyper.warped)

    def _tidied(self, rows: Data, where: Tensor | None) -> Data:
        if (rate := self.posterior.hyper.rate) is not None:
            age = rows.time.amax(1, keepdim=True) - rows.time
            keep = (-2 * rate * age).exp() > NEGLIGIBLE
            rows = rows.keeping(keep if where is None else keep | ~where)
        rows = rows.merged(where)
        if self.basis is None or rows.any_known:
            check_size(rows)
        return rows

    def _joined(self, new: Data) -> Data:
        return Data.joined([self.posterior.rows, new]) if self.factored else new

    def _rebuilt(
        self,
        hyper: Hyperparameters,
        rows: Data,
        counts: Counts,
        targets: Targets | None = None,
    ) -> "Belief":
        prior = self.posterior.prior
        settled = None
        if counts.fresh.any():
            # A problem that is not due keeps the scaling and trend of its own last fit.
            later = rows.present.sum(1, keepdim=True) - rows.present.cumsum(1)
            settled = later >= torch.from_numpy(counts.fresh).to(prior.device).unsqueeze(1)
        posterior = _condition(prior, hyper, rows, self.basis, targets, settled)
        return Belief(posterior, counts, rows.n, self.plan, self.basis)

    def _mask(self, flags: Flags) -> Mask:
        prior = self.posterior.prior
        return prior.everyone if flags.all() else torch.from_numpy(flags).to(prior.device)[:, None]


def check_size(rows: Data) -> None:
    if rows.n > MOST_ROWS:
        raise ValueError(
            f"{rows.n:,} distinct observations are past the limit of {MOST_ROWS:,} for an exact "
            "GP; use a set of Arms, on which replicates merge, or forgetting"
        )


def _condition(
    prior: Prior,
    hyper: Hyperparameters,
    rows: Data,
    basis: Basis | None,
    targets: Targets | None = None,
    settled: Bool[Tensor, "B n"] | None = None,
) -> Posterior:
    """The form is ours to pick: both are exact."""
    if basis is not None and not rows.any_known:
        return LowRankPosterior.from_basis(prior, hyper, rows, basis)
    posterior = Posterior.of(prior, hyper, rows, targets, settled)
    if prior.profile is None and posterior.factor.noise.isnan().any():
        raise ValueError("the kernel is not positive semi-definite at the observed actions")
    return posterior.tracking_arms()
