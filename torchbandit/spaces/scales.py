"""All parameters of a `Space` side by side, so that thirty take as few operations as one."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.spaces.parameters import Choice, Int, Parameter
from torchbandit.tensors import CPU, DOUBLE


class Scales(NamedTuple):
    """unit = (value or its logarithm - origin) / width. A `Choice`'s position stays as it is."""

    low: Float[Tensor, " dimension"]
    high: Float[Tensor, " dimension"]
    origin: Float[Tensor, " dimension"]
    width: Float[Tensor, " dimension"]
    # 0 for a `Real`.
    step: Float[Tensor, " dimension"]
    log: Bool[Tensor, " dimension"]
    whole: Bool[Tensor, " dimension"]

    @staticmethod
    def of(parameters: Collection[Parameter]) -> "Scales":
        def row(kind: Parameter) -> tuple[float, ...]:
            if isinstance(kind, Choice):
                return 0, kind.size - 1, 0, 1, 1, False
            high, step = (kind.last, kind.step) if isinstance(kind, Int) else (kind.high, 0)
            return kind.low, high, *kind.line, step, bool(kind.log)

        table = torch.tensor(list(map(row, parameters)), dtype=DOUBLE, device=CPU)
        low, high, origin, width, step, log = table.T.contiguous()
        return Scales(low, high, origin, width, step, log > 0, step > 0)

    def unit(self, value: Float[Tensor, "... dimension"]) -> Float[Tensor, "... dimension"]:
        return (value.where(self.log, 1).log().where(self.log, value) - self.origin) / self.width

    def value(self, unit: Float[Tensor, "... dimension"]) -> Float[Tensor, "... dimension"]:
        """The nearest playable value. The ends are met exactly."""
        value = self.origin + self.width * unit
        value = value.exp().where(self.log, value).clamp(self.low, self.high)
        value = self.low.where(unit <= 0, self.high.where(unit >= 1, value))
        rounded = self.low + self.step * ((value - self.low) / self.step).round()
        return rounded.where(self.whole, value)
