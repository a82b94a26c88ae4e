"""Plays a range of problems and brings their results to the host."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.data import is_reward
from torchbandit.envs.base import Env
from torchbandit.gp.model import GP
from torchbandit.policies.base import Policy
from torchbandit.study.measures import accumulated, measure_name
from torchbandit.study.rollout import Outcome, Rollout
from torchbandit.study.run import Columns, kept_rounds
from torchbandit.study.settings import Settings
from torchbandit.tensors import CPU, DOUBLE, own_mode

Advance = Callable[[int], object]

TOTALLED_AT_ONCE = 2**22


@dataclass(frozen=True)
class Job:
    """One policy on one environment."""

    env: Env
    policy: Policy
    model: GP
    settings: Settings


class Shard(NamedTuple):
    problems: range
    data: Columns
    seconds: float


@contextmanager
def fixed_threads(device_type: str) -> Iterator[None]:
    """Rounding on a CPU depends on the number of threads, so a shard takes one wherever it runs."""
    threads = torch.get_num_threads()
    if device_type != "cpu" or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def play(job: Job, problems: range, device: torch.device, advance: Advance = int) -> Shard:
    """`advance` is told of each round's decisions. Out of CUDA memory, play each half in turn."""
    try:
        with own_mode(), fixed_threads(device.type):
            return _play(job, problems, device, advance)
    except torch.OutOfMemoryError as error:
        if len(problems) == 1:
            raise MemoryError(
                f'one problem does not fit on {device}: lower rounds, or use device="cpu"'
            ) from error
    # Only out here has the traceback let go of the failed attempt's tensors.
    warnings.warn(
        f"{len(problems):,} problems did not fit on {device} and are played in halves, which can "
        "change the rounding of their results",
        stacklevel=2,
    )
    middle = len(problems) // 2
    first, second = (play(job, half, device) for half in (problems[:middle], problems[middle:]))
    data = {name: torch.cat([values, second.data[name]]) for name, values in first.data.items()}
    return Shard(problems, data, first.seconds + second.seconds)


def _play(job: Job, problems: range, device: torch.device, advance: Advance) -> Shard:
    start, settings = time.perf_counter(), job.settings
    rollout = Rollout(
        job.env, job.policy, job.model, problems, device, settings.seed, settings.repeats
    )
    optimum = rollout.problems.optimum(1, rollout.problems.context(1))
    known = isinstance(optimum, Tensor) or not math.isnan(optimum)

    def score(outcome: Outcome) -> Tensor:
        values = outcome.regret if known else outcome.mean
        return values.where(is_reward(outcome.reward), torch.nan) if job.env.can_fail else values

    # Rounds come first on the device, so that each round writes a few contiguous rows.
    scores = torch.empty(settings.rounds, len(problems), dtype=DOUBLE, device=device)
    buffers: Columns = {}
    with ThreadPoolExecutor(1) as background:
        for t, outcome in enumerate(
            rollout.rounds(settings.rounds, settings.batch, settings.delay)
        ):
            scores[t] = score(outcome)
            fields = _fields(outcome, settings.actions)
            if not buffers:
                for name, values in fields.items():
                    dtype = torch.int32 if name == "arm" else DOUBLE
                    buffers[name] = values.new_empty(settings.kept, *values.shape, dtype=dtype)
                if settings.every == 1:
                    # Totals and bests then follow from these, and are worked out on demand.
                    buffers[measure_name("instant", known)] = scores
                # First touching host memory is slower than a GPU's copy to it, so do that now.
                host = background.submit(_host_like, buffers)
            if (t + 1) % settings.every == 0 or t + 1 == settings.rounds:
                for name, values in fields.items():
                    buffers[name][t // settings.every] = values
            advance(len(problems))

    # Moving the counts waits for the device, so the clock then covers every round.
    final = {"failures": scores.isnan().sum(0).cpu()}
    seconds = time.perf_counter() - start
    if settings.recommend:
        outcome = rollout.recommendation()
        final[measure_name("recommended", known)] = score(outcome)
        name, action = _action(outcome)
        final[f"recommended_{name}"] = action.int() if name == "arm" else action
    del rollout
    data = host.result()
    for name, values in buffers.items():
        data[name].copy_(values.transpose(0, 1))
    if settings.every > 1:
        data |= _totals(scores, job, known)
    return Shard(problems, data | {name: values.cpu() for name, values in final.items()}, seconds)


def _action(outcome: Outcome) -> tuple[str, Tensor]:
    return ("x", outcome.play.x) if outcome.play.arm is None else ("arm", outcome.play.arm)


def _fields(outcome: Outcome, actions: bool) -> Columns:
    fields = {"reward": outcome.reward}
    if actions:
        fields.update([_action(outcome)])
        if outcome.play.context is not None:
            fields["context"] = outcome.play.context
    return fields


def _host_like(buffers: Columns) -> Columns:
    return {
        name: torch.zeros(values.transpose(0, 1).shape, dtype=values.dtype, device=CPU)
        for name, values in buffers.items()
    }


def _totals(scores: Float[Tensor, "T B"], job: Job, known: bool) -> Columns:
    """Cumulative and simple regret in the kept rounds, a few problems at a time."""
    columns, lower_is_better = kept_rounds(job.settings) - 1, known or job.env.minimize
    pieces: dict[str, list[Tensor]] = {"instant": [], "cumulative": [], "simple": []}
    for part in scores.T.split(max(TOTALLED_AT_ONCE // len(scores), 1)):
        instant = part.contiguous().cpu()
        for kind, kept in pieces.items():
            values = instant if kind == "instant" else accumulated(instant, kind, lower_is_better)
            kept.append(values[:, columns])
    return {measure_name(kind, known): torch.cat(kept) for kind, kept in pieces.items()}
