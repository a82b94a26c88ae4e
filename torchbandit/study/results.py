"""The results of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchbandit.files import FilePath
from torchbandit.study.host import FRAME_REMEDY, check_fits
from torchbandit.study.run import Run
from torchbandit.study.setups import Key

if TYPE_CHECKING:
    import pandas as pd

    from torchbandit.study.summary import Summary


class Study(Mapping[Any, Run]):
    """`study["ucb"]` is a `Run`; with several environments, `study["branin", "ucb"]` is."""

    def __init__(self, runs: dict[Key, Run], planned: dict[Key, int], batched: bool = True) -> None:
        self.runs, self.planned, self._batched = runs, planned, batched
        self.environments = list(dict.fromkeys(name for name, _ in planned))
        self.policies = list(dict.fromkeys(policy for _, policy in planned))

    @property
    def missing(self) -> int:
        """How many planned problems, over all runs, have yet to be played."""
        return sum(self.planned.values()) - sum(len(run.problems) for run in self.runs.values())

    @property
    def finished(self) -> bool:
        return not self.missing

    def __getitem__(self, key: str | Key) -> Run:
        full = (self.environments[0], key) if isinstance(key, str) and self._single else key
        if isinstance(full, tuple) and full in self.runs:
            return self.runs[full] if self._batched else self.runs[full].unbatched()
        if full in self.planned:
            raise KeyError(f"no shard of {key!r} has finished")
        raise KeyError(f"there is no run {key!r}; there are {list(self)}")

    def __iter__(self) -> Iterator[Any]:
        return (key[1] if self._single else key for key in self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __repr__(self) -> str:
        state = "" if self.finished else f", {self.missing:,} problems missing"
        return f"Study(environments={self.environments}, policies={self.policies}{state})"

    def by_environment(self) -> dict[str, dict[str, Run]]:
        """The runs that have results."""
        if not self.runs:
            raise ValueError("no shard of this study has finished yet")
        groups: dict[str, dict[str, Run]] = {}
        for (name, policy), run in self.runs.items():
            groups.setdefault(name, {})[policy] = run
        return groups

    def summary(self, baseline: str | None = None, confidence: float = 0.95) -> "Summary":
        """A row for each run. Differences are from `baseline`, by default the first policy."""
        from torchbandit.study.summary import summarise

        return summarise(self, baseline, confidence)

    def curves(self, confidence: float = 0.95, x: str = "round") -> "pd.DataFrame":
        """Means over problems with their intervals, a row for each run and kept round.

        With `x="time"` there is a row for each of a grid of times, and only trials that have
        finished by then count.
        """
        from torchbandit.study.summary import curves

        return curves(self, confidence, x)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each environment, policy, problem and kept round."""
        import pandas as pd

        self.by_environment()
        frames = []
        for key, run in self.runs.items():
            frame = run.to_frame()
            for place, (column, names) in enumerate(
                {"environment": self.environments, "policy": self.policies}.items()
            ):
                codes = np.full(len(frame), names.index(key[place]), dtype=np.int32)
                frame.insert(place, column, pd.Categorical.from_codes(codes, names))
            frames.append(frame)
        if len(frames) > 1:
            needed = sum(frame.memory_usage().sum() for frame in frames)
            check_fits(needed, "joining the runs' frames", FRAME_REMEDY)
        return pd.concat(frames, ignore_index=True)

    def plot(
        self,
        kind: str | Sequence[str] | None = None,
        path: FilePath | None = None,
        **options: Any,
    ) -> Any:
        """Regret, violations or hypervolume by round or, with `x="time"`, by time.

        It gives Matplotlib axes. See `tb.plot.regret_curves`.
        """
        from torchbandit.plot.regret import regret_curves

        return regret_curves(self, kind, path, **options)

    @property
    def _single(self) -> bool:
        return len(self.environments) == 1
