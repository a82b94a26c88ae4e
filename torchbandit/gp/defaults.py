"""Completes the user's `GP` with default modules and priors."""

import math
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from gpytorch import Module
from gpytorch.constraints import GreaterThan, Positive
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean, ZeroMean
from gpytorch.priors import NormalPrior
from torch import Tensor

from torchbandit.gp.model import GP
from torchbandit.gp.modules import (
    ArmCovariance,
    CorrelatedNormalPrior,
    DomeMean,
    Forgetting,
    GroupedMatern,
    Modules,
)
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.spaces.box import Box
from torchbandit.tensors import DOUBLE

# Normal priors, as (centre, spread), on the unit cube and standardised rewards.
LOG_OUTPUTSCALE = (0.8, 1.2)
LOG_NOISE = (-5.5, 3.0)
CONSTANT = (0.0, 2.0)
# A dome that is free to steepen keeps a run from summits near the edges.
BEND = (0.35, 0.2)
# Whoever lists arms has left the hopeless ones out, so their edges are not presumed worse.
ARMS_BEND = (0.0, 0.1)
LEAST_NOISE = 1e-10
# The sides of a Box are often alike, so their log lengthscales have a shared part and an own part.
# That lowered simple regret by a third in 20 dimensions. Other spaces have own parts only.
SHARED_SPREAD, OWN_SPREAD, LONE_SPREAD = 0.7, 0.55, 1.0
# A learned rate never falls below this, which bounds how many observations are kept.
LEAST_FORGETTING = 1e-3
# Changing one category leaves a correlation of 0.8, so main effects outweigh interactions. The
# prior is tight, because a few levels that happen to agree say little about the untried ones.
CATEGORY_LENGTHSCALE, CATEGORY_SPREAD = 2.5, 0.4


def build_modules(model: GP, space: Domain, contexts: int) -> Modules:
    """A private float64 copy on the CPU, with each positive parameter stored as its logarithm."""
    with torch.device("cpu"):
        encoding = space.encoding
        has_features = not isinstance(space, Arms) or space.has_features
        ordered = encoding.upper * _numbers(encoding.categorical).logical_not() * has_features
        # Distances grow as √d, and a shorter lengthscale would leave all points unrelated.
        lengthscale = 0.35 * math.sqrt((max(encoding.groups) + 1 + contexts) / 6)
        kernel = deepcopy(model.kernel)
        if isinstance(space, Arms) and space.covariance is not None and kernel is not None:
            raise ValueError("these arms have a covariance matrix, so the GP takes no kernel")
        if kernel is None:
            kernel = _default_kernel(space, contexts, lengthscale, model.learn)
        mean = deepcopy(model.mean)
        if mean is None:
            dome = DomeMean(torch.nn.functional.pad(ordered, (0, contexts)))
            mean = dome if model.learn else ZeroMean()
        modules = Modules(mean, kernel, Forgetting() if model.forgetting else None)
        modules.to("cpu", DOUBLE)

        for module in list(modules.modules()):
            _use_logarithms(module)
        noise = modules.likelihood.noise_covar
        if model.learn and model.noise is None:
            _set_logarithm(noise, "raw_noise", math.exp(LOG_NOISE[0]), floor=LEAST_NOISE)
            _add_prior(noise, "raw_noise", *LOG_NOISE)
        else:
            _set_logarithm(noise, "raw_noise", math.exp(-6) if model.noise is None else model.noise)
            noise.raw_noise.requires_grad_(False)
        if modules.forgetting is not None:
            _set_forgetting(modules.forgetting, model.forgetting)
        if model.learn:
            _add_default_priors(
                modules, lengthscale, ARMS_BEND if isinstance(space, Arms) else BEND
            )
        else:
            modules.requires_grad_(False)
        return modules


def _default_kernel(space: Domain, contexts: int, lengthscale: float, learn: bool) -> Kernel:
    if isinstance(space, Arms) and not space.has_features:
        return _kernel_without_features(space, contexts, lengthscale, learn)
    encoding = space.encoding
    first = max(encoding.groups) + 1
    groups = [*encoding.groups, *range(first, first + contexts)]
    if len(set(groups)) == len(groups):
        base = MaternKernel(nu=2.5, ard_num_dims=len(groups))
    else:
        base = GroupedMatern(groups)
    start = torch.full((first + contexts,), lengthscale, dtype=DOUBLE)
    spread = torch.full_like(start, LONE_SPREAD)
    for feature, group in enumerate(encoding.groups):
        if encoding.categorical[feature]:
            start[group], spread[group] = CATEGORY_LENGTHSCALE, CATEGORY_SPREAD
        elif not learn:
            start[group] = lengthscale * encoding.width[feature]
    _set_logarithm(base, "raw_lengthscale", start)
    if learn and isinstance(space, Box):
        covariance = spread.square().diag()
        covariance[:first, :first] = SHARED_SPREAD**2 + OWN_SPREAD**2 * torch.eye(
            first, dtype=DOUBLE
        )
        prior = CorrelatedNormalPrior(start.log(), covariance)
        base.register_prior(
            "raw_lengthscale_prior", prior, partial(_parameter, name="raw_lengthscale")
        )
    elif learn:
        _add_prior(base, "raw_lengthscale", start.log(), spread)
    return _scaled(base)


