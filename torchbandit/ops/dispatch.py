"""Chooses between an operation's torch reference and its Triton kernel.

A kernel is compiled in variants, such as one for each profile. Each variant is checked against the
reference at its first use on a device. One that fails, then or later, is not used again, and the
others are, so the route that a call takes does not depend on what else the process has run.
"""

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

Operation = TypeVar("Operation", bound=Callable[..., Any])

# Imported on use, since it imports the operations.
CHECK = "torchbandit.ops.triton.check"
SWITCH = "TORCHBANDIT_FUSED"
SETTINGS = {"": True, "1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class FusedPathWarning(RuntimeWarning):
    """A Triton kernel failed, and its reference runs instead."""


class _Verdicts:
    """What is known of the kernels on one device."""

    def __init__(self) -> None:
        # Held through a variant's first use, so that no thread trusts it before its check ends.
        self.lock = threading.RLock()
        self.sound: dict[Hashable, bool] = {}
        self.launches = True

    def reject(self, variant: Hashable, reason: str, everything: bool) -> None:
        with self.lock:
            first = all(self.sound.values())
            self.sound[variant] = False
            self.launches = self.launches and not everything
        if first:
            warnings.warn(
                f"torchbandit uses plain torch in place of "
                f"{'its Triton kernels' if everything else 'a Triton kernel'}, which is as correct "
                f"but slower. {SWITCH}=0 does so without trying them. The cause: {reason}",
                FusedPathWarning,
                stacklevel=4,
            )


verdicts: dict[torch.device, _Verdicts] = {}


def switched_on() -> bool:
    setting = os.environ.get(SWITCH, "")
    if (on := SETTINGS.get(setting.lower())) is None:
        raise ValueError(f"the environment variable {SWITCH} must be 0 or 1, not {setting!r}")
    return on


@cache
def can_fuse(device: torch.device) -> bool:
    """Triton needs an Ampere card or newer."""
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _module(name: str) -> ModuleType:
    return import_module(name)


def fusable(reference: Operation) -> Operation:
    """Run the function of the same module and name in `ops.triton` where the device allows.

    The first argument, a tensor, gives the device. That function returns `NotImplemented` at
    sizes where the reference is quicker, and never writes to its arguments. It needs an entry in
    `ops.triton.check.VARIANTS`. The reference stays reachable as `__wrapped__`.
    """
    name, home = reference.__name__, reference.__module__.replace(".ops.", ".ops.triton.")

    def fused(*arguments: Any, **options: Any) -> Any:
        if torch.version.hip:
            raise RuntimeError("the kernels are written for NVIDIA's cards, and this is ROCm")
        # Triton launches on the current card, whichever one holds the tensors.
        with torch.cuda.device(arguments[0].get_device()):
            return getattr(_module(home), name)(*arguments, **options)

    def attempt(known: _Verdicts, variant: Hashable, *arguments: Any, **options: Any) -> Any:
        check = _module(CHECK)
        try:
            result = fused(*arguments, **options)
            # Checking second spares the compilation of a kernel that declines these sizes.
            if result is not NotImplemented and variant not in known.sound:
                check.compare(fused, reference, variant, arguments[0].device)
                known.sound[variant] = True
            return result
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # Where nothing has ever launched, Triton itself is at fault, and retries cost seconds.
            everything = not known.sound and not isinstance(error, check.MismatchError)
            reason = f"{name}: {type(error).__name__}: {error}"
        # Bad arguments or a lost device raise here too, and are then not held against the kernel.
        result = reference(*arguments, **options)
        known.reject(variant, reason, everything)
        return result

    @wraps(reference)
    def run(first: torch.Tensor, *rest: Any, **options: Any) -> Any:
        result = NotImplemented
        if first.is_cuda and switched_on() and can_fuse(device := first.device):
            known = verdicts.get(device) or verdicts.setdefault(device, _Verdicts())
            variant = _module(CHECK).VARIANTS[name](first, *rest, **options)
            with nullcontext() if variant in known.sound else known.lock:
                if known.launches and known.sound.get(variant, True):
                    result = attempt(known, variant, first, *rest, **options)
        return reference(first, *rest, **options) if result is NotImplemented else result

    return cast(Operation, run)
