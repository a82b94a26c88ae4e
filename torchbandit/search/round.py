"""One decision: what a policy knows of it, and the search that it can call on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.posterior import Posterior
from torchbandit.ops.climb import Region
from torchbandit.score import Points, Score, Values
from torchbandit.search.candidates import GROUPS, Layout, draw_candidates
from torchbandit.search.mixed import ascend_mixed
from torchbandit.search.risk import Cautious, Risk
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Actions, Domain, point_key
from torchbandit.spaces.mixed import Space
from torchbandit.streams import Stream
from torchbandit.tensors import take

# A recommendation that has not been tried must be about this sure to succeed.
NEGLIGIBLE_RISK = 1e-3
# The score of a playable action is raised to this, so that it beats every barred one.
LOWEST = -1e300


@dataclass(frozen=True)
class Round:
    """Round `t`, counted from 1, with its own random `stream`."""

    t: int
    space: Domain
    stream: Stream
    posterior: Posterior
    failures: Data | None = None
    # Actions that may not be played again.
    barred: Data | None = None

    def maximize(self, score: Score) -> Actions:
        """The playable action with the highest score, kept clear of past failures."""
        arms = self.posterior.prior.arms
        if arms is None:
            return self._climb(score) if self.failures is None else self._climb_with_care(score)
        if self.failures is None and self.barred is None:
            return self._arm(score.best_arm(arms))
        return self.pick(self.all_arms, score(arms))

    def recommend(self, mean: Score) -> Actions:
        """The maximum of `mean` or, if that might fail, the best action that has succeeded."""
        top = replace(self, failures=None).maximize(mean)
        if self.failures is None:
            return top
        rows, features = self.posterior.rows, self.space.encoding.features
        x = torch.cat([top.x.unsqueeze(1), rows.x[..., :features]], 1)
        arm = None if top.arm is None else torch.cat([top.arm.unsqueeze(1), rows.arm], 1)
        safe = self._risk_with(optimism=0)(x[:, :1]) < NEGLIGIBLE_RISK
        values = mean(x).where(torch.cat([safe, rows.present & ~safe], 1), -torch.inf)
        return self.pick(Actions(x, arm), values, cautious=False)

    @property
    def all_arms(self) -> Actions:
        arms = self.posterior.prior.arms
        assert arms is not None
        return Actions(arms, torch.arange(arms.shape[1], device=arms.device).expand(arms.shape[:2]))

    def candidates(self, count: int) -> Actions:
        """`count` playable actions: some anywhere, and off a grid, some near the best so far."""
        if (arms := self.posterior.prior.arms) is None:
            grouped = self._draw_candidates(-(-count // GROUPS)).transpose(1, 2).flatten(1, 2)
            return Actions(self._snap(grouped[:, :count].double()))
        if count >= arms.shape[1]:
            return self.all_arms
        lots = self.stream.child("candidates").uniform(arms.shape[1])
        arm = self._allowed(self.all_arms, lots).topk(count, 1).indices
        return Actions(take(arms, arm), arm)

    def pick(self, candidates: Actions, values: Values, cautious: bool = True) -> Actions:
        """The candidate of highest value that is not barred, kept clear of failures."""
        if self.failures is not None and cautious:
            values = values - self._risk(candidates.x) * self._risk.price(values)
        best = self._allowed(candidates, values).argmax(1, keepdim=True)
        arm = None if candidates.arm is None else candidates.arm.gather(1, best).squeeze(1)
        return Actions(take(candidates.x, best).squeeze(1), arm)

    def random(self) -> Actions:
        """An action drawn uniformly."""
        stream, grid = self.stream.child("random"), self.space.grid
        if grid is None:
            return self.first_allowed(stream.uniform(self.space.encoding.features))
        if self.barred is None:
            return self._arm((stream.uniform() * len(grid)).long())
        return self.pick(self.all_arms, stream.uniform(len(grid)), cautious=False)

    def first_allowed(self, unit: Float[Tensor, "B d"]) -> Actions:
        """The action at a point of the unit cube or, if that is barred, a random one."""
        x, upper = unit.unsqueeze(1), self._layout.bounds[1]
        if self.barred is None:
            return Actions(self._snap(x * upper).squeeze(1))
        spare = self.stream.child("spare").uniform(256, x.shape[-1])
        x = self._snap(torch.cat([x, spare], 1) * upper)
        return self.pick(Actions(x), torch.zeros_like(x[..., 0]), cautious=False)

    def _climb_with_care(self, score: Score) -> Actions:
        """Problems that have never failed take the plain route, so not even rounding differs."""
        assert self.failures is not None
        x, failed = self._climb(score).x, self.failures.present.any(1, keepdim=True)
        return Actions(
            x if failed.all() else x.where(failed, replace(self, failures=None)._climb(score).x)
        )

    def _climb(self, score: Score) -> Actions:
        features = self.space.encoding.features
        grouped = self._draw_candidates(20 if features <= 12 else 48)
        candidates, steps = grouped.flatten(1, 2), min(7 + features // 4, 30) * score.patience
        if isinstance(self.space, Space) or self.barred is not None:
            candidates = self._snap(candidates.double())
        values = score.screen(candidates.float())
        if self.failures is not None:
            price = self._risk.price(values)
            score = Cautious(score, self._risk, price)
            values = values - self._risk(candidates.double()) * price
        screened, best = (
            self._allowed(Actions(candidates), values).view(-1, grouped.shape[2]).max(1)
        )
        starts = take(candidates.view(-1, *grouped.shape[2:]), best.unsqueeze(1))
        starts = starts.view(-1, GROUPS, features).double()

        region = Region(*self._layout.bounds, self.posterior.step_scale)
        if isinstance(self.space, Space):
            x, values = ascend_mixed(self.space, score, starts, region, steps, self._allowed_points)
        else:
            x, values = score.ascend(starts, region, steps)
        if self.barred is not None:
            # A climb that ends on a barred action falls back on its start.
            barred = self._is_barred(Actions(x))
            x = starts.where(barred.unsqueeze(-1), x)
            values = screened.view_as(values).where(barred, values.clamp_min(LOWEST))
        return Actions(take(x, values.argmax(1, keepdim=True)).squeeze(1))

    def _draw_candidates(self, size: int) -> Float[Tensor, "B groups size d"]:
        stream = self.stream.child("candidates")
        return draw_candidates(self.posterior, self._layout, size, stream)

    @property
    def _layout(self) -> Layout:
        return self.space.cached("layout", self.stream.device, partial(Layout.of, self.space))

    @cached_property
    def _risk(self) -> Risk:
        """Once there has been time to try every action, failed ones get a few more tries."""
        return self._risk_with(math.log(max(self.t / (self.space.size or math.inf), 1)))

    def _risk_with(self, optimism: float) -> Risk:
        assert self.failures is not None
        unrelated = isinstance(self.space, Arms) and not self.space.has_features
        features, unit = self.space.encoding.features, 2**-6 if unrelated else 1
        return Risk(self.posterior.rows, self.failures, features, unit, optimism)

    def _snap(self, x: Points) -> Points:
        return self.space.snap(x) if isinstance(self.space, Space) else x

    def _arm(self, arm: Int[Tensor, " B"]) -> Actions:
        assert self.posterior.prior.arms is not None
        return Actions(self.posterior.prior.arms[0][arm], arm)

    def _allowed(self, candidates: Actions, values: Values) -> Values:
        """Barred candidates go below all others, even those whose score is NaN or -inf."""
        values = values.nan_to_num(torch.finfo(values.dtype).min)
        if self.barred is None:
            return values
        return values.masked_fill(self._is_barred(candidates), -torch.inf)

    def _allowed_points(self, x: Points, values: Values) -> Values:
        return self._allowed(Actions(x), values)

    def _is_barred(self, candidates: Actions) -> Bool[Tensor, "B m"]:
        keys = self._keys(candidates)
        return self._barred_keys.gather(1, torch.searchsorted(self._barred_keys, keys)) == keys

    @cached_property
    def _barred_keys(self) -> Float[Tensor, "B n+1"]:
        """In order, and ending on one that no action has."""
        assert self.barred is not None
        x = self.barred.x[..., : self.space.encoding.features]
        keys = self._keys(Actions(x, self.barred.arm)).where(self.barred.present, torch.inf)
        return torch.nn.functional.pad(keys, (0, 1), value=torch.inf).sort(1).values

    def _keys(self, actions: Actions) -> Values:
        if actions.arm is None or self.space.grid is None:
            return point_key(actions.x).nan_to_num_()
        return actions.arm.double().contiguous()
