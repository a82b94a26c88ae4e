"""The best rows of a table, by what is expected of them rather than by their luck."""

import numpy as np
import pandas as pd

from torchbandit.campaigns.learner import Learner
from torchbandit.campaigns.results import Results, key, records
from torchbandit.outcomes.pareto import non_dominated
from torchbandit.tensors import as_double

CONFIDENCE = 0.95
SURE = ("", "sure")


def best_rows(learner: Learner, results: Results, among: np.ndarray | bool = True) -> pd.DataFrame:
    """The expected outcomes of the best rows that kept every limit, by their positions.

    They are the Pareto front of these rows, which for one objective is one row. With them comes
    the front of those that are `SURE`: they keep the limits with `CONFIDENCE`, and not by luck.
    """
    outcomes, places = learner.campaign.outcomes, np.flatnonzero(learner.keeps_limits & among)
    if not len(places):
        return pd.DataFrame()
    settings = records(results.settings[learner.campaign.space.names].iloc[places])
    # Of a setting's replicates, the latest stands for all.
    latest = ~pd.Series(map(key, settings)).duplicated(keep="last").to_numpy()
    settings = [setting for setting, kept in zip(settings, latest, strict=True) if kept]
    expected = learner.expected(settings).set_axis(places[latest])
    values = as_double(expected.xs("mean", axis=1, level=1), "outcomes").clone()
    if outcomes.constraints:
        # Each limit gets an equal share of the doubt, on one side of an interval.
        bounds = learner.expected(settings, 1 - 2 * (1 - CONFIDENCE) / len(outcomes.constraints))
        for place in outcomes.constraints:
            side = "low" if outcomes.signs[place] > 0 else "high"
            values[:, place] = as_double(bounds[outcomes.names[place], side], "bounds")
    sure = outcomes.feasible(values)
    front = outcomes.front(values) | non_dominated(gains := outcomes.gains(values), sure | True)
    ties = pd.DataFrame(gains.numpy()).assign(sure=sure.numpy()).duplicated().to_numpy()
    first = outcomes.objectives[0]
    expected[SURE] = sure.numpy()
    return expected[front.numpy() & ~ties].sort_values(
        (outcomes.names[first], "mean"), ascending=outcomes.signs[first] < 0, kind="stable"
    )
