"""Fit scikit-learn models on grids of settings, and store their losses for the regret suite.

    python -m benchmarks.tabulate

New tables are new problems, so the peers' stored runs on them must then be played again.
"""

import warnings
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVR

from benchmarks.grids import TABULATED
from benchmarks.tuning_tasks import held_out


def tabulate(loss: Callable[..., float], **axes: Any) -> np.ndarray:
    settings = product(*(np.asarray(values).tolist() for values in axes.values()))
    losses = [loss(**dict(zip(axes, setting, strict=True))) for setting in settings]
    return np.float32(losses).reshape([len(values) for values in axes.values()])


def svr() -> np.ndarray:
    return tabulate(
        held_out(datasets.load_diabetes, 250, lambda **p: SVR(max_iter=5000, **p)),
        C=np.geomspace(1e-1, 1e5, 13),
        gamma=np.geomspace(1e-5, 10, 13),
        epsilon=np.geomspace(0.5, 128, 9),
    )


def boosting() -> np.ndarray:
    def model(**params: Any) -> Any:
        return GradientBoostingClassifier(max_features="sqrt", random_state=0, **params)

    return tabulate(
        held_out(datasets.load_breast_cancer, 200, model),
        learning_rate=np.geomspace(0.02, 2, 7),
        n_estimators=[3, 6, 12, 24, 48],
        max_depth=[1, 2, 3, 5],
        min_samples_leaf=[1, 3, 9, 27, 81],
    )


def network() -> np.ndarray:
    def model(**params: Any) -> Any:
        return MLPClassifier(max_iter=6, random_state=0, **params)

    return tabulate(
        held_out(datasets.load_digits, 512, model),
        learning_rate_init=np.geomspace(1e-4, 1, 9),
        alpha=np.geomspace(1e-4, 10, 6),
        hidden_layer_sizes=[4, 8, 16, 32, 64],
        batch_size=[32, 64, 128, 256],
    )


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        np.savez_compressed(TABULATED, svr=svr(), boosting=boosting(), network=network())
