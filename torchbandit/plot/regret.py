"""Regret by round or by time."""

import math
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchbandit.files import FilePath, write_atomically
from torchbandit.plot import style
from torchbandit.study.measures import OF_OUTCOMES
from torchbandit.study.results import Study
from torchbandit.study.run import Run
from torchbandit.study.statistics import mean_curves

KINDS = ("cumulative", "average", "simple", "instant", *OF_OUTCOMES)
PANEL_INCHES = (3.6, 2.8)
# Regret that falls by more than this factor is drawn on a log axis.
LOG_RANGE = 20


def regret_curves(
    study: Study,
    kind: str | Sequence[str] | None = None,
    path: FilePath | None = None,
    *,
    x: str = "round",
    log: bool | None = None,
    confidence: float = 0.95,
    ax: Any = None,
) -> Any:
    """Each policy's mean over problems, in a band that is its confidence interval.

    Args:
        kind: "cumulative", "average", "simple", "instant", "violations" or "hypervolume", or a
            list of those. The last two are drawn for the environments that have them. By default
            it is "cumulative", or "hypervolume" if all environments have several objectives.
        path: Also save the figure here, in the format of its suffix, such as .png or .pdf.
        x: "round", or "time" to count only the trials that have finished by each time.
        log: Whether regret has a log axis. By default it has where it spans a wide range.
        ax: Axes to draw on, one for each environment and kind.

    Returns:
        The axes of the one panel, or a flat array of them, environment by environment.
    """
    groups = study.by_environment()
    firsts = {name: next(iter(runs.values())) for name, runs in groups.items()}
    if kind is None:
        kind = "hypervolume" if all(run.has_front for run in firsts.values()) else "cumulative"
    kinds = [kind] if isinstance(kind, str) else list(kind)
    if not kinds or not set(kinds) <= set(KINDS):
        raise ValueError(f"kind must be one or more of {list(KINDS)}, not {kind!r}")
    cells = [(name, each) for name in groups for each in kinds]
    panels = [own for own in cells if own[1] not in OF_OUTCOMES or own[1] in firsts[own[0]].kinds()]
    for absent in set(kinds) - {each for _, each in panels}:
        needs = "a constraint" if absent == "violations" else "several objectives"
        raise ValueError(f"a figure of {absent} needs an environment with {needs}")
    if ax is None:
        axes = _grid(len(groups), len(kinds), [cell in panels for cell in cells])
    else:
        axes = np.ravel(np.array(ax, dtype=object))
    if len(axes) != len(panels):
        raise ValueError(f"ax must have {len(panels)} axes, one a panel, but has {len(axes)}")
    lines: dict[str, Any] = {}
    for panel, (name, each) in zip(axes, panels, strict=True):
        lines |= _draw(panel, groups[name], each, x, study.policies, log, confidence)
        estimated = firsts[name].env_info.optimum_is_estimate and each not in OF_OUTCOMES
        if len(groups) > 1 or estimated:
            title = style.literal(name) + (" (estimated optimum)" if estimated else "")
            panel.set_title(title, fontsize="medium")

    figure = axes[0].figure.figure
    # Handing labels over keeps those that begin with an underscore.
    legend = list(lines.values()), [style.literal(policy) for policy in lines]
    if ax is None and (len(panels) > 1 or len(lines) > 4):
        width = figure.get_figwidth()
        columns = max(min(int(width / (0.7 + 0.08 * max(map(len, lines)))), len(lines)), 1)
        figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(lines) / columns))
        figure.legend(*legend, loc="outside lower center", ncols=columns, frameon=False)
    else:
        axes[0].legend(*legend, frameon=False)
    if path is not None:
        save(figure, path)
    return axes[0] if len(axes) == 1 else axes


def save(figure: Figure, path: FilePath) -> None:
    # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
    path, content = Path(path), BytesIO()
    with plt.rc_context({"pdf.fonttype": 42}):
        figure.savefig(content, format=path.suffix[1:] or "png", dpi=200)
    write_atomically(path, content.getvalue())


def _grid(environments: int, kinds: int, used: list[bool]) -> np.ndarray:
    count = environments * kinds
    columns = kinds if kinds > 1 else math.ceil(count / math.ceil(count / 4))
    rows = math.ceil(count / columns)
    scale = 1.4 if count == 1 else 1
    size = PANEL_INCHES[0] * columns * scale, PANEL_INCHES[1] * rows * scale
    axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1].ravel()
    shown = np.pad(used, (0, len(axes) - count))
    for spare in axes[~shown]:
        spare.remove()
    return axes[shown]


def _draw(
    axes: Axes,
    runs: dict[str, Run],
    kind: str,
    x: str,
    policies: list[str],
    log: bool | None,
    confidence: float,
) -> dict[str, Any]:
    first = next(iter(runs.values()))
    lines, means = {}, []
    for policy, (places, (mean, low, high)) in mean_curves(runs, kind, x, confidence).items():
        look = style.line(policies.index(policy))
        band = {"color": look["color"], "alpha": style.BAND_OPACITY, "lw": 0}
        if x == "time":
            look, band = look | {"drawstyle": "steps-post"}, band | {"step": "post"}
        marker = "o" if len(places) == 1 else None
        (lines[policy],) = axes.plot(
            places, mean, label=style.literal(policy), marker=marker, **look
        )
        axes.fill_between(places, low, high, **band)
        means.append(mean)

    positive = np.concatenate([mean[mean > 0] for mean in means])
    if log is None:
        # Totals start near zero, so only their ends say whether policies are far apart.
        ends = np.array([mean[-1] for mean in means]) if kind == "cumulative" else positive
        wide = len(positive) > 0 and ends.max() > LOG_RANGE * ends.min() > 0
        log = wide and first.knows_optimum and kind not in OF_OUTCOMES
    if log and len(positive):
        # A band may reach below zero, and must not drag the axis down with it.
        top = axes.dataLim.ymax * 1.4
        axes.set_yscale("log")
        axes.set_ylim(positive.min() / 2, top)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=x == "round", steps=[1, 2, 5, 10]))
    axes.set_xlabel(x.capitalize())
    axes.set_ylabel(first.measure_name(kind).replace("_", " ").capitalize())
    axes.margins(x=0)
    style.tidy(axes)
    return lines
