"""The numbers and switches of one run."""

from dataclasses import dataclass

from torchbandit.tensors import as_count

# Those that a `Setup` may change. All runs of a study have the others in common.
TIMING = ("batch", "delay", "workers")


@dataclass(frozen=True)
class Settings:
    """See `compare` for each one's meaning."""

    rounds: int
    seed: int = 0
    repeats: bool = True
    batch: int = 1
    delay: int = 0
    every: int = 1
    actions: bool = True
    recommend: bool = True
    workers: int = 1

    def __post_init__(self) -> None:
        counts = {"rounds": 1, "seed": 0, "batch": 1, "delay": 0, "every": 1, "workers": 1}
        for name, least in counts.items():
            object.__setattr__(self, name, as_count(getattr(self, name), name, least))
        for name in ("repeats", "actions", "recommend"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.workers > 1 and (self.batch > 1 or self.delay):
            raise ValueError(
                "workers start a trial whenever one finishes, so they take no batch or delay"
            )

    def kept(self, after: int = 0) -> int:
        """How many rounds past `after` are kept: every `every`-th, and the last."""
        return -(-self.rounds // self.every) - after // self.every

    def keeps(self, t: int) -> bool:
        return t % self.every == 0 or t == self.rounds
