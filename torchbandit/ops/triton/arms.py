"""A low-rank round that reads and writes each arm's variance once, and stores nothing else."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbandit.ops.triton.tiles import block, line, padded, product, store_block, tiles
from torchbandit.tensors import constant

# Problems and arms in a tile, warps, and loads in flight.
TILE = (32, 16, 2, 3)
HIGHEST_RANK = 64
# Each program searches all arms, so fewer problems than this would leave most of a GPU idle.
LEAST_SEARCHES = 1024


@triton.jit(do_not_specialize=["rank"])
def _absorb(
    root, weights, features, reward, noise, root_out, weights_out, direction_out, rank,
    RANK: tl.constexpr,
):  # fmt: skip
    problem, terms = tl.program_id(0).to(tl.int64), tl.arange(0, RANK)
    own, inside = problem * rank + terms, terms < rank
    matrix = block(root + problem * rank * rank, terms, rank, terms, rank, rank)
    seen, mean = tl.load(features + own, inside, 0.0), tl.load(weights + own, inside, 0.0)
    variance = tl.load(noise + problem)
    whitened = tl.sum(seen[:, None] * matrix, 0)
    deviation = tl.sqrt(tl.sum(whitened * whitened) + variance)
    direction = tl.sum(matrix * whitened[None, :], 1) * (1 / deviation)
    surprise = (tl.load(reward + problem) - tl.sum(seen * mean)) / deviation
    matrix -= direction[:, None] * (whitened * (1 / (tl.sqrt(variance) + deviation)))[None, :]
    store_block(root_out + problem * rank * rank, terms, rank, terms, rank, matrix)
    tl.store(weights_out + own, mean + direction * surprise, inside)
    tl.store(direction_out + own, direction, inside)


@triton.jit(do_not_specialize=["problems", "count", "rank"])
def _scan(
    variance, direction, weights, basis, offset, alpha, variance_out, arm_out,
    problems, count, rank,
    RANK: tl.constexpr, PROBLEMS: tl.constexpr, ARMS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    if PAIRS:
        # No change, but the compiler then knows that it may load two arms at once.
        count = count // 2 * 2
    first_row = tl.program_id(0).to(tl.int64) * PROBLEMS
    rows, terms, problems = tl.arange(0, PROBLEMS), tl.arange(0, RANK), problems - first_row
    variance, variance_out = variance + first_row * count, variance_out + first_row * count
    leaving = block(direction + first_row * rank, rows, problems, terms, rank, rank)
    mean = block(weights + first_row * rank, rows, problems, terms, rank, rank)
    weight, zeros = tl.load(alpha), tl.zeros([PROBLEMS, ARMS], tl.float64)
    best, best_arm = zeros - float("inf"), tl.zeros([PROBLEMS, ARMS], tl.int32)
    for first in range(0, count, ARMS):
        arms = first + tl.arange(0, ARMS)
        functions = block(basis, terms, rank, arms, count, count)
        change = product(leaving, functions, zeros)
        left = tl.maximum(
            block(variance, rows, problems, arms, count, count) - change * change, 0.0
        )
        store_block(variance_out, rows, problems, arms, count, left)
        bound = product(mean, functions, line(offset, arms, count) + weight * tl.sqrt(left))
        better = (bound > best) & (arms < count)[None, :]
        best, best_arm = tl.where(better, bound, best), tl.where(better, arms[None, :], best_arm)
    winner = tl.min(tl.where(best == tl.max(best, 1)[:, None], best_arm, count - 1), 1)
    tl.store(arm_out + first_row + rows, winner, rows < problems)


def absorb(
    root: Tensor, weights: Tensor, features: Tensor, reward: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    problems, rank = weights.shape
    if rank > HIGHEST_RANK:
        return NotImplemented
    inputs = [part.contiguous() for part in (root, weights, features, reward, noise)]
    root, weights, direction = (torch.empty_like(inputs[place]) for place in (0, 1, 1))
    size = padded(rank)
    _absorb[(problems,)](
        *inputs, root, weights, direction, rank, size, num_warps=1 if size <= 32 else 4
    )
    return root, weights, direction


def scan(
    variance: Tensor,
    direction: Tensor,
    weights: Tensor,
    basis: Tensor,
    offset: Tensor,
    alpha: float | None,
) -> tuple[Tensor, Tensor | None]:
    (problems, count), rank, (rows, arms, warps, stages) = variance.shape, len(basis), TILE
    if rank > HIGHEST_RANK or (problems < LEAST_SEARCHES < count):
        return NotImplemented
    inputs = [part.contiguous() for part in (variance, direction, weights, basis, offset)]
    left = torch.empty_like(inputs[0])
    arm = torch.empty(problems, dtype=torch.int64, device=variance.device)
    _scan[(tiles(problems, rows),)](
        *inputs, constant(alpha or 0.0, variance.device), left, arm, problems, count, rank,
        padded(rank), rows, arms, count % 2 == 0, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return left, None if alpha is None else arm
