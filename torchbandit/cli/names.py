"""The words that the command line knows."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

# Each with its name in `torchbandit`.
POLICIES = {
    "ucb": "UCB",
    "thompson": "Thompson",
    "ts": "Thompson",
    "find-best": "FindBest",
    "random": "Random",
    "ei": "ExpectedImprovement",
    "pi": "ProbabilityOfImprovement",
    "mean": "MeanOnly",
    "variance": "VarianceOnly",
    "top-two": "TopTwoThompson",
}
SCHEDULES = ("srinivas", "srinivas_rkhs", "igp_ucb", "kandasamy")
DESIGNS = {"sobol": "Sobol", "uniform": "Uniform", "central": "Central", "given": "Given"}
MODELS = ("default", "textbook")
DURATIONS = ("exponential", "half-normal", "uniform")
# What a policy may have of its own, besides its parameters.
SETUP_KEYS = ("model", "design", "batch", "delay", "workers")
RESULTS = "torchbandit-results"


def check_known(
    names: Iterable[object], valid: Collection[str], kind: str, where: str = ""
) -> None:
    for name in names:
        if not isinstance(name, str) or name not in valid:
            nearest = get_close_matches(str(name).lower(), list(valid), 1, cutoff=0)
            hint = f"; did you mean {nearest[0]!r}? Valid: {', '.join(valid)}" if valid else ""
            raise ValueError(f"unknown {kind} {name!r}{where}{hint or ', which takes none'}")
