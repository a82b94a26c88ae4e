"""Each parameter of any space as an axis of a figure."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from torchbandit.plot import style
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.spaces.box import Box
from torchbandit.spaces.mixed import Space
from torchbandit.spaces.parameters import Choice, Parameter

MOST_LABELS = 30


@dataclass(frozen=True)
class Side:
    """A place on it is a value, or the position of a label. Several `columns` are one-hot."""

    name: str
    columns: list[int]
    low: float
    high: float
    log: bool = False
    step: float | None = None
    labels: list[str] | None = None

    def at(self, unit: np.ndarray) -> np.ndarray:
        """The playable places for numbers from 0 to 1."""
        value = self._stretched(unit)
        if self.step is None:
            return value
        steps = np.round((value - self.low) / self.step)
        return np.clip(self.low + self.step * steps, self.low, self.high)

    def places(self, count: int) -> np.ndarray:
        if self.step is not None and self.high - self.low < self.step * max(count, 256):
            return self.low + self.step * np.arange(round((self.high - self.low) / self.step) + 1)
        return np.unique(self.at(np.linspace(0, 1, count)))

    def edges(self, count: int) -> np.ndarray:
        """Of the cells around `places`."""
        places = self.places(count)
        first, last = self._stretched(np.array([0, 1]))
        return np.concatenate([[first], (places[1:] + places[:-1]) / 2, [last]])

    def moved(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        """One action `[d]`, or one for each place, with this parameter at the places."""
        x = np.broadcast_to(x, (len(places), x.shape[-1])).copy()
        one_hot = len(self.columns) > 1
        x[:, self.columns] = (
            places[:, None] == range(len(self.columns)) if one_hot else places[:, None]
        )
        return x

    def place_of(self, x: np.ndarray) -> np.ndarray:
        own = x[..., self.columns]
        return own.argmax(-1) if len(self.columns) > 1 else own[..., 0]

    def mark(self, axes: Axes, which: str) -> None:
        axis = getattr(axes, f"{which}axis")
        axis.set_label_text(style.literal(self.name))
        if self.labels and len(self.labels) <= MOST_LABELS:
            crowded = which == "x" and sum(map(len, self.labels)) > 28
            look = {"rotation": 30, "horizontalalignment": "right"} if crowded else {}
            names = [style.literal(f"{label:.24}") for label in self.labels]
            axis.set_ticks(range(len(names)), names, **look)
            axes.set(**{f"{which}lim": (-0.5, len(names) - 0.5)})
        elif self.log:
            axes.set(**{f"{which}scale": "log"})
            axis.set_minor_formatter(NullFormatter())
            if self.high < 300 * self.low:
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:g}")
        elif self.step and self.step % 1 == 0:
            axis.set_major_locator(MaxNLocator("auto", integer=True))

    def _stretched(self, unit: np.ndarray) -> np.ndarray:
        low, high = self.low - (self.step or 0) / 2, self.high + (self.step or 0) / 2
        if not self.log:
            return low + (high - low) * unit
        low = max(low, self.low / 2)
        return low * (high / low) ** unit


def sides_of(space: Domain) -> tuple[list[Side], np.ndarray]:
    """The parameters that can vary, and an action that holds the others."""
    if isinstance(space, Space):
        named = enumerate(space.parameters.items())
        sides = [_of_parameter(name, column, kind) for column, (name, kind) in named]
    elif isinstance(space, Box):
        bounds = enumerate(
            zip(space.names, space.lower.tolist(), space.upper.tolist(), strict=True)
        )
        sides = [Side(name, [column], low, high) for column, (name, low, high) in bounds]
    elif isinstance(space, Arms):
        sides = _of_arms(space)
    else:
        raise TypeError(f"only a Box, Arms or a Space can be drawn, not {space!r}")
    origin = np.ones(space.dimension)
    for side in sides:
        origin = side.moved(origin, np.array([side.low]))[0]
    return [side for side in sides if side.low < side.high] or sides[:1], origin


def _labelled(name: str, columns: list[int], options: list[object]) -> Side:
    labels = [str(getattr(option, "__name__", option)) for option in options]
    return Side(name, columns, 0, len(labels) - 1, step=1, labels=labels)


def _of_parameter(name: str, column: int, kind: Parameter) -> Side:
    if isinstance(kind, Choice):
        return _labelled(name, [column], kind.options)
    return Side(name, [column], kind.low, kind.last, kind.log, kind.step)


def _of_arms(arms: Arms) -> list[Side]:
    if not arms.has_features:
        return [_labelled("arm", [0], list(arms.labels or range(arms.size)))]
    groups, table = np.array(arms.encoding.groups), arms._columns
    sides = []
    for group, name in enumerate(map(str, table.names) if table else arms.names):
        columns = np.flatnonzero(groups == group).tolist()
        if table and len(table.levels[group]) > 1:
            sides.append(_labelled(name, columns, table.levels[group]))
        else:
            low, high = (bound.item() for bound in arms.features[:, columns[0]].aminmax())
            sides.append(Side(name, columns, low, high, bool(arms.logarithmic[columns[0]])))
    return sides
