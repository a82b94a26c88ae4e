"""How often the stopping rule errs, and how many pulls it needs.

    python -m benchmarks.stopping [--tests 2000] [--only conversions|revenue|nulls|...]

Conversion and revenue tests use the rule and the shares of `ABTest`, for a whole batch at once. The
rule is checked after every round, and a round grows with the test: one visitor at first, and then
1% of those so far, or 2% for revenue. One more case is checked after every single visitor.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, special, stats

import torchbandit as tb
from torchbandit.identify import StoppingRule, Tally, shares
from torchbandit.identify.totals import VISITORS, Totals

ERROR = 0.05


class Case(NamedTuple):
    rates: list[float]
    tolerance: float
    most_pulls: float = 1e9


CASES = {
    "10% and 12%": Case([0.10, 0.12], 0),
    "2% and 2.4%": Case([0.02, 0.024], 0),
    "2% and 2.02%, to 1M pulls": Case([0.02, 0.0202], 0, 1e6),
    "2% twice, to 1M pulls": Case([0.02, 0.02], 0, 1e6),
    "50% twice, to 1M pulls": Case([0.5, 0.5], 0, 1e6),
    "2% twice, tolerance 0.2": Case([0.02, 0.02], 0.002),
    "2% and 2.201%, tolerance 0.2": Case([0.02, 0.02201], 0.002),
    "10 from 5% to 14%": Case(np.linspace(0.05, 0.14, 10).tolist(), 0),
    "10 from 1.5% to 2.4%, tolerance 0.1": Case(np.linspace(0.015, 0.024, 10).tolist(), 0.001),
    "9 at 2% and one at 2.201%, tolerance 0.2": Case([0.02] * 9 + [0.02201], 0.002),
    "10 at 2%, tolerance 0.2": Case([0.02] * 10, 0.002),
}


class Result(NamedTuple):
    stopped: np.ndarray
    wrong: np.ndarray
    pulls: np.ndarray


Judge = Callable[[Tally], tuple[torch.Tensor, torch.Tensor]]


def posterior_threshold(tally: Tally) -> tuple[torch.Tensor, torch.Tensor]:
    """Common practice for two arms: stop when one is best with probability 95%."""
    mean = (tally.mean * tally.count + 1) / (tally.count + 2)
    spread = (mean * (1 - mean) / (tally.count + 3)).sum(1).sqrt()
    chance = torch.special.ndtr((mean[:, 0] - mean[:, 1]).abs() / spread)
    return chance > 1 - ERROR, mean.argmax(1)


def is_wrong(means: np.ndarray, tolerance: float) -> np.ndarray:
    """For each arm. With no tolerance a winner is said to be strictly best, so a tie is wrong."""
    others = np.array([np.delete(means, arm).max() for arm in range(len(means))])
    return others >= means + tolerance


def sequential_tests(
    add: Callable[[np.ndarray, np.ndarray], Tally],
    means: np.ndarray,
    tolerance: float,
    most_pulls: float,
    tests: int,
    adaptive: bool,
    growth: float,
    random: np.random.Generator,
    judge: Judge | None = None,
) -> Result:
    """`add(running, new)` gives those tests their new visitors, and returns their tally."""
    judge, arms = judge or StoppingRule(ERROR, tolerance).check, len(means)  # type: ignore[assignment]
    winner, used, pulls = np.full(tests, -1), np.zeros(tests), 0
    running, split = np.arange(tests), np.full((tests, arms), 1 / arms)
    while len(running) and pulls < most_pulls:
        size = max(int(pulls * growth), 1)
        if adaptive:
            new = random.multinomial(size, split[running])
        else:
            turns = np.arange(arms)[::-1] + np.array([[pulls + size], [pulls]])
            new = np.tile(np.subtract(*(turns // arms)), (len(running), 1))
        used[running] = pulls = pulls + size
        tally = add(running, new)
        if adaptive:
            split[running] = shares(tally, tolerance).numpy()
        stop, arm = (part.numpy() for part in judge(tally))
        winner[running[stop]], running = arm[stop], running[~stop]
    stopped = winner >= 0
    return Result(stopped, stopped & is_wrong(means, tolerance)[winner], used)


def conversion_tests(
    case: Case, tests: int, adaptive: bool, growth: float = 0.01, judge: Judge | None = None
) -> Result:
    random, rates = np.random.default_rng(0), np.array(case.rates)
    conversions, visitors = np.zeros((2, tests, len(rates)), dtype=np.int64)

    def add(running: np.ndarray, new: np.ndarray) -> Tally:
        visitors[running] += new
        conversions[running] += random.binomial(new, rates)
        return Tally.of_counts(conversions[running], visitors[running])

    return sequential_tests(add, rates, *case[1:], tests, adaptive, growth, random, judge)


class Shop(NamedTuple):
    """A share `rate` of visitors buy, with log-normal orders, and a share `rare` spend the cap."""

    rate: float = 0.04
    median: float = 50
    sigma: float = 0.8
    rare: float = 0

    def orders(self, cap: float, quantiles: np.ndarray) -> np.ndarray:
        """The values of orders at these quantiles."""
        common = (quantiles * (1 + self.rare / self.rate)).clip(max=1)
        return np.minimum(self.median * np.exp(self.sigma * special.ndtri(common)), cap)

    def moment(self, cap: float, power: int) -> float:
        """Of one visitor's capped revenue, in closed form."""
        z, spread = np.log(cap / self.median) / self.sigma, power * self.sigma
        under = self.median**power * np.exp(spread**2 / 2) * stats.norm.cdf(z - spread)
        return self.rate * under + (self.rate * stats.norm.sf(z) + self.rare) * cap**power


