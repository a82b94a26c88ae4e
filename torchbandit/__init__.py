"""Differentiable Gaussian-process bandits, thousands at once, on CUDA or CPU."""

from torchbandit.lazy import exports

__version__ = "0.3.0"

_HOMES = {
    "ABTest": "identify.ab_test",
    "Actions": "spaces.base",
    "Arms": "spaces.arms",
    "AtLeast": "outcomes.goals",
    "AtMost": "outcomes.goals",
    "Bandit": "live.bandit",
    "Box": "spaces.box",
    "Choice": "spaces.parameters",
    "DeepKernel": "learning.deep_kernel",
    "Env": "envs.base",
    "ExpectedImprovement": "policies.baselines",
    "FindBest": "policies.find_best",
    "GP": "gp.model",
    "Int": "spaces.parameters",
    "Maximize": "outcomes.goals",
    "MeanOnly": "policies.baselines",
    "Minimize": "outcomes.goals",
    "MomentScore": "gp.scores",
    "Policy": "policies.base",
    "ProbabilityOfImprovement": "policies.baselines",
    "Random": "policies.random",
    "Real": "spaces.parameters",
    "Result": "tuning.result",
    "Run": "study.run",
    "SafeUCB": "policies.safe",
    "Setup": "study.setups",
    "Space": "spaces.mixed",
    "Study": "study.results",
    "Thompson": "policies.thompson",
    "TopTwoThompson": "policies.top_two",
    "Trial": "live.trial",
    "UCB": "policies.ucb",
    "VarianceOnly": "policies.baselines",
    "compare": "study.compare",
    "condition": "learning.condition",
    "load_study": "study.store",
    "local_workers": "study.workers",
    "maximize": "tuning.tune",
    "minimize": "tuning.tune",
    "optimize": "tuning.tune",
    "simulate": "study.compare",
    "sweep": "study.sweep",
}
_MODULES = (
    "designs",
    "envs",
    "identify",
    "integrations",
    "learning",
    "parts",
    "plot",
    "schedules",
    "tables",
    "testing",
)

__all__, __getattr__, __dir__ = exports(__name__, _HOMES, _MODULES)
