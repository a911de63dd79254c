"""Which of a sweep's trials need a bound, and the test of those on the held-out samples, under one rule."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from routes.route import Route
from tuner.data.accuracy import bound
from tuner.data.accuracy.gate import FLOOR, REDUCED_PRECISION_FLOOR, Gate
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.table import WORST
from tuner.precision.region import converts
from tuner.store.rows import Trial

_TIMES_THE_DEFAULT = 2
"""Builds that only round differently are about this close to the default's own error."""


class _Facts(NamedTuple):
    """What the test needs of one trial."""

    needs_bound: bool
    passes_in_search: bool
    candidate: bound.Candidate


class HeldOutTest:
    """Remembers what it has worked out of each trial, as every new trial calls for the test again."""

    def __init__(self, gate: Gate, default: Accuracy | None, reduced_precision: bool) -> None:
        self._gate, self._default = gate, default
        self._rounding = REDUCED_PRECISION_FLOOR if reduced_precision else FLOOR
        self._facts: dict[int, tuple[Trial, _Facts]] = {}
        self.fastest: float | None = None
        """For the history to keep `fastest_shown` in, while its trials stay the same."""

    def needs_bound(self, route: Route, trial: Trial) -> bool:
        """A route that converts nothing, and only rounds differently from the default, loses no accuracy."""
        return self._facts_of(route, trial).needs_bound

    def holds(self, route: Route, trial: Trial) -> bool:
        return self._facts_of(route, trial).candidate.holds

    def fastest_shown(self, trials: Iterable[tuple[Route, Trial]], winners: Iterable[tuple[Route, Trial]]) -> float:
        """No route with a lower ratio may win. No later route undoes the test that earlier `winners` have passed."""
        candidates = []
        to_beat = math.inf
        for route, trial in trials:
            facts = self._facts_of(route, trial)
            if facts.passes_in_search and facts.needs_bound:
                candidates.append(facts.candidate)
            elif facts.passes_in_search:
                to_beat = min(to_beat, facts.candidate.ratio)
        for route, trial in winners:
            candidate = self._facts_of(route, trial).candidate
            if candidate.holds:
                to_beat = min(to_beat, candidate.ratio)
        return bound.fastest_shown(candidates, to_beat)

    def _facts_of(self, route: Route, trial: Trial) -> _Facts:
        known = self._facts.get(trial.iter)
        if known is None or known[0] is not trial:
            known = self._facts[trial.iter] = trial, self._work_out(route, trial)
        return known[1]

    def _work_out(self, route: Route, trial: Trial) -> _Facts:
        checked, ratio = trial.accuracy, trial.ratio or math.inf
        if checked is None:
            return _Facts(converts(route), False, bound.Candidate((), ratio, holds=False))
        needs_bound = converts(route) or self._loses_accuracy(checked.overall)
        candidate = bound.Candidate(bound.risk(self._gate, checked), ratio, bound.holds(self._gate, checked))
        return _Facts(needs_bound, self._gate.passes(checked.for_search), candidate)

    def _loses_accuracy(self, accuracy: Accuracy) -> bool:
        for name in accuracy.kinds:
            allowed = self._rounding
            if self._default and name in self._default.losses:
                allowed = max(allowed, _TIMES_THE_DEFAULT * (self._default.loss(name, "relL2", WORST) or 0))
            if (accuracy.loss(name, "relL2", WORST) or 0) > allowed:
                return True
        return False
