"""A winner's minimal route: take changes away in groups, keep those whose absence shows, and measure what each gives.

The groups are split in halves, as in delta debugging (Zeller and Hildebrandt 2002), with a one-sided z-test for
"slower". The caller builds and times; what is asked of it depends only on its answers, so a replay asks the same.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

from routes.errors import RouteError, quoted

_FALSE_CREDIT_RATE = 0.01  # The share of winners with only idle changes in which noise may still keep one.
_Z_95 = 1.96
_MIN_EFFECT = 0.001  # In log time. Less than this never shows, however exact the measurement.

_Names = frozenset[str]


class Measurement(NamedTuple):
    """log(a route's time / the default's), and its standard error, which must include how much builds vary."""

    log_ratio: float
    stderr: float


class SameEngine(NamedTuple):
    """A build gave the same engine as the route with these changes."""

    changes: Mapping[str, str]


class GroupShare(NamedTuple):
    """The factor of the speed-up that some changes give, with a 95% interval.

    `status` is `shown` (beyond noise), `noise` (cannot be told from it) or `needed` (the route fails without them).
    Several changes have one share where the builds ran out before they were told apart.
    """

    changes: dict[str, str]
    speedup: float
    low: float
    high: float
    status: str


class MinimalRoute(NamedTuple):
    """The changes that remain, and their measurement. The contributions multiply to its speed-up."""

    changes: dict[str, str]
    measurement: Measurement
    contributions: list[GroupShare]
    builds: int


Measure = Callable[[dict[str, str]], Measurement | SameEngine | None]


def minimal_route(
    changes: Mapping[str, str],
    measure: Measure,
    budget: int,
    expected: Mapping[str, float] | None = None,
    *,
    default_passes: bool = True,
    is_free: Callable[[dict[str, str]], bool] = lambda changes: False,
    settled: Collection[str] = (),
    is_confirmed: bool = False,
) -> MinimalRoute | None:
    """Trim a winner's `changes` in at most `budget` calls of `measure`. None where the winner could not be measured.

    `measure` is given a route's changes, the winner's first, and gives None for one that fails or misses epsilon.
    `expected` is each changed knob's estimated speed-up. It only decides which changes are taken away together.
    Unless `default_passes`, ratios may be to any one engine, and some change always stays.
    Routes that are `is_free`, having been built before, do not count against the budget.
    The `settled` changes are known from elsewhere to help, so they stay and no build is spent on them.
    A winner that shows no gain loses all its changes, unless it `is_confirmed` from elsewhere to be faster.
    No absence may show then, so what remains must also have kept half of the gain.
    """
    builds = _Builds(changes, measure, budget, is_free)
    builds.known[frozenset()] = Measurement(0.0, 0.0) if default_passes else None
    if (winner := builds.measure(frozenset(changes))) is None:
        return None
    if default_passes and not is_confirmed and not shows_gain(winner):
        return MinimalRoute({}, Measurement(0.0, 0.0), [], builds.count)
    gains = {name: (expected or {}).get(name, 1.0) - 1 for name in changes}
    staying = frozenset(settled).intersection(changes)
    names = sorted(changes.keys() - staying, key=lambda name: (gains[name], name))
    kept = _trim(builds, names, gains, staying, winner.log_ratio / 2 if is_confirmed else math.inf)
    whole = builds.known[frozenset().union(*kept)]
    assert whole is not None
    shares = _contributions(builds, kept, staying)
    return MinimalRoute(builds.changes(frozenset().union(*kept)), whole, shares, builds.count)


def shows_gain(route: Measurement) -> bool:
    """Whether a route is faster than the default beyond the noise."""
    return _shows(Measurement(0.0, 0.0), route, NormalDist().inv_cdf(1 - _FALSE_CREDIT_RATE))


def credit(
    changes: Mapping[str, str], measure: Measure, is_known: Callable[[dict[str, str]], bool], whole: GroupShare
) -> list[GroupShare]:
    """Share the `whole` speed-up, which was timed afresh, among its changes by the routes that are known."""
    builds = _Builds(changes, measure, 0, is_known)
    builds.known[frozenset()] = Measurement(0.0, 0.0)
    searched = builds.measure(frozenset(changes))
    if searched is None or searched.log_ratio >= 0:
        return [whole]
    found = _contributions(builds, [frozenset([name]) for name in changes])
    if len(found) == 1:
        return [whole]
    scale = math.log(whole.speedup) / -searched.log_ratio
    scaled = [(each, math.exp(min(math.log(each.speedup) * scale, 700))) for each in found]
    return [
        each._replace(speedup=share, low=min(each.low, share), high=max(each.high, share)) for each, share in scaled
    ]


class _Builds:
    """The routes measured so far, by the names of their changes. Routes with one engine share one measurement."""

    def __init__(
        self, changes: Mapping[str, str], measure: Measure, budget: int, is_free: Callable[[dict[str, str]], bool]
    ) -> None:
        self._is_free = is_free
        self._changes, self._measure, self._budget, self.count = dict(changes), measure, budget, 0
        self.known: dict[_Names, Measurement | None] = {}

    def changes(self, names: _Names) -> dict[str, str]:
        return {name: value for name, value in self._changes.items() if name in names}

    def can_measure(self, names: _Names) -> bool:
        return names in self.known or self.count < self._budget or self._is_free(self.changes(names))

    def measure(self, names: _Names) -> Measurement | None:
        if names not in self.known and self.can_measure(names):
            self.count += not self._is_free(self.changes(names))
            self.known[names] = self._checked(self._measure(self.changes(names)))
        return self.known.get(names)

    def _checked(self, answer: Measurement | SameEngine | None) -> Measurement | None:
        if isinstance(answer, SameEngine):
            twin = frozenset(answer.changes)
            if twin not in self.known or self.changes(twin) != dict(answer.changes):
                raise RouteError(f"SameEngine must name the default or a route measured here, not {quoted(answer)}.")
            return self.known[twin]
        if answer is not None and not (math.isfinite(answer.log_ratio) and 0 <= answer.stderr < math.inf):
            raise RouteError(f"A measurement must be finite, not {quoted(answer)}. Give None for a route that failed.")
        return answer and Measurement(*answer)


def _difference(slower: Measurement, faster: Measurement) -> Measurement:
    error = 0.0 if slower is faster else math.hypot(slower.stderr, faster.stderr)
    return Measurement(slower.log_ratio - faster.log_ratio, error)


def _shows(slower: Measurement, faster: Measurement, z: float) -> bool:
    gap, error = _difference(slower, faster)
    return gap > max(z * error, _MIN_EFFECT)


def _trim(
    builds: _Builds, names: list[str], gains: Mapping[str, float], settled: _Names, max_log_ratio: float
) -> list[_Names]:
    """The groups that stay. `names` has the least valued first."""
    held = settled.union(names)
    winner = builds.known[held]
    assert winner is not None
    kept: list[list[str]] = []
    groups, current = deque(_split(names, gains, winner.stderr)), winner
    while groups:
        group = groups.popleft()
        rest = held - set(group)
        is_measured, without = builds.can_measure(rest), builds.measure(rest)
        without = without if without and without.log_ratio <= max_log_ratio else None
        # Beside the winner too, or many losses that each hide in the noise could add up to one that does not.
        if rest and without and not any(_shows(without, rival, _Z_95) for rival in (current, winner)):
            held, current = rest, without
            groups.extend(kept)  # They may have mattered only beside what has just gone.
            kept = []
        elif is_measured and len(group) > 1:
            groups.extend(_split(group, gains, winner.stderr))
        else:
            kept.append(group)
    return [frozenset(group) for group in (*kept, settled) if group]


def _split(names: list[str], gains: Mapping[str, float], noise: float) -> list[list[str]]:
    """The changes that are expected to be idle together and each other one alone; else two halves."""
    idle = [name for name in names if gains[name] <= max(noise, _MIN_EFFECT)]
    if len(idle) < len(names):
        groups = [idle, *([name] for name in names[len(idle) :])]
    else:
        groups = [names[: len(names) // 2], names[len(names) // 2 :]]
    return [group for group in groups if group]


def _contributions(builds: _Builds, groups: Sequence[_Names], settled: _Names = frozenset()) -> list[GroupShare]:
    """Each group's gap, from the route without it, moved so that the gaps add up to the whole gain.

    The shortfall is shared in proportion to the gaps. It is noise, or overlap between changes that interact, so the
    interval covers both the gap as measured and as moved.
    """
    held = frozenset().union(*groups)
    whole = builds.known[held]
    assert whole is not None
    gaps, unknown = {}, []
    for group in groups:
        if (without := (builds.known.get if group == settled else builds.measure)(held - group)) is None:
            unknown.append(group)
        else:
            gaps[group] = _difference(without, whole)
    shortfall = -whole.log_ratio - sum(gap for gap, _ in gaps.values())
    found = []
    if unknown:
        # The shortfall is (gaps - 1) times the whole, less each route without a group.
        variance = sum(error**2 - whole.stderr**2 for _, error in gaps.values()) + ((len(gaps) - 1) * whole.stderr) ** 2
        rest = Measurement(max(shortfall, 0) if gaps else shortfall, math.sqrt(max(variance, 0)))
        is_needed = all(held - group in builds.known for group in unknown)
        found.append(_contribution(builds.changes(frozenset().union(*unknown)), rest.log_ratio, rest, is_needed))
        shortfall -= rest.log_ratio  # Overlap between the measured changes is no cost of the others.
    weights = {group: max(gap, 0) + 1e-12 for group, (gap, _) in gaps.items()}
    for group, gap in gaps.items():
        share = gap.log_ratio + shortfall * weights[group] / sum(weights.values())
        found.append(_contribution(builds.changes(group), share, gap, is_needed=False))
    return sorted(found, key=lambda one: -one.speedup)


def _contribution(changes: dict[str, str], share: float, gap: Measurement, is_needed: bool) -> GroupShare:
    margin = _Z_95 * gap.stderr
    low, high = min(share, gap.log_ratio) - margin, max(share, gap.log_ratio) + margin
    status = "needed" if is_needed else "shown" if gap.log_ratio > max(margin, _MIN_EFFECT) else "noise"
    return GroupShare(changes, math.exp(share), math.exp(low), math.exp(high), status)
