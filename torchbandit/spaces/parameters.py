"""The parameters of a mixed `Space`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from numbers import Real as Number
from typing import Any

from torchbandit.tensors import as_scalar

MOST_OPTIONS = 256


@dataclass(frozen=True)
class Real:
    """A number from `low` to `high`, searched on a log scale if `log`."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        # NumPy's whole numbers overflow, and its short floats round.
        for name, value in list(vars(self).items()):
            if not isinstance(value, float):
                object.__setattr__(self, name, as_scalar(value))
        self._check()

    def _check(self) -> None:
        numbers = isinstance(self.low, Number) and isinstance(self.high, Number)
        if not (numbers and math.isfinite(self.high - self.low) and self.low <= self.high):
            raise ValueError(f"{self} needs finite bounds with low <= high")
        if self.log and self.low <= 0:
            raise ValueError(f"{self} needs positive bounds for a log scale")

    @property
    def features(self) -> int:
        return 1

    @property
    def size(self) -> int | None:
        return 1 if self.low == self.high else None

    @property
    def _ends(self) -> tuple[float, float]:
        """The values at features 0 and 1."""
        return self.low, self.high

    @property
    def line(self) -> tuple[float, float]:
        """The origin and width of its feature, in logarithms if `log`."""
        first, last = map(math.log, self._ends) if self.log else self._ends
        return first, (last - first) or 1.0

    def levels(self) -> list[float]:
        return [self.low]

    def to_python(self, value: float) -> Any:
        return value

    def from_python(self, value: Any) -> float:
        if not isinstance(value := as_scalar(value), Number) or (self.log and value <= 0):
            raise ValueError(f"{value!r} is not a value of {self}")
        return float(value)


@dataclass(frozen=True)
class Int(Real):
    """One of `low, low + step, ...` up to `high`, searched on a log scale if `log`."""

    low: int
    high: int
    log: bool = False
    step: int = 1

    def _check(self) -> None:
        numbers = (self.low, self.high, self.step)
        if not all(isinstance(n, Integral) and abs(n) <= 2**53 for n in numbers) or self.step < 1:
            raise ValueError(f"{self} needs whole bounds within 2**53 and a positive whole step")
        super()._check()

    @property
    def size(self) -> int:
        return (self.high - self.low) // self.step + 1

    @property
    def last(self) -> int:
        return self.low + (self.size - 1) * self.step

    @property
    def _ends(self) -> tuple[float, float]:
        # Half a step past each end, so that the ends are drawn as often as the other values.
        below = self.low - self.step / 2
        return max(below, self.low / 2) if self.log else below, self.last + self.step / 2

    def levels(self) -> list[float]:
        return list(range(self.low, self.high + 1, self.step))

    def to_python(self, value: float) -> Any:
        return round(value)


class Choice:
    """One of several unordered options, which may be any Python objects."""

    def __init__(self, options: Iterable[Any]) -> None:
        if isinstance(options, str | set | frozenset):
            raise ValueError(f"give the options of a Choice as a list, not as {options!r}")
        self.options = list(options)
        self.size = self.features = len(self.options)
        if not 0 < self.size <= MOST_OPTIONS:
            raise ValueError(f"a Choice needs 1 to {MOST_OPTIONS} options, not {self.size}")
        for position, option in enumerate(self.options):
            if self.from_python(option) != position:
                raise ValueError(f"the option {option!r} is listed twice")

    def levels(self) -> list[float]:
        return list(range(self.size))

    def to_python(self, value: float) -> Any:
        return self.options[round(value)]

    def from_python(self, value: Any) -> float:
        # True equals 1 and 1.0, so an option of the same type comes first.
        for strict in (True, False):
            for position, option in enumerate(self.options):
                alike = not strict or type(option) is type(value)
                if option is value or (alike and _equal(option, value)):
                    return position
        raise ValueError(f"{value!r} is not a value of {self}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choice) and repr(self) == repr(other)

    def __repr__(self) -> str:
        return f"Choice({self.options!r})"


def _equal(first: Any, second: Any) -> bool:
    """Arrays compare element by element, which is no answer here."""
    same = first == second
    return not getattr(same, "shape", ()) and bool(same)


Parameter = Real | Int | Choice
