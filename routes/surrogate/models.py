"""The models fitted to one sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from routes.results import Result
from routes.surrogate import losses
from routes.surrogate.costs import cost_effects
from routes.surrogate.encoding import Encoding, Flags, Floats, Levels
from routes.surrogate.failures import FailureModel
from routes.surrogate.parts import with_parts
from routes.surrogate.sparse import Prior
from routes.surrogate.speeds import LimitModel, SpeedModel
from routes.surrogate.times import TimeModel

Observation = tuple[Mapping[str, str], Result]  # A route's changes, and what came of them.
_MAX_RESULTS = 200  # The fastest and the latest. This bounds the time of a fit.
_HARMLESS_LOSS = 0.1
_SURPRISE = 4.0  # A loss this many times what a route's values could explain counts as a failure.
_INERT_TRUST = 0.999
_MASKED_TRUST = 0.6
_NEARLY_AS_FAST = 0.1
# From this many results on, times by part are set aside while the totals are explained clearly better without them.
_MIN_TO_DOUBT_PARTS, _BETTER_FIT = 20, 0.8
_SLOW_BUILD = 0.4  # In log seconds, so 1.5 times as long. Such a value is tried on the best route, not in groups.


@dataclass
class Priors:
    """What is expected beforehand of each feature's time, loss, risk of failing and log build time."""

    time: Prior
    loss: losses.Costs
    blame: Floats
    cost: Floats


