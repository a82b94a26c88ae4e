"""The parts of a run, from which one of its problems becomes a live bandit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torchbandit.descriptions import NotStoredError, build, build_space, describe, describe_space
from torchbandit.spaces.base import Domain

# The `space`, `policy`, `model` and `design`, each made only when it is needed.
Makers = Mapping[str, Callable[[], Any]]


class AtHand:
    """Makes an object that is in memory. Like a folder, its pickle holds no code."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.value, Domain):
            return partial, (build_space, *describe_space(self.value))
        return partial, (build, describe(self.value))


def made(makers: Makers, supplied: dict[str, Any]) -> dict[str, Any]:
    """Each part as supplied or, if that is None, as the run had it."""
    parts, missing = dict(supplied), []
    for name in (name for name in supplied if supplied[name] is None):
        try:
            parts[name] = makers[name]()
        except NotStoredError:
            missing.append(f"{name}=...")
    if missing:
        raise ValueError(
            "a saved study holds no code, so supply again what it could not store: "
            f"run.bandit(problem, {', '.join(missing)})"
        )
    return parts