def _kernel_without_features(arms: Arms, contexts: int, lengthscale: float, learn: bool) -> Kernel:
    own = [0] if contexts else None
    base: Kernel
    if arms.covariance is None:
        # Whole numbers lie ten lengthscales apart, where the correlation is 2e-22.
        base = RBFKernel(active_dims=own)
        _set_logarithm(base, "raw_lengthscale", 0.1)
        base.requires_grad_(False)
    else:
        base = ArmCovariance(arms.covariance / (arms.covariance.diag().mean() if learn else 1))
    if contexts:
        context = MaternKernel(ard_num_dims=contexts, active_dims=range(1, 1 + contexts))
        _set_logarithm(context, "raw_lengthscale", lengthscale)
        base = base * context
    return _scaled(base)


def _scaled(base: Kernel) -> Kernel:
    # Given a real kernel, the constructor asks for its batch shape, which imports SymPy.
    kernel = ScaleKernel(SimpleNamespace(active_dims=None))
    kernel.base_kernel = base
    _set_logarithm(kernel, "raw_outputscale", 1.0)
    return kernel


def _set_forgetting(module: Forgetting, forgetting: float | str | None) -> None:
    if isinstance(forgetting, str):
        _set_logarithm(module, "raw_rate", 0.003, floor=LEAST_FORGETTING / 2)
        _add_prior(module, "raw_rate", math.log(0.003), 2.0)
    else:
        _set_logarithm(module, "raw_rate", -math.log1p(-(forgetting or 0)) / 2)
        module.requires_grad_(False)


def _add_default_priors(modules: Modules, lengthscale: float, bend: tuple[float, float]) -> None:
    """A handful of points cannot fix a scale that has no prior."""
    for module in list(modules.modules()):
        if isinstance(module, Kernel) and module.has_lengthscale:
            _add_prior(module, "raw_lengthscale", math.log(lengthscale), LONE_SPREAD)
        if isinstance(module, ScaleKernel):
            _add_prior(module, "raw_outputscale", *LOG_OUTPUTSCALE)
    if isinstance(modules.mean_module, ConstantMean):
        _add_prior(modules.mean_module, "raw_constant", *CONSTANT)
    if isinstance(modules.mean_module, DomeMean):
        _add_prior(modules.mean_module, "bend", *bend)


def _add_prior(module: Module, name: str, centre: float | Tensor, spread: float | Tensor) -> None:
    """A normal prior on a free parameter, unless the user gave it a prior or bounds."""
    constraint = module.constraint_for_parameter_name(name)
    own = any(
        name.removeprefix("raw_") in prior or prior == "mean_prior" for prior in module._priors
    )
    if getattr(module, name).requires_grad and not own and is_logarithm(constraint) is not False:
        prior = NormalPrior(_numbers(centre), _numbers(spread), validate_args=False)
        module.register_prior(f"{name}_prior", prior, partial(_parameter, name=name))


def _parameter(module: Module, name: str) -> Tensor:
    return getattr(module, name)


def is_logarithm(constraint: GreaterThan | None) -> bool | None:
    """Whether a parameter is floor + exp(raw); None if it has no constraint."""
    if constraint is None:
        return None
    return isinstance(constraint, GreaterThan) and constraint._transform is torch.exp


def _use_logarithms(module: torch.nn.Module) -> None:
    for name, raw in list(module.named_parameters(recurse=False)):
        constraint: Any = getattr(module, f"{name}_constraint", None)
        if type(constraint) is Positive and constraint.enforced and not is_logarithm(constraint):
            _set_logarithm(module, name, constraint.transform(raw.detach()))


def _set_logarithm(module: Module, name: str, value: float | Tensor, floor: float = 0.0) -> None:
    """Make a parameter `floor + value`."""
    constraint = GreaterThan(0.0, transform=torch.exp, inv_transform=torch.log)
    constraint.lower_bound = _numbers(floor)
    module.register_constraint(name, constraint)
    raw = getattr(module, name)
    raw.data = _numbers(value).clamp_min(1e-300).log().expand(raw.shape).clone()


def _numbers(values: float | list[bool] | Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=DOUBLE)