class Models:
    """Each model is fitted when first used. `time` needs at least one route that ran."""

    def __init__(self, encoding: Encoding, seen: Sequence[Observation], priors: Priors, pending: Levels) -> None:
        self.encoding, self._priors, self._pending = encoding, priors, pending
        self.lossy, self.expected_to_help = priors.loss.lossy, priors.loss.lossy & (priors.time.mean < 0)
        self._results = [result for _, result in seen]
        self.rows = encoding.rows(changes for changes, _ in seen)
        self.times, self.losses, self._stderrs = np.array([result[:3] for result in self._results]).reshape(-1, 3).T
        self.ran = np.isfinite(self.times)
        self.log_times = np.log(self.times) - np.log(self.times[self.ran][0] if self.ran.any() else 1)
        # A loss far beyond what a route's lossy values could explain is a failure, with one value to blame.
        explained = encoding.design(self.rows) @ priors.loss.worst() + self.losses[self.ran].min(initial=losses.RUINOUS)
        self.sound = self.ran & (self.losses <= np.minimum(_SURPRISE * np.maximum(explained, 1), losses.RUINOUS))
        self.passed = self.ran & (self.losses <= 1)

    @cached_property
    def failure(self) -> FailureModel:
        return FailureModel(self.encoding, self.rows, ~self.sound, self._priors.blame, self._priors.loss.measured)

    @cached_property
    def inert(self) -> Floats:
        """Per feature, the chance that it does nothing, from builds that gave the same engine as an earlier one."""
        encoding, inert = self.encoding, np.zeros(len(self.encoding.features))
        for row, result, log_time in zip(self.rows, self._results, self.log_times, strict=True):
            if result.ran and result.same_as is not None and encoding.covers(twin := result.same_as.changes):
                [other] = encoding.rows([twin])
                gained, lost = (row != other) & (other == 0), (row != other) & (row == 0)
                # Two values may do the same thing, and one that makes a route slow may have switched others off.
                is_proof = not (gained.any() and lost.any()) and log_time < _NEARLY_AS_FAST
                differs = encoding.design(np.where(gained | lost, row + other, 0)[None])[0]
                inert = np.maximum(inert, differs * (_INERT_TRUST if is_proof else _MASKED_TRUST))
        return inert

    @cached_property
    def time(self) -> TimeModel:
        known, live = self._priors.time, self.inert < _INERT_TRUST
        prior = replace(known, mean=known.mean * live, variance=known.variance * live)
        prior.trust, prior.factors = np.maximum(known.trust, self.inert), known.factors * live[:, None]
        rows, log_times = self.rows[self.ran], self.log_times[self.ran]
        parts = [result.parts or {} for result in self._results if result.ran]
        by_part = with_parts(prior, self.encoding, self.encoding.design(rows), log_times, parts)
        errors = np.minimum(self._stderrs[self.ran] / self.times[self.ran], 1)
        model = TimeModel(self.encoding, rows, log_times, errors, by_part)
        if by_part is not prior and len(rows) >= _MIN_TO_DOUBT_PARTS:
            # A profile can lay time on the wrong part. The totals are then explained better without it.
            plain = TimeModel(self.encoding, rows, log_times, errors, prior)
            model = plain if plain.unexplained < _BETTER_FIT * model.unexplained else model
        if len(self._pending):
            model.expect(self._pending)
        return model

    @cached_property
    def fitted(self) -> Floats:
        """Each route's log time with the noise taken out."""
        return self.time.predict(self.encoding.design(self.rows))[0]

    @cached_property
    def speed(self) -> SpeedModel:
        """Speed is a share of the fastest route's."""
        times = self.times[self.ran]
        return SpeedModel(self.encoding, self.rows[self.ran], times.min() / times, self._pending)

    @cached_property
    def limits(self) -> LimitModel | None:
        has_limits = np.count_nonzero(~self.sound) > 1 and self.encoding.ranks(self.rows[:1]).size
        return LimitModel(self.encoding, self.rows, self.sound) if has_limits else None

    @cached_property
    def loss(self) -> losses.LossModel | None:
        lost, prior = self.losses[self.sound], self._priors.loss
        is_harmless = prior.mean.max() < np.log(_HARMLESS_LOSS) and not prior.lossy.any()
        if not len(lost) or (is_harmless and np.ptp(lost) < _HARMLESS_LOSS and lost.max() <= 1):
            return None
        return losses.LossModel(self.encoding, self.rows[self.sound], lost, prior)

    @cached_property
    def cost(self) -> tuple[Floats, float]:
        """What each feature adds to a build's log seconds, and the baseline's seconds (0 until a cost is told)."""
        seconds = np.array([result.cost for result in self._results])
        timed = self.ran & (seconds > 0)  # A build that fails may have ended at any point.
        effects = cost_effects(self.encoding, self.rows[timed], seconds[timed], self._priors.cost)
        levels = seconds[timed] / np.exp(self.encoding.design(self.rows[timed]) @ effects)
        return effects, float(np.median(levels)) if timed.any() else 0.0

    @cached_property
    def put_off(self) -> Flags:
        """The features that are slow to build and have yet to be built."""
        is_tried = self.encoding.design(np.vstack([self.rows, self._pending])).any(axis=0)
        put_off: Flags = (self.cost[0] > _SLOW_BUILD) & ~is_tried & ~self.lossy
        return put_off

    def predict(self, rows: Levels, rival: Levels | None = None) -> tuple[Floats, Floats, Floats, Floats]:
        """Per route: mean and deviation of log time, and the log chances that it works and that it is accurate."""
        design = self.encoding.design(rows)
        return *self.time.predict(design, rival), *self.chances(rows, design)

    def chances(self, rows: Levels, design: Floats) -> tuple[Floats, Floats]:
        """Per route, the log chances that it works and that it is accurate."""
        accurate = -np.logaddexp(0, -1.7 * self.loss.margin(design)) if self.loss else np.zeros(len(rows))
        return -self.failure.hazard(rows, design), accurate


def most_informative(results: Sequence[Result]) -> list[int]:
    """The places of the results worth a fit's time, which grows with their cube: the fastest and the latest."""
    if len(results) <= _MAX_RESULTS:
        return list(range(len(results)))
    ranked = sorted(range(len(results)), key=lambda place: (not results[place].passed, results[place].time))
    kept = {0, *ranked[: _MAX_RESULTS // 4]}
    latest = [place for place in range(len(results)) if place not in kept][len(kept) - _MAX_RESULTS :]
    return sorted([*kept, *latest])
