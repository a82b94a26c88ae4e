"""Optimise a function in one call."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from torchbandit.designs import Design
from torchbandit.files import FilePath
from torchbandit.gp.model import GP
from torchbandit.live.bandit import Bandit
from torchbandit.live.checkpoint import resumed
from torchbandit.live.trial import Action, Best
from torchbandit.live.trials import Trials, pool
from torchbandit.policies.base import Policy
from torchbandit.policies.find_best import FindBest
from torchbandit.spaces.base import Domain
from torchbandit.tensors import as_count

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Action):
    """The best observed action and its `value`.

    Under noise that value is the luckiest, and `predicted`, the action with the best posterior
    mean, is the better choice.
    """

    value: float
    predicted: Best
    # Whether Ctrl-C ended the run before its last round.
    interrupted: bool
    bandit: Bandit = field(repr=False)

    def history(self) -> "pd.DataFrame":
        """One row for each trial, with the message of each failure."""
        return self.bandit.history()


def minimize(
    loss: Callable[..., Any],
    space: Domain,
    rounds: int = 60,
    seed: int = 0,
    *,
    policy: Policy | None = None,
    model: GP | None = None,
    design: Design | None = None,
    repeats: bool = False,
    executor: Any = None,
    workers: int | None = None,
    checkpoint: FilePath | None = None,
    progress: bool = True,
    device: str | torch.device | None = None,
) -> Result:
    """Search for the lowest `loss`. A trial that raises or gives NaN is recorded as failed.

    Args:
        loss: Returns one number. It takes a tensor `[d]` for a `Box` or for arms with features,
            keywords for a `Space` or for arms from a DataFrame, and otherwise an arm's name or
            number.
        rounds: How many trials in all, those that fail and those in the checkpoint included.
        policy: `FindBest()` by default.
        design: The first points, such as `tb.designs.Given(settings)` to start from your own.
        repeats: By default no action is run twice until every one has been run. With a very noisy
            loss on few actions, true lets the policy repeat the promising ones sooner.
        executor: A `concurrent.futures.Executor` or a Dask client, to run trials in parallel.
        workers: How many trials run at once; by default, as many as the executor has workers.
        checkpoint: A file that is saved after each trial. If it exists, the run resumes from it.
        progress: Whether to show a bar with the best value so far.
    """
    bandit = _fresh(space, policy, model, design, device, seed, True, repeats)
    return _optimise(loss, bandit, rounds, executor, workers, checkpoint, progress)


def maximize(
    reward: Callable[..., Any],
    space: Domain,
    rounds: int = 60,
    seed: int = 0,
    *,
    policy: Policy | None = None,
    model: GP | None = None,
    design: Design | None = None,
    repeats: bool = False,
    executor: Any = None,
    workers: int | None = None,
    checkpoint: FilePath | None = None,
    progress: bool = True,
    device: str | torch.device | None = None,
) -> Result:
    """Search for the highest `reward`, as `minimize` does for the lowest loss."""
    bandit = _fresh(space, policy, model, design, device, seed, False, repeats)
    return _optimise(reward, bandit, rounds, executor, workers, checkpoint, progress)


def _fresh(
    space: Domain,
    policy: Policy | None,
    model: GP | None,
    design: Design | None,
    device: str | torch.device | None,
    seed: int,
    minimize: bool,
    repeats: bool,
) -> Bandit:
    # An action whose reward has drifted is not the same action again.
    repeats = repeats or bool(getattr(model, "forgetting", None))
    policy = FindBest() if policy is None else policy
    return Bandit(space, policy, model, None, device, seed, minimize, repeats, design=design)


def _optimise(
    objective: Callable[..., Any],
    bandit: Bandit,
    rounds: int,
    executor: Any,
    workers: int | None,
    checkpoint: FilePath | None,
    progress: bool,
) -> Result:
    if not callable(objective):
        raise TypeError(f"the first argument must be the function to optimise, not {objective!r}")
    rounds = as_count(rounds, "rounds")
    submit, workers = pool(executor, workers)
    with nullcontext(bandit) if checkpoint is None else resumed(bandit, checkpoint) as bandit:
        run = Trials(objective, bandit, checkpoint)
        with tqdm(total=max(rounds, run.told), initial=run.told, disable=not progress) as bar:
            try:
                run.play(rounds, submit, workers, bar)
            except KeyboardInterrupt:
                if run.leader is None:
                    raise
                bar.write(f"Interrupted, with {run.told} of {rounds} trials kept.", sys.stderr)
    if (leader := run.leader) is None:
        raise RuntimeError(f"all {run.told} trials in the checkpoint failed; raise rounds to go on")
    best = bandit._trial(leader)
    return Result(
        x=best.x,
        arm=best.arm,
        space=bandit.space,
        value=float(run.table["reward"][leader, 0]),
        predicted=bandit.best(),
        interrupted=run.told < rounds,
        bandit=bandit,
    )
