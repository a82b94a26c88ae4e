"""Opens the file from which a run resumes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from jaxtyping import Bool
from torch import Tensor

from torchbandit.descriptions import build
from torchbandit.designs import NONE
from torchbandit.files import FilePath, located
from torchbandit.live.bandit import Bandit
from torchbandit.live.options import rebuilt
from torchbandit.live.saving import Snapshot
from torchbandit.outcomes.goals import Outcomes
from torchbandit.storage.locks import BusyError, locked


@contextmanager
def resumed(fresh: Bandit, checkpoint: FilePath) -> Iterator[Bandit]:
    """The checkpoint's bandit, which no other run can have meanwhile. A dead run holds no lock."""
    path = located(checkpoint)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path, timeout=0))
        except BusyError as error:
            raise RuntimeError(str(error)) from None
        # An empty file is what `tempfile` makes.
        bandit = _loaded(fresh, path) if path.exists() and path.stat().st_size else fresh
        bandit.repeats = fresh.repeats
        # A folder that cannot be written should show before the first trial, not after it.
        bandit.save(path)
        yield bandit


def _loaded(fresh: Bandit, path: Path) -> Bandit:
    snapshot = Snapshot.read(path)
    goals = build(snapshot.settings.get("outcomes"))
    saved = snapshot.settings | {"outcomes": goals and Outcomes(goals)}
    for name in ("outcomes", "minimize", "seed", "problems"):
        if saved[name] != getattr(fresh, name):
            raise ValueError(
                f"the checkpoint {path} is of a run with {name}={saved[name]}, "
                f"not {getattr(fresh, name)}; name another file"
            )
    parts = {"policy": fresh.policy, "model": fresh.gp, "device": fresh.device}
    if snapshot.has_space(fresh.space):
        return Bandit.load(path, space=fresh.space, design=fresh.design, **parts)
    try:
        space = rebuilt(snapshot.settings["space"], snapshot.space, fresh.space)
        # The new design may have points that only the new space holds.
        old = Bandit.load(path, space=space, design=fresh.design and NONE, **parts)
        bandit = old.with_space(fresh.space, design=fresh.design)
        _require_wider(old, bandit)
    except ValueError as error:
        raise ValueError(
            f"the checkpoint {path} has a different space, and cannot go on in this one: {error}. "
            "Name another file, or move its trials over with Bandit.with_space"
        ) from None
    return bandit


def _require_wider(old: Bandit, new: Bandit) -> None:
    """Otherwise the best trial could be one that the new space rules out."""
    was, stays = _inside(old), _inside(new)
    for number in (was & ~stays).nonzero()[:1].flatten().tolist():
        fault = new.space.why_not(new._trial(number).params)
        raise ValueError(f"trial {number} is outside it: {fault}")


def _inside(bandit: Bandit) -> Bool[Tensor, " trials"]:
    x = torch.from_numpy(bandit._ledger.records["x"].copy())
    return bandit.space.contains(bandit.space.encode(x))
