"""Constraints and several objectives: the remaining gap and the speed, beside other tools.

    python -m benchmarks.outcomes gaps --problems tuning [--only budget osy] [--policy UCB]
    python -m benchmarks.outcomes gaps --problems reported
    python -m benchmarks.outcomes speed
    python -m benchmarks.outcomes cost

A run's gap is the share of the way from random search to the optimum that is left after 50 rounds.
Gaps are averaged over seeds. Over problems their geometric mean is taken, in which a gap under 1%
counts as 1%. Optuna takes no reference point, so torchbandit plays both without it and with it.
The peers' runs are stored by `benchmarks.outcome_peers`. All times are CPU seconds on one thread.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

import torchbandit as tb
from benchmarks.outcome_peers import PEERS, optuna_gp, results_file
from benchmarks.outcome_problems import BY_NAME, PROBLEMS, ROUNDS, Problem
from benchmarks.peers import INITIAL_POINTS, read_runs
from benchmarks.timing import decisions

LEAST_GAP = 0.01
RESAMPLES = 2000
TIMED = ("gramacy", "hartmann6", "pressure_vessel", "branin_currin", "c2dtlz2", "vehicle_safety")
BATCH = 128
# As `tb.optimize` plays.
OPTIONS = {"device": "cpu", "repeats": False}
QUIET = {"recommend": False, "progress": False}


def environment(problem: Problem, reference: bool = True) -> tb.Env:
    return tb.Env(problem.f, problem.box, outcomes=problem.outcomes(reference))


def measure(
    problem: Problem, policy: tb.Policy, seeds: int = 20, reference: bool = True, **options: Any
) -> pd.DataFrame:
    """A row for each seed. The `options` are those of `tb.simulate`."""
    start, env = time.process_time(), environment(problem, reference)
    run = tb.simulate(env, policy, seeds, ROUNDS, **OPTIONS | QUIET | options)
    columns = {
        "problem": problem.name,
        "seed": range(seeds),
        "cpu_seconds_a_decision": (time.process_time() - start) / decisions(seeds, ROUNDS),
        "gap": [problem.gap(problem.score(x)) for x in run.actions],
    }
    return pd.DataFrame(columns)


def stored(peer: str) -> pd.DataFrame:
    runs = read_runs(results_file(peer))
    for run in runs:
        problem = BY_NAME[run["problem"]]
        run["gap"] = problem.gap(problem.worst if run["score"] is None else run["score"])
    return pd.DataFrame(runs)


def geometric_means(runs: pd.DataFrame, seed: int = 0) -> np.ndarray:
    """The figure itself, and then its values when each problem's seeds are resampled."""
    random, means = np.random.default_rng(seed), []
    for _, own in runs.groupby("problem").gap:
        draws = random.choice(own.to_numpy(), (RESAMPLES, len(own))).mean(1)
        means.append([own.mean(), *draws])
    return np.exp(np.log(np.maximum(means, LEAST_GAP)).mean(0))


def gap_report(tools: dict[str, pd.DataFrame]) -> str:
    """Each problem's mean gap, and the geometric mean of each kind with its 95% interval.

    The target is a ratio of at most 1 to Optuna.
    """
    runs = pd.concat([own.assign(tool=tool) for tool, own in tools.items()], ignore_index=True)
    lines = []
    kinds = runs.problem.map(
        lambda name: "several objectives" if BY_NAME[name].reference else "one objective"
    )
    for kind, own in runs.groupby(kinds.to_numpy()):
        table = own.pivot_table("gap", "problem", "tool", sort=False)
        lines += ["", f"With {kind}", table.to_string(float_format="{:.2%}".format, na_rep="")]
        played = dict(iter(own.groupby("tool", sort=False)))
        for tool, each in played.items():
            lines.append(
                f"{tool}: {_estimate(geometric_means(each), '.2%')} in {len(each)} runs on "
                f"{each.problem.nunique()} problems, "
                f"{1000 * each.cpu_seconds_a_decision.mean():.3g} ms a decision"
            )
        for tool, peer in product(sorted(played.keys() - PEERS), sorted(played.keys() & PEERS)):
            shared = set(played[tool].problem) & set(played[peer].problem)
            ours, theirs = (
                geometric_means(played[name][played[name].problem.isin(shared)], seed)
                for seed, name in enumerate((tool, peer))
            )
            ratio = _estimate(ours / theirs, ".2f")
            lines.append(f"{tool} over {peer}, on {len(shared)} problems: {ratio}")
    return "\n".join(lines)


def _estimate(figures: np.ndarray, form: str) -> str:
    low, high = np.quantile(figures[1:], [0.025, 0.975])
    return f"{figures[0]:{form}} ({low:{form}} to {high:{form}})"


