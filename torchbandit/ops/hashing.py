"""SplitMix64 (Steele, Lea and Flood 2014) on tensors, whose int64 arithmetic wraps around."""

from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.ops.dispatch import fusable

INCREMENT = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
Words = TypeVar("Words", Tensor, np.ndarray)


def _high_bits(words: Words, dropped: int) -> Words:
    return (words >> dropped) & (2 ** (64 - dropped) - 1)


def scramble(words: Words) -> Words:
    words = (_high_bits(words, 30) ^ words) * FIRST_MULTIPLIER
    words = (_high_bits(words, 27) ^ words) * SECOND_MULTIPLIER
    return _high_bits(words, 31) ^ words


@fusable
def hashed_uniform(keys: Int[Tensor, " B"], salt: int, count: int) -> Float[Tensor, "B count"]:
    if keys.is_cuda:
        counters = torch.arange(count, device=keys.device) * INCREMENT + salt
        return (_high_bits(scramble(keys[:, None] + counters), 12).double() + 0.5) * 2.0**-52
    # The same arithmetic costs a third as much on NumPy's arrays.
    words = keys.numpy()[:, None] + (np.arange(count) * INCREMENT + salt)
    return torch.from_numpy((_high_bits(scramble(words), 12) + 0.5) * 2.0**-52)
