"""Torch modules as plain data: the name of a known class, its arguments, and its tensors."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.nn import Module, Parameter

Recipe = dict[str, Any]

_SHAPED = ("ard_num_dims",)
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "SiLU", "GELU", "ELU", "Softplus")
# The only classes that a file can have built, with the attributes that are arguments of each.
ARGUMENTS: dict[str, dict[str, tuple[str, ...]]] = {
    "gpytorch.kernels": {
        "MaternKernel": ("nu", *_SHAPED),
        "RBFKernel": _SHAPED,
        "RQKernel": _SHAPED,
        "PeriodicKernel": _SHAPED,
        "LinearKernel": _SHAPED,
        "ScaleKernel": ("base_kernel",),
        "AdditiveKernel": (),
        "ProductKernel": (),
    },
    "gpytorch.means": {"ConstantMean": (), "ZeroMean": (), "LinearMean": ()},
    "gpytorch.constraints": {
        "Positive": (),
        "GreaterThan": ("lower_bound",),
        "LessThan": ("upper_bound",),
        "Interval": ("lower_bound", "upper_bound"),
    },
    "torch.nn": {"Sequential": (), "Linear": ("in_features", "out_features")}
    | dict.fromkeys(_ACTIVATIONS, ()),
    "torchbandit.learning.deep_kernel": {
        "DeepKernel": ("network", *_SHAPED),
        "DeepMean": ("network",),
    },
    "torchbandit.learning.prior": {"_Affine": ("offset", "factor")},
    "torchbandit.learning.explore": {"AlphaSchedule": ("rounds",)},
}
HOMES = {name: home for home, names in ARGUMENTS.items() for name in names}


class NoRecipeError(ValueError):
    """A module has a part that is not among the known ones."""


def mark_learned(module: Module) -> None:
    """Its owner has no code that would make it again, so a file must hold it."""
    vars(module)["_learned"] = True


def is_learned(value: Any) -> bool:
    return isinstance(value, Module) and "_learned" in vars(value)


def recipe_of(module: Module) -> Recipe:
    """It knows nothing of rarer settings, so compare the result of `assemble` with `module`."""
    tensors = dict(module.named_parameters(remove_duplicate=False))
    if len(tensors) > len(list(module.parameters())):
        raise NoRecipeError("shared weights")
    fixed = [name for name, tensor in tensors.items() if not tensor.requires_grad]
    tensors |= module.named_buffers(remove_duplicate=False)  # type: ignore[arg-type]
    return {"structure": _structure(module), "tensors": tensors, "fixed": fixed}


def assemble(recipe: Recipe) -> Module:
    with torch.inference_mode(False), torch.device("cpu"):
        module = _built(recipe["structure"])
        for path, tensor in recipe["tensors"].items():
            within, _, name = path.rpartition(".")
            owner, tensor = module.get_submodule(within), tensor.detach().clone()
            if name in owner._parameters:
                owner._parameters[name] = Parameter(tensor, path not in recipe["fixed"])
            elif name in owner._buffers:
                setattr(owner, name, tensor)
            else:
                raise NoRecipeError(path)
    mark_learned(module)
    return module


def _structure(module: Module) -> Recipe:
    name = type(module).__name__
    if _class(name) is not type(module) or module._forward_hooks or module._forward_pre_hooks:
        raise NoRecipeError(name)
    own: Any = module
    given = {key: getattr(module, key) for key in ARGUMENTS[HOMES[name]][name]}
    given = {key: value for key, value in given.items() if value is not None}
    parts: Any = own if name == "Sequential" else getattr(module, "kernels", [])
    if name in ("Linear", "LinearMean"):
        given["bias"] = own.bias is not None
    if name == "LinearMean":
        given["input_size"] = len(own.weights)
    if name == "DeepKernel":
        given["kernel"] = own.feature_kernel
    if hasattr(module, "weight_prior"):
        given["spread"] = own.weight_prior.scale.item()
    return {
        "class": name,
        "parts": [_structure(part) for part in parts],
        "arguments": {key: own for key, own in given.items() if not isinstance(own, Module)},
        "modules": {key: _structure(own) for key, own in given.items() if isinstance(own, Module)},
        "constraints": {
            key.removesuffix("_constraint"): _structure(constraint)
            for key, constraint in getattr(module, "_constraints", {}).items()
        },
        "logarithm": getattr(module, "_transform", None) is torch.exp,
    }


def _built(structure: Recipe) -> Any:
    make: Callable[..., Any] = _class(name := structure["class"])
    parts = [_built(part) for part in structure["parts"]]
    given = structure["arguments"] | {key: _built(own) for key, own in structure["modules"].items()}
    if structure["logarithm"]:
        given |= {"transform": torch.exp, "inv_transform": torch.log}
    if name in ("Linear", "LinearMean"):
        # Their first weights would be drawn from the global generator.
        with torch.device("meta"):
            module = make(**given)
        for key, weight in list(module.named_parameters()):
            module._parameters[key] = Parameter(torch.zeros(weight.shape))
        return module
    module = make(*parts, **given)
    for key, constraint in structure["constraints"].items():
        module.register_constraint(key, _built(constraint))
    return module


def _class(name: str) -> type:
    if name not in HOMES:
        raise NoRecipeError(name)
    return getattr(import_module(HOMES[name]), name)
