"""Optuna objectives with conditional parameters or learning curves, whose fits take milliseconds.

The sampler was developed on `DEVELOPMENT`. `REPORTED` was fixed first, and is only measured.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import optuna
from sklearn import datasets, linear_model, neighbors, neural_network, svm, tree
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

EPOCHS = 16


class Task(NamedTuple):
    objective: Callable[[optuna.Trial], float]
    prunes: bool = False


@cache
def split(name: str, rows: int) -> tuple[np.ndarray, ...]:
    """Standardised features and targets to fit on, and up to 600 others to score on."""
    data = {
        "friedman": lambda: datasets.make_friedman1(800, 7, noise=0.5, random_state=0),
        "clusters": lambda: datasets.make_classification(
            900, 12, n_informative=8, n_classes=4, random_state=0
        ),
    }.get(name, lambda: getattr(datasets, f"load_{name}")(return_X_y=True))()
    x, test_x, y, test_y = train_test_split(*data, train_size=rows, random_state=0)
    scaler = StandardScaler().fit(x)
    return scaler.transform(x), y, scaler.transform(test_x[:600]), test_y[:600]


def kernel_of(trial: optuna.Trial, prefix: str = "") -> dict[str, Any]:
    params = {"kernel": trial.suggest_categorical(f"{prefix}kernel", ["linear", "rbf", "poly"])}
    if params["kernel"] != "linear":
        params["gamma"] = trial.suggest_float(f"{prefix}gamma", 1e-4, 10, log=True)
    if params["kernel"] == "poly":
        params["degree"] = trial.suggest_int(f"{prefix}degree", 2, 5)
        params["coef0"] = trial.suggest_float(f"{prefix}coef0", 0, 2)
    return params


def neighbours_of(trial: optuna.Trial) -> dict[str, Any]:
    return {
        "n_neighbors": trial.suggest_int("neighbours", 1, 50, log=True),
        "weights": trial.suggest_categorical("weights", ["uniform", "distance"]),
    }


def tree_of(trial: optuna.Trial) -> dict[str, Any]:
    return {
        "max_depth": trial.suggest_int("depth", 1, 16),
        "min_samples_leaf": trial.suggest_int("leaf", 1, 32, log=True),
        "random_state": 0,
    }


def classifier(name: str, rows: int) -> Task:
    """The error rate of a support vector machine, nearest neighbours or a tree."""

    def objective(trial: optuna.Trial) -> float:
        family = trial.suggest_categorical("family", ["svm", "neighbours", "tree"])
        if family == "svm":
            penalty = trial.suggest_float("C", 1e-3, 1e3, log=True)
            model = svm.SVC(C=penalty, max_iter=2000, **kernel_of(trial))
        elif family == "neighbours":
            model = neighbors.KNeighborsClassifier(**neighbours_of(trial))
        else:
            model = tree.DecisionTreeClassifier(**tree_of(trial))
        x, y, test_x, test_y = split(name, rows)
        return 1 - model.fit(x, y).score(test_x, test_y)

    return Task(objective)


def regressor(name: str, rows: int) -> Task:
    """The RMSE of one of four families, of which two have a kernel."""

    def objective(trial: optuna.Trial) -> float:
        family = trial.suggest_categorical("family", ["svm", "ridge", "neighbours", "tree"])
        if family == "svm":
            penalty = trial.suggest_float("C", 1e-3, 1e3, log=True)
            epsilon = trial.suggest_float("epsilon", 1e-3, 1, log=True)
            model = svm.SVR(C=penalty, epsilon=epsilon, max_iter=2000, **kernel_of(trial))
        elif family == "ridge":
            alpha = trial.suggest_float("alpha", 1e-4, 1e3, log=True)
            model = KernelRidge(alpha, **kernel_of(trial, "ridge_"))
        elif family == "neighbours":
            model = neighbors.KNeighborsRegressor(**neighbours_of(trial))
        else:
            model = tree.DecisionTreeRegressor(**tree_of(trial))
        x, y, test_x, test_y = split(name, rows)
        model.fit(x, (y - y.mean()) / y.std())
        return root_mean_squared_error(test_y, model.predict(test_x) * y.std() + y.mean())

    return Task(objective)


def by_epoch(trial: optuna.Trial, epoch: Callable[[], float]) -> float:
    for step in range(1, EPOCHS + 1):
        trial.report(loss := epoch(), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def network(name: str, rows: int) -> Task:
    """The log loss of a small network, reported after each epoch."""

    def objective(trial: optuna.Trial) -> float:
        model = neural_network.MLPClassifier(
            trial.suggest_int("width", 4, 64, log=True),
            trial.suggest_categorical("activation", ["relu", "tanh", "logistic"]),
            learning_rate_init=trial.suggest_float("rate", 1e-4, 1, log=True),
            alpha=trial.suggest_float("alpha", 1e-6, 10, log=True),
            beta_1=trial.suggest_float("beta", 0, 0.99),
            batch_size=trial.suggest_int("batch", 32, 256, step=32),
            random_state=np.random.RandomState(0),
        )
        x, y, test_x, test_y = split(name, rows)

        def epoch() -> float:
            return log_loss(
                test_y, model.partial_fit(x, y, classes=np.unique(y)).predict_proba(test_x)
            )

        return by_epoch(trial, epoch)

    return Task(objective, prunes=True)


def descent(name: str, rows: int) -> Task:
    """The RMSE of a linear model on random features, reported after each epoch."""

    def objective(trial: optuna.Trial) -> float:
        x, y, test_x, test_y = split(name, rows)
        random = np.random.default_rng(0)
        scale = trial.suggest_float("scale", 1e-2, 10, log=True)
        weights, phases = scale * random.normal(size=(x.shape[1], 128)), random.uniform(0, 7, 128)
        x, test_x = (np.cos(own @ weights + phases) / 8 for own in (x, test_x))
        model = linear_model.SGDRegressor(
            trial.suggest_categorical("loss", ["squared_error", "huber", "epsilon_insensitive"]),
            alpha=trial.suggest_float("alpha", 1e-7, 1, log=True),
            eta0=trial.suggest_float("rate", 1e-4, 1, log=True),
            power_t=trial.suggest_float("decay", 0, 0.5),
            epsilon=trial.suggest_float("epsilon", 1e-2, 10, log=True),
            random_state=0,
        )

        def epoch() -> float:
            return float(np.std(model.partial_fit(x, y - y.mean()).predict(test_x) - test_y))

        return by_epoch(trial, epoch)

    return Task(objective, prunes=True)


REPORTED = {
    "classifier-digits": classifier("digits", 300),
    "regressor-diabetes": regressor("diabetes", 200),
    "halving-digits": network("digits", 400),
}
DEVELOPMENT = {
    "classifier-clusters": classifier("clusters", 250),
    "regressor-friedman": regressor("friedman", 150),
    "halving-clusters": network("clusters", 300),
    "halving-friedman": descent("friedman", 300),
}
