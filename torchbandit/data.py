"""What a batch of problems has observed."""

from collections.abc import Sequence
from functools import cached_property, reduce

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchbandit.growing import Growing
from torchbandit.spaces.base import Actions, point_key
from torchbandit.tensors import take

REWARD, WEIGHT, SCATTER, KNOWN, TIME, ARM, INPUTS = range(7)


class Data:
    """A `[B, n, 6 + d]` table. Each row has these columns, then the model's inputs.

    reward   the mean of the row's readings, with the sign that makes higher better
    weight   how many readings; where `known`, their total precision; 0 marks an empty row
    scatter  the readings' sum of squares about their mean
    known    1 where the readings came with their own noise variance
    time     the round, for models that forget, and otherwise 0
    arm      the row of the space's grid, or 0 without one
    """

    def __init__(
        self, table: Tensor | Growing, any_known: bool = False, any_merged: bool = False
    ) -> None:
        self._rows = table if isinstance(table, Growing) else Growing(table)
        self.table = self._rows.value
        # Whether any row may be `known`, or hold several readings. These spare work, and are kept
        # on the host so that asking does not wait for a GPU.
        self.any_known, self.any_merged = any_known, any_merged
        self.n = self.table.shape[1]

    @staticmethod
    def of(
        actions: Actions, weight: Float[Tensor, "B n"] | float = 1.0, time: Tensor | int = 0
    ) -> "Data":
        """Rows that await their rewards."""
        table = torch.nn.functional.pad(actions.x, (INPUTS, 0))
        for column, values in ((WEIGHT, weight), (TIME, time), (ARM, actions.arm)):
            if isinstance(values, Tensor):
                table[..., column] = values
            elif values:
                table[..., column].fill_(values)
        return Data(table)

    def rewarded(
        self, reward: Float[Tensor, "B n"], noise: Float[Tensor, "B n"] | None = None
    ) -> "Data":
        """`noise` is the known variance of a reading, or NaN where it is not known."""
        table = torch.cat([reward.unsqueeze(-1), self.table[..., WEIGHT:]], -1)
        if noise is not None:
            table[..., KNOWN] = ~noise.isnan()
            table[..., WEIGHT] = self.weight / noise.nan_to_num(1.0).clamp_min(1e-100)
        return Data(table, noise is not None)

    @staticmethod
    def joined(parts: Sequence["Data"]) -> "Data":
        if len(parts) == 1:
            return parts[0]
        return _like(parts, torch.cat([part.table for part in parts], 1))

    @cached_property
    def x(self) -> Float[Tensor, "B n d"]:
        return self.table.narrow(2, INPUTS, self.table.shape[2] - INPUTS)

    @cached_property
    def reward(self) -> Float[Tensor, "B n"]:
        return self.table.select(2, REWARD)

    @cached_property
    def weight(self) -> Float[Tensor, "B n"]:
        return self.table.select(2, WEIGHT)

    @property
    def scatter(self) -> Float[Tensor, "B n"]:
        return self.table[..., SCATTER]

    @property
    def known(self) -> Bool[Tensor, "B n"]:
        return self.table[..., KNOWN] > 0

    @property
    def time(self) -> Float[Tensor, "B n"]:
        return self.table[..., TIME]

    @cached_property
    def latest(self) -> Float[Tensor, "B n"]:
        """The latest time up to each row."""
        return self.time.cummax(1).values

    @cached_property
    def arm(self) -> Int[Tensor, "B n"]:
        return self.table[..., ARM].long()

    @cached_property
    def present(self) -> Bool[Tensor, "B n"]:
        return self.weight > 0

    @cached_property
    def replicates(self) -> tuple[Float[Tensor, "B 1"], Float[Tensor, "B 1"]]:
        """Degrees of freedom and sum of squares within rows, which bear on the noise alone."""
        repeats, scatter = (self.weight - 1).clamp_min(0), self.scatter
        if self.any_known:
            repeats, scatter = repeats * ~self.known, scatter * ~self.known
        return repeats.sum(1, keepdim=True), scatter.sum(1, keepdim=True)

    def __getitem__(self, rows: slice) -> "Data":
        return _like([self], self.table[:, rows])

    def each(self) -> list["Data"]:
        return [self] if self.n == 1 else [self[row : row + 1] for row in range(self.n)]

    def appended(self, new: "Data") -> "Data":
        return _like((self, new), reduce(Growing.appended, new.table.unbind(1), self._rows))

    def keeping(self, keep: Bool[Tensor, "B n"]) -> "Data":
        """With the other rows emptied."""
        table = self.table.clone()
        table[..., :KNOWN] = table[..., :KNOWN].where(keep.unsqueeze(-1), 0)
        return _like([self], table)

    def merged(self, where: Bool[Tensor, "B 1"] | None = None) -> "Data":
        """With replicates as one row, in the problems `where` says, and no needless empty rows.

        The posterior and the marginal likelihood are unchanged. This waits for the device.
        """
        problems, device = len(self.table), self.table.device
        key = point_key(self.table[..., KNOWN:])
        if where is not None:
            key = key.where(where, torch.arange(self.n, device=device))
        key, order = key.where(self.present, torch.inf).sort(dim=1, stable=True)
        table = take(self.table, order)
        starts = torch.ones_like(self.present)
        starts[:, 1:] = key[:, 1:] != key[:, :-1]
        slot = starts.cumsum(1) - 1
        n = int(slot.where(key < torch.inf, 0).max()) + 1
        slot.clamp_max_(n - 1)
        wanted = torch.arange(n, device=device).repeat(problems, 1)
        merged = take(table, torch.searchsorted(slot, wanted).clamp_max_(self.n - 1))
        merged[..., :KNOWN] *= (wanted <= slot[:, -1:]).unsqueeze(-1)

        # Sums about each group's first reward keep equal readings equal and large offsets harmless.
        weight = table[..., WEIGHT]
        offset = table[..., REWARD] - merged[..., REWARD].clone().gather(1, slot)
        terms = [weight * offset, weight, table[..., SCATTER] + weight * offset.square()]
        problem = torch.arange(problems, device=device).unsqueeze(1)
        # Unlike scatter_add, index_put adds in a fixed order on CUDA.
        sums = table.new_zeros(problems, n, 3).index_put_(
            (problem, slot), torch.stack(terms, -1), accumulate=True
        )
        shift = sums[..., 0] / sums[..., 1].clamp_min(1e-300)
        merged[..., REWARD] += shift
        merged[..., WEIGHT] = sums[..., 1]
        merged[..., SCATTER] = (sums[..., 2] - shift * sums[..., 0]).clamp_min(0)
        return Data(merged, self.any_known, any_merged=True)


def _like(parts: Sequence[Data], table: Tensor | Growing) -> Data:
    known = merged = False
    for part in parts:
        known, merged = known or part.any_known, merged or part.any_merged
    return Data(table, known, merged)