class Revenue(NamedTuple):
    shops: tuple[Shop, ...]
    cap: float
    tolerance: float = 0
    most_pulls: float = 1e9


def lifted(shop: Shop, cap: float, through: str) -> Revenue:
    """A second variant whose rate, or whose orders, raise capped revenue by 20%."""

    def raised(factor: float) -> Shop:
        return shop._replace(**{through: factor * getattr(shop, through)})

    goal = 1.2 * shop.moment(cap, 1)
    factor = optimize.brentq(lambda factor: raised(factor).moment(cap, 1) - goal, 1, 2)
    return Revenue((shop, raised(factor)), cap)


def matched(rare_share: float, cap: float, lead: float = 0) -> tuple[Shop, Shop]:
    """The second makes this share of the first's revenue from orders at the cap, and leads it."""
    mean = Shop().moment(cap, 1)
    return Shop(), Shop(rate=Shop().rate * (1 - rare_share), rare=(rare_share * mean + lead) / cap)


LIFTS = {
    f"{shop.rate:.0%} buy, σ {shop.sigma}, cap {cap:,}, lift in {name}": lifted(shop, cap, through)
    for shop, cap in [
        *((Shop(), cap) for cap in (500, 1000, 2500, 5000, 10_000)),
        (Shop(0.03, sigma=1.2), 2500),
        (Shop(0.05, sigma=0.5), 1000),
    ]
    for name, through in (("rate", "rate"), ("orders", "median"))
}
NULLS = {
    "The same shop twice": Revenue((Shop(), Shop()), 1000, 0, 1e6),
    "Equal means, half of one from orders at the cap": Revenue(matched(0.5, 1000), 1000, 0, 1e6),
    "The same with a cap of 10,000": Revenue(matched(0.5, 10_000), 10_000, 0, 1e6),
    "Equal means, 99% of one from orders at the cap": Revenue(
        matched(0.99, 10_000), 10_000, 0, 1e6
    ),
    "Rare orders lead by just over a tolerance of 0.3": Revenue(
        matched(0.5, 5000, 0.301), 5000, 0.3
    ),
}


def fixed_horizon(case: Revenue) -> float:
    """The visitors that a two-sided z-test needs for 80% power, if it knows the true lift."""
    mean, square = (np.array([shop.moment(case.cap, k) for shop in case.shops]) for k in (1, 2))
    z = stats.norm.ppf(1 - ERROR / 2) + stats.norm.ppf(0.8)
    return 2 * z**2 * (square - mean**2).sum() / (mean[1] - mean[0]) ** 2


