"""What a bandit's posterior says about which arm is best."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.identify.tally import count_arms
from torchbandit.live.bandit import Bandit
from torchbandit.protocols import Posterior, Prediction
from torchbandit.tensors import as_count, own_mode

# Draws come in blocks of about this many values a problem, whatever the size of the batch.
VALUES_AT_ONCE, LEAST_DRAWS = 2**13, 64

Draws = Float[Tensor, "B k M"]


def probability_best(bandit: Bandit, draws: int = 4096, context: Any = None) -> Tensor:
    """Each arm's posterior probability of having the best mean reward, `[M]`, from exact draws."""

    def wins(block: Draws, posterior: Posterior) -> Draws:
        return torch.zeros_like(block).scatter_(2, block.argmax(2, keepdim=True), 1)

    return _average(wins, bandit, draws, context)


def expected_loss(bandit: Bandit, draws: int = 4096, context: Any = None) -> Tensor:
    """E|best mean - this arm's mean|, `[M]`: the cost a round of settling on each arm now."""

    def losses(block: Draws, posterior: Posterior) -> Draws:
        flat = block.flatten(1)
        rewards = posterior.in_reward_units(Prediction(flat, flat)).mean.view_as(block)
        rewards = rewards * bandit._engine.sign
        return rewards.amax(2, keepdim=True) - rewards

    return _average(losses, bandit, draws, context)


def _average(
    figure: Callable[[Draws, Posterior], Draws], bandit: Bandit, draws: int, context: Any
) -> Tensor:
    arms = count_arms(bandit)
    size = max(VALUES_AT_ONCE // arms, LEAST_DRAWS)
    with own_mode():
        posterior = bandit.posterior(context)
        total = posterior.rows.x.new_zeros(bandit._shapes.size, arms)
        for first in range(0, as_count(draws, "draws"), size):
            stream = bandit._engine.stream.child("identify", first)
            total += figure(posterior.sample_arms(stream, min(size, draws - first)), posterior).sum(
                1
            )
        return bandit._shapes.for_user(total / draws)