def gaps(arguments: argparse.Namespace) -> None:
    problems = [BY_NAME[name] for name in arguments.only] or PROBLEMS[arguments.problems]
    tools: dict[str, pd.DataFrame] = {}
    if arguments.seeds:
        policy = getattr(tb, arguments.policy)()
        play = partial(measure, policy=policy, seeds=arguments.seeds)
        tools["ours"] = pd.concat([play(problem, reference=False) for problem in problems])
        if several := [play(problem) for problem in problems if problem.reference]:
            tools["ours with the reference"] = pd.concat(several)
    for peer in (peer for peer in PEERS if results_file(peer).exists()):
        runs = stored(peer)
        if len(runs := runs[runs.problem.isin([problem.name for problem in problems])]):
            tools[peer] = runs
    print(gap_report(tools))


def _asked(space: tb.Box, f: Callable, seed: int, **options: Any) -> Iterator[Any]:
    """One problem through `ask` and `tell`, in the form of a peer."""
    bandit = tb.Bandit(space, tb.FindBest(), seed=seed, **OPTIONS, **options)
    while True:
        trial = bandit.ask()
        bandit.tell(trial, f(trial.x))
        yield trial.x


def _in_turns(players: dict[Any, Iterator[Any]]) -> pd.Series:
    """Seconds a decision after the design. Taking turns, all meet the same load on the machine."""
    seconds = dict.fromkeys(players, 0.0)
    for t in range(ROUNDS):
        for name, player in players.items():
            start = time.process_time()
            next(player)
            seconds[name] += (time.process_time() - start) * (t >= INITIAL_POINTS)
    return pd.Series(seconds) / (ROUNDS - INITIAL_POINTS)


def _in_a_batch(env: tb.Env, problems: int = BATCH) -> float:
    start = time.process_time()
    tb.simulate(env, tb.FindBest(), problems, ROUNDS, **OPTIONS, **QUIET)
    return (time.process_time() - start) / decisions(problems, ROUNDS)


def speed(arguments: argparse.Namespace) -> None:
    """Milliseconds a decision, and how many times as quick as `GPSampler` that is."""
    rows = {}
    for problem in map(BY_NAME.__getitem__, arguments.only or TIMED):
        ours = partial(_asked, problem.box, problem.f, outcomes=problem.outcomes(False))
        if not rows:
            _in_turns({"warming up": ours(0)})
        players = {"GPSampler": optuna_gp(problem, 0), "one problem": ours(0)}
        rows[problem.name] = row = _in_turns(players)
        row["a batch"] = _in_a_batch(environment(problem, reference=False))
    table = 1000 * pd.DataFrame(rows).T
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    for name, target in (("one problem", 10), ("a batch", 100)):
        table[f"{name}, times as quick (target {target})"] = table["GPSampler"] / table[name]
    print(table.to_string(float_format="{:.4g}".format))


def _waves(names: list[str] | None, x: torch.Tensor) -> Any:
    """Outcomes that are equally hard to model, or the first of them as a plain reward."""
    values = [(3 * x + 2 * place).sin().mean(-1) for place in range(len(names or "1"))]
    return dict(zip(names, values, strict=True)) if names else values[0]


def cost(arguments: argparse.Namespace) -> None:
    """What k outcomes cost as a multiple of k times one, for which the target is 1.3."""
    box, cases = tb.Box([0] * 4, [1] * 4), {(1, 0): None}
    for objectives, constraints in ((1, 1), (1, 3), (2, 0), (2, 2), (3, 0), (4, 0)):
        goals = [tb.Maximize()] * objectives + [tb.AtLeast(0)] * constraints
        cases[objectives, constraints] = {f"y{place}": goal for place, goal in enumerate(goals)}
    functions = {case: partial(_waves, own and list(own)) for case, own in cases.items()}
    _in_turns({"warming up": _asked(box, functions[1, 0], 0)})
    alone = sum(
        _in_turns(
            {case: _asked(box, functions[case], seed, outcomes=cases[case]) for case in cases}
        )
        for seed in range(3)
    )
    batched = [_in_a_batch(tb.Env(functions[case], box, outcomes=cases[case])) for case in cases]
    table = 1000 * pd.DataFrame({"one problem": alone / 3, "a batch": batched})
    shares = (table / table.iloc[0]).div(list(map(sum, cases)), axis=0)
    table = pd.concat({"ms a decision": table, "over k times one": shares}, axis=1)
    print(table.rename_axis(["objectives", "constraints"]).to_string(float_format="{:.3g}".format))


def main() -> None:
    from threadpoolctl import threadpool_limits

    commands = {command.__name__: command for command in (gaps, speed, cost)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("--problems", choices=PROBLEMS, default="tuning")
    parser.add_argument("--only", choices=BY_NAME, nargs="+", default=[])
    parser.add_argument("--seeds", type=int, default=20, help="0 shows only the stored peers")
    parser.add_argument("--policy", choices=("FindBest", "UCB", "Thompson"), default="FindBest")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
