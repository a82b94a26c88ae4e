"""Chooses experiments that are new, and gives them sensible digits."""

from collections import Counter

from torchbandit.campaigns.digits import roundings
from torchbandit.campaigns.learner import Learner
from torchbandit.campaigns.results import Results, Setting, key, records
from torchbandit.outcomes.goals import Constraint

# Rounding may move an expected outcome by this share of its distance from its limit, or its std.
LIMIT_SHARE = 0.1


def next_plate(learner: Learner, results: Results, count: int) -> list[Setting]:
    campaign, context, plate = learner.campaign, learner.context or {}, list[Setting]()
    used = set(map(key, records(results.settings)))
    offers = Counter[object]()
    while len(plate) < count:
        exact = learner.ask()
        if (own := key(exact | context)) in used:
            # A bandit with contexts cannot bar a setting in one of them alone. Left pending, the
            # setting comes again only after all others.
            offers[own] += 1
            if context and offers[own] == 1 and not (campaign.repeats or campaign.policy.is_safe):
                continue
            plate.append(exact)
            continue
        fresh = (
            near for near in roundings(exact, campaign.space) if key(near | context) not in used
        )
        plate.append(next((near for near in fresh if _keeps_limits(learner, exact, near)), exact))
        used.add(key(plate[-1] | context))
    # They become trials when the user adds them to the table.
    learner.bandit.cancel(
        [trial for trial in learner.bandit.pending if trial.id >= len(results.states)]
    )
    return plate


def _keeps_limits(learner: Learner, exact: Setting, rounded: Setting) -> bool:
    goals = learner.campaign.outcomes.goals
    limits = {name: goal.limit for name, goal in goals.items() if isinstance(goal, Constraint)}
    if not (limits and learner.has_results) or exact == rounded:
        return True
    before, after = (row for _, row in learner.expected([exact, rounded]).iterrows())
    return all(
        abs(after[name, "mean"] - before[name, "mean"])
        <= LIMIT_SHARE * max(abs(before[name, "mean"] - limit), before[name, "std"])
        for name, limit in limits.items()
    )