def revenue_tests(case: Revenue, tests: int, adaptive: bool, growth: float = 0.02) -> Result:
    random, arms = np.random.default_rng(0), len(case.shops)
    totals = Totals.empty(tests * arms, (0, case.cap))
    sums = totals.now.clone().view(tests, arms, -1)

    def add(running: np.ndarray, new: np.ndarray) -> Tally:
        for arm, shop in enumerate(case.shops):
            buyers = random.binomial(new[:, arm], shop.rate + shop.rare)
            orders = shop.orders(case.cap, random.random(buyers.sum()))
            cells = np.repeat(running * arms + arm, buyers)
            sums.add_(totals.of_values(torch.tensor(cells), torch.tensor(orders)).view_as(sums))
            sums[running, arm, VISITORS] += torch.tensor(new[:, arm] - buyers)
        return totals.tally(sums[running])

    # Rounded, so that means which are equal by design count as a tie.
    means = np.array([shop.moment(case.cap, 1) for shop in case.shops]).round(9)
    return sequential_tests(add, means, *case[2:], tests, adaptive, growth, random)


def bandit_tests(
    means: list[float], policy: tb.Policy, rule: StoppingRule, tests: int, every: int = 10
) -> Result:
    """Default GP bandits on unrelated arms with unit Gaussian noise, for up to 3,000 rounds."""
    random, truth = np.random.default_rng(0), np.array(means)
    bandit = tb.Bandit(tb.Arms(len(means)), policy, problems=tests, device="cpu")
    winner, pulls = np.full(tests, -1), np.zeros(tests)
    for t in range(1, 3001):
        trial = bandit.ask()
        bandit.tell(trial, random.normal(truth[trial.arm.numpy()]))
        pulls += winner < 0
        if t % every == 0:
            stop, arm = (part.numpy() for part in rule.check(bandit))
            winner = np.where(stop & (winner < 0), arm, winner)
            if (winner >= 0).all():
                break
    stopped = winner >= 0
    return Result(stopped, stopped & is_wrong(truth, rule.tolerance)[winner], pulls)


def report(name: str, *results: Result) -> None:
    cells = [
        f"{result.stopped.mean():.1%} | {result.wrong.mean():.2%} | {result.pulls.mean():,.0f}"
        for result in results
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=2000)
    parts = ["conversions", "every-visitor", "nulls", "bandits", "revenue"]
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only != "revenue":
        print("| Case | Top two: stopped | wrong | pulls | Even: stopped | wrong | pulls |")
    if options.only in (None, "conversions"):
        for name, case in CASES.items():
            runs = (conversion_tests(case, options.tests, way) for way in (1, 0))
            report(name, *runs)
        name = "2% and 2.02%, to 1M pulls"
        result = conversion_tests(CASES[name], options.tests, False, judge=posterior_threshold)
        report(f"{name}, evenly split and stopped at a 95% chance of being best", result)
    if options.only in (None, "every-visitor"):
        case = Case([0.02, 0.02], 0, 10_000)
        runs = (conversion_tests(case, options.tests, way, growth=0) for way in (1, 0))
        report("2% twice, checked after each of 10,000 visitors", *runs)
    if options.only in (None, "nulls"):
        for name, null in NULLS.items():
            report(name, *(revenue_tests(null, options.tests // 4, way) for way in (1, 0)))
    if options.only in (None, "bandits"):
        means = np.linspace(0, 2.25, 10).tolist()
        for name, noise in (("known", 1.0), ("unknown", None)):
            rule = StoppingRule(ERROR, tolerance=0.24, noise=noise, rewards="gaussian")
            policies = (tb.TopTwoThompson(tolerance=rule.tolerance), tb.Random())
            runs = (bandit_tests(means, policy, rule, options.tests // 40) for policy in policies)
            report(f"GP bandit, 10 Gaussian arms, {name} noise", *runs)
    if options.only in (None, "revenue"):
        print(
            "| Case | z-test | Top two, times that: mean | 80% | wrong | Even: mean | 80% | wrong |"
        )
        for name, lift in LIFTS.items():
            fixed = fixed_horizon(lift)
            cells = [
                f"{run.pulls.mean() / fixed:.2f} | {np.quantile(run.pulls, 0.8) / fixed:.2f} | "
                f"{run.wrong.mean():.2%}"
                for run in (revenue_tests(lift, options.tests // 4, way) for way in (1, 0))
            ]
            print(f"| {name} | {fixed:,.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
