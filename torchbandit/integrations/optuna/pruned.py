"""What a pruned trial would have ended on, judged by the trials that ran to the end."""

import math
from collections.abc import Sequence

import numpy as np
from optuna.trial import FrozenTrial


class Forecast:
    """Takes a trial to keep its standing among the complete ones from its last step to the end.

    So the reported values may be in other units than the objective, as long as the same direction
    is good, which pruners need too. No pruned trial is taken to beat every complete one.

    Args:
        sign: 1 where low values are good, and -1 otherwise.
    """

    def __init__(self, complete: Sequence[FrozenTrial], sign: int) -> None:
        self._sign, self._curves, finals = sign, [], []
        for trial in complete:
            reports = [pair for pair in trial.intermediate_values.items() if math.isfinite(pair[1])]
            if reports and trial.value is not None and math.isfinite(trial.value):
                steps, values = np.array(sorted(reports), dtype=float).T
                self._curves.append((steps, sign * values))
                finals.append(sign * trial.value)
        self._finals = np.sort(finals)
        self._standings: dict[int, np.ndarray] = {}
        self.size = len(complete)

    def __call__(self, trial: FrozenTrial) -> float:
        """NaN for a trial that reported nothing, or diverged."""
        if (step := trial.last_step) is None or not math.isfinite(trial.intermediate_values[step]):
            return math.nan
        if not self._curves:
            return trial.intermediate_values[step]
        if step not in self._standings:
            self._standings[step] = np.sort([np.interp(step, *curve) for curve in self._curves])
        value, then, finals = (
            self._sign * trial.intermediate_values[step],
            self._standings[step],
            self._finals,
        )
        spread = np.ptp(then) and np.ptp(finals) / np.ptp(then)
        beyond = max(value - then[-1], 0) * (spread or 1)
        return self._sign * float(np.interp(value, then, finals) + beyond)
