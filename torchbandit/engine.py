"""The one loop behind live bandits and simulations: observations → posterior → action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.belief import MOST_ROWS, Belief, check_size
from torchbandit.gp.model import GP
from torchbandit.gp.posterior import Posterior
from torchbandit.gp.prior import Prior
from torchbandit.policies.base import Bound, Policy
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions, Domain
from torchbandit.streams import Stream

Context = Float[Tensor, "B c"] | None

# From about this many problems a GPU is quicker than a CPU, in spite of its launches.
LEAST_CUDA_PROBLEMS = 16
# Unabsorbed observations are joined when this many wait, so that they cost no Python memory.
MOST_WAITING = 256
# The initial design spans a share of each side. Corners are costly and teach the least, so with
# many sides the share shrinks to keep this diagonal.
DESIGN_SIZE, DESIGN_WIDTHS, DESIGN_DIAGONAL = 5, (0.3, 0.6), 0.9
# The initial design grows to try this many levels of a category.
MOST_LEVELS = 10


def choose_device(device: str | torch.device | None, problems: int) -> torch.device:
    if device is None:
        device = "cuda" if problems >= LEAST_CUDA_PROBLEMS and torch.cuda.is_available() else "cpu"
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no {device}: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def is_reward(values: Any) -> Any:
    """NaN marks a failure. So do infinities, and stand-ins for them whose squares overflow."""
    return abs(values) < 1e150


class Engine:
    """Chooses for the problems whose numbers are in `problems`. Call it inside `own_mode`.

    Only `choose` moves the belief on, so looking at the posterior never changes a later action.
    """

    def __init__(
        self,
        space: Domain,
        policy: Policy,
        model: GP,
        *,
        problems: range,
        device: torch.device,
        seed: int,
        minimize: bool = False,
        repeats: bool = True,
        contexts: int | None = 0,
    ) -> None:
        for name, value, kind, example in (
            ("space", space, Domain, "a Box, Arms or a Space"),
            ("policy", policy, Policy, "a policy such as tb.UCB()"),
            ("model", model, GP, "a tb.GP(...)"),
        ):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be {example}, not {value!r}")
        if model.forgetting and not repeats:
            raise ValueError("a model that forgets cannot keep repeats=False")
        self.space, self.policy, self.repeats = space.for_model(model.learn), policy, repeats
        self.stream = Stream.seeded(seed, problems, device).child("policy")
        self.prior = Prior(
            model, self.space, len(problems), device, -1 if minimize else 1, contexts
        )
        self.belief = Belief.initial(self.prior)
        # Observations that the belief has yet to absorb, and how many of each problem's were told
        # and succeeded.
        self.waiting: list[Data] = []
        self.waiting_counts = self._none_waiting = np.zeros((2, len(problems)), dtype=np.int64)
        self.failures: Data | None = None
        # Actions chosen, and observations that came without one.
        self.rounds = 0
        self._current: Belief | None = self.belief
        self._expecting: tuple[Posterior | None, list[Data], Posterior | None]
        self._expecting = (None, [], None)

    @property
    def design_size(self) -> int:
        """How many first rounds are spread out without asking the model."""
        if not (self.prior.learns and self.policy.uses_model):
            return 0
        levels = [min(own.stop - own.start, MOST_LEVELS) for own in self.space.encoding.categories]
        size = max([DESIGN_SIZE, *levels])
        return min(size, self.space.size or size)

    def posterior(self, context: Context = None) -> Posterior:
        """Given everything recorded, for the coming round."""
        return self._absorbed().posterior.at(context, self.rounds + 1)

    def round(self, pending: Sequence[Data] = (), context: Context = None) -> Round:
        """The coming decision. Policies that need no model get a posterior that lags."""
        t = self.rounds + 1
        posterior = self.belief.posterior
        if t > self.design_size and self.policy.uses_model:
            posterior = self._absorbed().posterior
            if self.policy.anticipates and pending:
                posterior = self._anticipated(posterior, list(pending))
        barred = None
        if not self.repeats or (t <= self.design_size and self.space.size is not None):
            barred = self._played(pending)
        elif pending and self.space.size is None:
            # A corner can stay the best guess however often it is pending.
            barred = Data.joined(pending)
        stream = self.stream.child(t)
        return Round(t, self.space, stream, posterior.at(context, t), self.failures, barred)

    def choose(self, pending: Sequence[Data] = (), context: Context = None) -> Actions:
        round = self.round(pending, context)
        if round.t <= self.design_size:
            actions = self._design(round)
        else:
            actions = self.policy.choose(round.posterior, round)
            if self.policy.uses_model:
                self.belief = self._absorbed()
                self.waiting, self.waiting_counts = [], self._none_waiting
        self.rounds += 1
        return actions

    def recommend(self, posterior: Posterior) -> Actions:
        """The action with the highest posterior mean."""
        stream = self.stream.child("best")
        round = Round(self.rounds + 1, self.space, stream, posterior, self.failures)
        mean = Bound(posterior, 0.0)
        # No later round will finish this climb.
        mean.patience = 3
        return round.recommend(mean)

    def rows(self, actions: Actions, contexts: Tensor | None) -> Data:
        """Actions `[B, n]` that were just chosen, or are about to be observed, as rows."""
        if contexts is not None:
            actions = actions._replace(x=torch.cat([actions.x, contexts], -1))
        return Data.of(actions, time=self.rounds if self.prior.forgets else 0)

    def rewarded(self, rows: Data, rewards: Tensor, noise: Tensor | None = None) -> Data:
        """With rewards `[B, n]`, and their known noise variances, in the user's units."""
        if self.prior.learns and (stated := self.prior.model.noise) is not None:
            noise = torch.full_like(rewards, stated) if noise is None else noise.nan_to_num(stated)
        return rows.rewarded(rewards if self.prior.sign > 0 else -rewards, noise)

    def observe(self, rows: Data) -> None:
        """Record rows that were never chosen. Each counts as a round, in the order given."""
        if self.prior.forgets:
            rows.time.add_(torch.arange(1, rows.n + 1, device=self.prior.device))
        parts = [self.belief.posterior.rows, *self.waiting, rows]
        bounded = self.prior.forgets or self.belief.basis is not None
        if not bounded and sum(part.n for part in parts) > MOST_ROWS:
            check_size(Data.joined(parts).merged())
        self.record(rows)
        self.rounds += rows.n

    def record(self, rows: Data, complete: bool = False) -> None:
        """Set failures apart, which waits for the device.

        `complete` promises that no row failed or is empty.
        """
        added: np.ndarray | int = rows.n
        if not complete:
            told = rows.weight.numpy(force=True) > 0
            succeeded = told & is_reward(rows.reward.numpy(force=True))
            added = np.array([told.sum(1), succeeded.sum(1)])
            if not told.any():
                return
            if not succeeded.all():
                usable = is_reward(rows.reward)
                if (told != succeeded).any():
                    self._record_failures(rows, rows.present & ~usable)
                rows = rows.keeping(usable)
        self.waiting = [*self.waiting, rows]
        if len(self.waiting) > MOST_WAITING and self.waiting[-MOST_WAITING].n < MOST_WAITING:
            self.waiting[-MOST_WAITING:] = [Data.joined(self.waiting[-MOST_WAITING:])]
        # These only schedule refits, and in a huge batch they cost as much as a fixed round.
        if self.prior.learns:
            self.waiting_counts = self.waiting_counts + added
        self._current = None

    def _record_failures(self, rows: Data, failed: Tensor) -> None:
        failures = Data.of(Actions(rows.x, rows.arm), weight=failed.double())
        if self.failures is not None:
            failures = Data.joined([self.failures, failures])
        self.failures = failures.merged()

    def _absorbed(self) -> Belief:
        if self._current is None:
            self._current = self.belief
            if self.waiting:
                new = Data.joined(self.waiting)
                self._current = self.belief.updated(new, *self.waiting_counts)
        return self._current

    def _anticipated(self, posterior: Posterior, pending: list[Data]) -> Posterior:
        """Each of q asks in a row adds one pending action to the last one's work."""
        base, done, result = self._expecting
        if base is not posterior or pending[: len(done)] != done or result is None:
            done, result = [], posterior
        for row in pending[len(done) :]:
            result = result.expecting(row)
        self._expecting = posterior, pending, result
        return result

    def _played(self, pending: Sequence[Data]) -> Data:
        failed = [] if self.failures is None else [self.failures]
        played = Data.joined([self.belief.posterior.rows, *self.waiting, *failed, *pending])
        size = self.space.size
        if not self.repeats and size is not None and played.n >= size:
            actions = Actions(played.x[..., : self.space.encoding.features], played.arm)
            if Data.of(actions, weight=played.weight).merged().present.sum(1).max() >= size:
                raise ValueError(
                    f"all {size} actions have been played or are pending, and repeats=False"
                )
        return played

    def _design(self, round: Round) -> Actions:
        """No level of a category comes twice before all have come."""
        encoding, stream, turn = self.space.encoding, self.stream.child("design"), round.t - 1
        width = float(np.clip(DESIGN_DIAGONAL / self.space.dimension**0.5, *DESIGN_WIDTHS))
        unit = 0.5 + (stream.spread(self.design_size, encoding.features)[:, turn] - 0.5) * width
        levels = torch.zeros_like(unit)
        for own in encoding.categories:
            cycle, position = divmod(turn, size := own.stop - own.start)
            order = stream.child(own.start, cycle).uniform(size).argsort(1)
            levels[:, own] = unit[:, own] = (order == position).double()
        if (arms := self.prior.arms) is None:
            return round.first_allowed(unit)
        lots = round.stream.child("random").uniform(arms.shape[1])
        return round.pick(round.all_arms, lots.addmm_(levels, arms[0].T), cautious=False)
