"""The columns that outcomes add to a shard's results."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.outcomes.goals import Outcomes
from torchbandit.study.checkpoint import Checkpoint
from torchbandit.study.measures import measure_name
from torchbandit.study.outcomes import by_outcome, hypervolumes, violations
from torchbandit.study.rollout import Rollout, Turn
from torchbandit.study.run import Columns, kept_rounds
from torchbandit.study.setups import Job
from torchbandit.tensors import CPU, as_double


def outcome_fields(turn: Turn, outcomes: Outcomes) -> Columns:
    """What is needed of every round, whether it is kept or not."""
    if turn.succeeded is None:
        return {"value": turn.mean}
    return {
        "value": turn.mean,
        "incomplete": ~turn.succeeded,
        "failed": outcomes.failed(turn.reward),
    }


def outcome_columns(
    job: Job, rollout: Rollout, every_round: Columns, known: bool, earlier: Checkpoint
) -> tuple[Float[Tensor, "T B"], Columns, Columns]:
    """Every round's score, the columns of the kept rounds, and what later rounds go on from."""
    outcomes, scores = job.env.outcomes, every_round["score"].T.cpu()
    assert outcomes is not None
    values = every_round["value"].transpose(0, 1).cpu()
    names = (name for name in ("violations", "front", "volume") if name in earlier.state)
    carried: Columns = {name: torch.from_numpy(earlier.state[name]) for name in names}
    columns, final = by_outcome("value", values, outcomes), {}
    if outcomes.constraints:
        columns["violations"] = violations(outcomes, values)
        totals = columns["violations"].cumsum(1) + carried.get("violations", 0)
        columns["cumulative_violations"], carried["violations"] = totals, totals[:, -1:].clone()
    if len(outcomes.objectives) > 1:
        final["reference"] = reference = rollout.problems.reference
        volumes, end = hypervolumes(
            outcomes, values, reference, carried if earlier.rounds else None
        )
        carried |= end
        columns["hypervolume"], scores = volumes, _score_of_volume(volumes, rollout, known)
    columns[measure_name("instant", known)] = scores
    places = kept_rounds(job.settings, earlier.rounds) - earlier.rounds - 1
    return scores.T, {name: own[:, places] for name, own in columns.items()} | final, carried


def _score_of_volume(volumes: Float[Tensor, "B n"], rollout: Rollout, known: bool) -> Tensor:
    if not known:
        return volumes
    optimum = rollout.problems.optimum(1, rollout.problems.context(1))
    return as_double(optimum, "optimum", CPU).view(-1, 1) - volumes


def recommended_columns(rollout: Rollout, turn: Turn, known: bool) -> Columns:
    """With several objectives, what counts is the model's whole front and not its one action."""
    if (outcomes := rollout.env.outcomes) is None:
        return {}
    columns = by_outcome("recommended_value", turn.mean.cpu(), outcomes)
    if len(outcomes.objectives) > 1:
        volumes = hypervolumes(outcomes, rollout.front().cpu(), rollout.problems.reference)[0]
        columns["recommended_hypervolume"] = volumes[:, -1]
        score = _score_of_volume(volumes, rollout, known)[:, -1]
        columns[measure_name("recommended", known)] = score
    return columns
