"""Stores each parameter in a form that a fit can move without leaving what is allowed."""

from typing import Any

import torch
from gpytorch import Module
from gpytorch.constraints import GreaterThan, Interval, Positive
from torch import Tensor

from torchbandit.gp.modules import Modules, constraint_of, is_logarithm
from torchbandit.tensors import DOUBLE

# Bounds are drawn in by this much, since a prior's density may vanish at its very end.
MARGIN = 1e-9


def reparametrise(modules: Modules) -> None:
    """Positive parameters become logarithms, and limits that nothing enforces become `bounds`.

    Those come from constraints without a transform, as in BoTorch, and from priors' supports.
    """
    for _, _, prior, _, _ in modules.named_priors():
        # A step to a value of no density is then turned down, where torch would raise an error.
        for part in (prior, getattr(prior, "base_dist", prior)):
            part._validate_args = False
    for path, raw in list(modules.named_parameters(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        module: Any = modules.get_submodule(owner)
        constraint: Any = constraint_of(modules, path)
        lower, upper = _support(module, name)
        if constraint is not None and not constraint.enforced and raw.requires_grad:
            lower, upper = (
                lower.maximum(constraint.lower_bound),
                upper.minimum(constraint.upper_bound),
            )
            if (lower >= 0).all():
                set_logarithm(module, name, raw.detach().where(raw > 0, 1.0).clamp(lower, upper))
        elif type(constraint) is Positive and constraint.enforced and not is_logarithm(constraint):
            set_logarithm(module, name, constraint.transform(raw.detach()))
        if raw.requires_grad and (ends := _raw_bounds(constraint_of(modules, path), lower, upper)):
            if (ends[0] > ends[1]).any():
                raise ValueError(f"the prior of {path} allows no value that its constraint does")
            modules.bounds[path] = ends[0].expand(raw.shape), ends[1].expand(raw.shape)
            raw.data = raw.detach().clamp(*ends)


def set_logarithm(module: Module, name: str, value: float | Tensor, floor: float = 0.0) -> None:
    """Make a parameter `floor + value`."""
    constraint = GreaterThan(0.0, transform=torch.exp, inv_transform=torch.log)
    constraint.lower_bound = torch.tensor(floor, dtype=DOUBLE)
    module.register_constraint(name, constraint)
    raw = getattr(module, name)
    raw.data = (
        torch.as_tensor(value, dtype=DOUBLE).clamp_min(1e-300).log().expand(raw.shape).clone()
    )


def _support(module: torch.nn.Module, name: str) -> tuple[Tensor, Tensor]:
    """Of the prior on a parameter's value."""
    word = "mean" if name == "raw_constant" else name.removeprefix("raw_")
    prior: Any = getattr(module, f"{word}_prior", None)
    support = None
    if prior is not None and getattr(prior, "_transform", None) is None:
        try:
            support = prior.support
        except NotImplementedError:
            support = None
    lower, upper = (
        getattr(support, "lower_bound", -torch.inf),
        getattr(support, "upper_bound", torch.inf),
    )
    return torch.as_tensor(lower, dtype=DOUBLE), torch.as_tensor(upper, dtype=DOUBLE)


def _raw_bounds(
    constraint: Interval | None, lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor] | None:
    """None if the constraint's transform keeps the value within these anyway."""
    if constraint is not None and constraint.enforced:
        least, most = constraint.lower_bound, constraint.upper_bound
        if (lower >= most).any() or (upper <= least).any():
            return torch.ones_like(lower), torch.zeros_like(upper)
        lower = constraint.inverse_transform(lower).where(lower > least, -torch.inf)
        upper = constraint.inverse_transform(upper).where(upper < most, torch.inf)
    if lower.isinf().all() and upper.isinf().all():
        return None
    return lower + MARGIN, upper - MARGIN
