"""Means, intervals and pairing over problems."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from torchbandit.study.run import Run

Sample = Float[np.ndarray, "B ..."]

MOST_TIMES = 512


class Interval(NamedTuple):
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@np.errstate(all="ignore")
def interval(sample: Sample, confidence: float) -> Interval:
    """Student's interval for the mean over problems. One problem gives NaN ends."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95, not {confidence!r}")
    count = len(sample)
    mean = sample.mean(0)
    error = sample.std(0, ddof=1) / np.sqrt(count) if count > 1 else np.nan
    margin = error * stdtrit(count - 1, (1 + confidence) / 2)
    return Interval(mean, mean - margin, mean + margin)


def mean_curves(
    runs: dict[str, Run], kind: str, x: str, confidence: float
) -> dict[str, tuple[np.ndarray, Interval]]:
    """For each policy on one environment, rounds or times, and a measure's interval at each.

    A curve by time runs from when every problem has finished a trial to when all have ended.
    """
    if x not in ("round", "time"):
        raise ValueError(f'x must be "round" or "time", not {x!r}')
    times = _common_times(runs) if x == "time" else None
    curves = {}
    for policy, sample in samples(runs, kind, times).items():
        places = runs[policy].rounds.numpy()
        if times is not None:
            own = slice(*np.searchsorted(times, _span(runs[policy])) + np.array([0, 1]))
            places, sample = times[own], sample[:, own]
        curves[policy] = places, interval(sample, confidence)
    return curves


def _span(run: Run) -> tuple[float, float]:
    return run.clock.amin(1).max().item(), run.clock.max().item()


def _common_times(runs: dict[str, Run]) -> Float[np.ndarray, " times"]:
    """Every time at which a trial finished or, if those are too many, evenly spaced ones."""
    times = np.unique(np.concatenate([np.unique(run.clock.numpy()) for run in runs.values()]))
    if len(times) <= MOST_TIMES:
        return times
    ends = [end for run in runs.values() for end in _span(run)]
    return np.union1d(np.linspace(min(ends), max(ends), MOST_TIMES), ends)


def samples(runs: dict[str, Run], kind: str, times: np.ndarray | None = None) -> dict[str, Sample]:
    """A measure for each policy on one environment, by round or at these `times`.

    Where failures leave a problem with no figure, it gets the worst of any policy in that round:
    leaving it out would reward a policy for failing.
    """
    values = {
        policy: (run.measure(kind) if times is None else run.measure_by_time(kind, times)).numpy()
        for policy, run in runs.items()
    }
    if not any(np.isnan(sample).any() for sample in values.values()):
        return values
    worse = np.fmax if next(iter(runs.values())).wants_low(kind) else np.fmin
    worst = worse.reduce([worse.reduce(sample) for sample in values.values()])
    return {policy: np.where(np.isnan(sample), worst, sample) for policy, sample in values.items()}
