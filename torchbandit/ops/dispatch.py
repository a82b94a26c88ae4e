"""Chooses between an operation's torch reference and its Triton kernel."""

import os
import shutil
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import torch

Operation = TypeVar("Operation", bound=Callable[..., Any])


@cache
def can_fuse(device: torch.device) -> bool:
    """Triton needs an Ampere card or newer, and a C compiler for its launchers."""
    return (
        find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    )


def fusable(reference: Operation) -> Operation:
    """Run the function of the same module and name in `ops.triton` where the device allows.

    The first argument, a tensor, gives the device. That function returns `NotImplemented` at
    sizes where the reference is quicker. The reference stays reachable as `__wrapped__`.
    """

    @cache
    def fused() -> Callable[..., Any]:
        module = import_module(reference.__module__.replace(".ops.", ".ops.triton."))
        return getattr(module, reference.__name__)

    @wraps(reference)
    def run(first: torch.Tensor, *rest: Any, **options: Any) -> Any:
        if first.is_cuda and can_fuse(first.device):
            # Triton launches on the current card, whichever one holds the tensors.
            with torch.cuda.device(first.get_device()):
                result = fused()(first, *rest, **options)
            if result is not NotImplemented:
                return result
        return reference(first, *rest, **options)

    return cast(Operation, run)
