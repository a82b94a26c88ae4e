"""Tensors that gain a row a round without being copied each time."""

from dataclasses import dataclass

from torch import Tensor

# Rows up to this wide cost little memory, so their buffers grow by more, and less often.
NARROW = 32


@dataclass
class _Storage:
    tensor: Tensor
    used: int


@dataclass(frozen=True)
class Growing:
    """A `[B, n, width]` value that never changes, at the front of a buffer with spare rows.

    Appending writes past the end of every earlier value. A second append to the same value, as
    when pending trials come and go, takes a new buffer.
    """

    value: Tensor
    _storage: _Storage | None = None

    def appended(self, row: Tensor) -> "Growing":
        """With one more row `[B, width]`. A row of `width + 1` grows a triangular matrix."""
        problems, n, width = self.value.shape
        storage = self._storage
        if storage is None or storage.used != n or storage.tensor.shape[1] == n:
            # A function of n alone, since BLAS rounds differently for different strides.
            square = row.shape[1] > width
            step = max(8, 1 << n.bit_length() >> (4 if square or width > NARROW else 2))
            capacity = (n // step + 1) * step
            make = self.value.new_zeros if square else self.value.new_empty
            storage = _Storage(make(problems, capacity, capacity if square else width), n)
            storage.tensor[:, :n, :width] = self.value
        # `.data` hides the write from autograd, for which earlier values have not changed.
        storage.tensor.data[:, n, : row.shape[1]] = row
        storage.used = n + 1
        return Growing(storage.tensor[:, : n + 1, : row.shape[1]], storage)
