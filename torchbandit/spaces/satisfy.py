"""Whether any action obeys a space's constraints, as a mixed-integer linear programme."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from torchbandit.spaces.clauses import Clause
from torchbandit.spaces.parameters import Choice, Parameter

# A forbidden clause, or the coefficients of a sum with its least and its most.
Rule = Clause | tuple[np.ndarray, tuple[float, float]]
# A coefficient for each variable that has one.
Terms = dict[int, float]

SECONDS = 10.0
INFEASIBLE = 2


class _Programme:
    """Variables from 0 up, and rows of limits on them."""

    def __init__(self) -> None:
        self.variables: list[tuple[float, bool]] = []
        self.rows: list[tuple[Terms, float, float]] = []

    def variable(self, most: float = 1, whole: bool = True) -> int:
        self.variables.append((most, whole))
        return len(self.variables) - 1

    def require(self, terms: Terms, least: float = -np.inf, most: float = np.inf) -> None:
        self.rows.append((terms, least, most))

    def solution(self) -> np.ndarray | None:
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import dok_array

        matrix = dok_array((len(self.rows), len(self.variables)))
        for row, (terms, *_) in enumerate(self.rows):
            for variable, coefficient in terms.items():
                matrix[row, variable] = coefficient
        most, whole = np.array(self.variables, dtype=float).T
        limits = LinearConstraint(matrix.tocsr(), *np.array([row[1:] for row in self.rows]).T)
        result = milp(
            most * 0,
            integrality=whole,
            bounds=Bounds(0, most),
            constraints=limits,
            options={"time_limit": SECONDS},
        )
        if result.x is None and result.status != INFEASIBLE:
            raise ValueError(f"no action that obeys the constraints was found: {result.message}")
        return result.x


def satisfying(
    kinds: Sequence[Parameter], conditions: Mapping[int, Clause], rules: Sequence[Rule]
) -> list[float] | None:
    """The values of one action that obeys the rules, or None if there is none."""
    programme = _Programme()
    clauses = [*conditions.values(), *(rule for rule in rules if isinstance(rule, dict))]
    # A value is low · active + stride · position. The levels that clauses name get a switch each.
    lines = list(map(_line, kinds))
    active, position, switches = [], [], []
    for column, kind in enumerate(kinds):
        active.append(programme.variable())
        position.append(programme.variable(kind.size - 1 if kind.size else 1, bool(kind.size)))
        named = set().union(*(clause.get(column, ()) for clause in clauses))
        cuts = sorted({0, kind.size or 2} | named | {level + 1 for level in named})
        runs = {programme.variable(): run for run in pairwise(cuts)}
        switches.append({start: switch for switch, (start, _) in runs.items()})
        programme.require(dict.fromkeys(runs, 1) | {active[-1]: -1}, 0, 0)
        programme.require({own: run[0] for own, run in runs.items()} | {position[-1]: -1}, most=0)
        programme.require({own: run[1] - 1 for own, run in runs.items()} | {position[-1]: -1}, 0)

    def matches(clause: Clause) -> Terms:
        return {switches[column][level]: 1 for column in clause for level in clause[column]}

    for column, clause in conditions.items():
        programme.require(matches(clause) | {active[column]: -1}, most=len(clause) - 1)
        for parent, levels in clause.items():
            programme.require(matches({parent: levels}) | {active[column]: -1}, 0)
    for rule in rules:
        if isinstance(rule, dict):
            programme.require(matches(rule), most=len(rule) - 1)
            continue
        (row, (least, most)), applies, terms = rule, programme.variable(), {}
        for column in np.flatnonzero(row).tolist():
            programme.require({applies: 1, active[column]: -1}, 0)
            terms[active[column]], terms[position[column]] = row[column] * np.array(lines[column])
        size = max(map(abs, terms.values())) or 1.0
        for limit, sign in ((least, 1 / size), (most, -1 / size)):
            if np.isfinite(limit):
                signed = {own: sign * term for own, term in (terms | {applies: -limit}).items()}
                programme.require(signed, 0)
    if (solution := programme.solution()) is None:
        return None
    return [
        kind.level(round(solution[own])) if kind.size else low + stride * solution[own].clip(0, 1)
        for kind, own, (low, stride) in zip(kinds, position, lines, strict=True)
    ]


def conflict(
    kinds: Sequence[Parameter], conditions: Mapping[int, Clause], rules: Sequence[Rule]
) -> list[int]:
    """Of rules that nothing obeys, the places of some that suffice for that.

    Ever smaller runs of them are dropped. With more than 32 left, some may be needless.
    """
    places, run = list(range(len(rules))), len(rules)
    while run > 1 and len(places) <= 32 * (run := (run + 1) // 2):
        for dropped in [set(places[at : at + run]) for at in range(0, len(places), run)]:
            rest = [place for place in places if place not in dropped]
            if satisfying(kinds, conditions, [rules[place] for place in rest]) is None:
                places = rest
    return places


def _line(kind: Parameter) -> tuple[float, float]:
    return (0, 1) if isinstance(kind, Choice) else (kind.low, kind.step or kind.high - kind.low)
