"""Real tuning tasks whose fit takes milliseconds. Each loss depends on its parameters alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import torchbandit as tb
from benchmarks.grids import LDA


class Task(NamedTuple):
    loss: Callable[..., float]
    space: tb.Space


def held_out(
    load: Callable[..., Any], rows: int, model: Callable[..., Any]
) -> Callable[..., float]:
    """Fit on `rows` rows, and give the RMSE or log loss on the rest."""
    x, test_x, y, test_y = train_test_split(*load(return_X_y=True), train_size=rows, random_state=0)
    scaler = StandardScaler().fit(x)
    x, test_x = scaler.transform(x), scaler.transform(test_x)

    def loss(**params: Any) -> float:
        fitted = model(**params).fit(x, y)
        if hasattr(fitted, "predict_proba"):
            return log_loss(test_y, fitted.predict_proba(test_x))
        return root_mean_squared_error(test_y, fitted.predict(test_x))

    return loss


def svr() -> Task:
    space = tb.Space(
        C=tb.Real(1e-2, 1e4, log=True),
        gamma=tb.Real(1e-4, 1, log=True),
        epsilon=tb.Real(1e-1, 1e2, log=True),
        coef0=tb.Real(0, 2),
        degree=tb.Int(1, 4),
        kernel=tb.Choice(["rbf", "poly", "sigmoid"]),
    )
    return Task(held_out(datasets.load_diabetes, 250, lambda **p: SVR(max_iter=5000, **p)), space)


def boosting() -> Task:
    space = tb.Space(
        learning_rate=tb.Real(1e-2, 1, log=True),
        n_estimators=tb.Int(2, 30, log=True),
        max_depth=tb.Int(1, 6),
        min_samples_leaf=tb.Int(1, 64, log=True),
        subsample=tb.Real(0.3, 1),
        max_features=tb.Choice(["sqrt", 0.5, None]),
        loss=tb.Choice(["log_loss", "exponential"]),
    )

    def model(**params: Any) -> Any:
        return GradientBoostingClassifier(random_state=0, **params)

    return Task(held_out(datasets.load_breast_cancer, 200, model), space)


def network() -> Task:
    space = tb.Space(
        learning_rate_init=tb.Real(1e-4, 1, log=True),
        alpha=tb.Real(1e-6, 10, log=True),
        hidden_layer_sizes=tb.Int(4, 64, log=True),
        batch_size=tb.Int(32, 256, step=32),
        activation=tb.Choice(["relu", "tanh", "logistic"]),
        solver=tb.Choice(["adam", "sgd"]),
    )

    def model(**params: Any) -> Any:
        return MLPClassifier(max_iter=8, random_state=0, **params)

    return Task(held_out(datasets.load_digits, 512, model), space)


def lda(path: Path = LDA) -> Task:
    """The online LDA grid of Snoek, Larochelle and Adams (2012), by each setting's position."""
    table = np.loadtxt(path, delimiter=",")
    positions = [np.unique(column, return_inverse=True)[1] for column in table[:, :3].T]
    perplexity = dict(zip(zip(*positions, strict=True), table[:, 3].tolist(), strict=True))
    kappa, tau, batch = (tb.Int(0, int(position.max())) for position in positions)
    space = tb.Space(kappa=kappa, tau=tau, batch=batch)
    return Task(lambda kappa, tau, batch: perplexity[kappa, tau, batch], space)


TASKS = {"svr-diabetes": svr, "boosting-cancer": boosting, "network-digits": network, "lda": lda}
