"""The models fitted to one sweep, and what an earlier sweep hints to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from routes.searches.base import Result
from routes.surrogate import losses, times
from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.failures import FailureModel
from routes.surrogate.sparse import Hint
from routes.surrogate.speeds import SpeedModel

Observation = tuple[Mapping[str, str], Result]  # A route's changes, and what came of them.
_MAX_RESULTS = 240
_HARMLESS_LOSS = 0.1
_PRECISION = "-precision:"
_PRECISION_TRUST = 0.7


@dataclass
class Hints:
    """What is suspected beforehand of each feature's time, loss and risk of failing."""

    time: Hint
    loss: losses.Costs
    blame: Floats

    @classmethod
    def usual(cls, encoding: Encoding) -> "Hints":
        """Without an earlier sweep, all that is known is that lower precision tends to buy time with accuracy."""
        lossy = np.array([name.startswith(_PRECISION) for name, _ in encoding.features], dtype=bool)
        time = Hint(np.tile(times.OF_PRECISION, (len(lossy), 1)), _PRECISION_TRUST * lossy)
        return cls(time, losses.Costs.usual(lossy), np.zeros(len(lossy)))


class Beliefs:
    """Each model is fitted when first used. `time` needs at least one route that ran."""

    def __init__(self, encoding: Encoding, seen: Sequence[Observation], hints: Hints, pending: Levels) -> None:
        self.encoding, self._hints, self._pending = encoding, hints, pending
        self.lossy = hints.loss.lossy
        self._results = [result for _, result in seen]
        self.rows = encoding.rows(changes for changes, _ in seen)
        self.times, self.losses, self._stderrs = np.array([result[:3] for result in self._results]).reshape(-1, 3).T
        self.ran = np.isfinite(self.times)
        self.log_times = np.log(self.times) - np.log(self.times[self.ran][0] if self.ran.any() else 1)
        self.sound = self.ran & (self.losses <= losses.RUINOUS)
        self.passed = self.ran & (self.losses <= 1)

    @cached_property
    def failure(self) -> FailureModel:
        return FailureModel(self.encoding, self.rows, ~self.sound, self._hints.blame)

    @cached_property
    def time(self) -> times.TimeModel:
        hint = Hint(self._hints.time.membership.copy(), self._hints.time.trust.copy())
        # Values whose change left the engine as it was did nothing, at least beside the route's other values.
        for row, result in zip(self.rows, self._results, strict=True):
            if result.same_as is not None and self.encoding.covers(twin := result.same_as.changes):
                both = self.encoding.design(np.vstack([row, self.encoding.rows([twin])]))
                inert = both[0] != both[1]
                hint.membership[inert], hint.trust[inert] = np.eye(times.COMPONENTS)[0], 0.98
        errors = np.minimum(self._stderrs[self.ran] / self.times[self.ran], 1)
        model = times.TimeModel(self.encoding, self.rows[self.ran], self.log_times[self.ran], errors, hint)
        if len(self._pending):
            model.expect(self._pending, model.noise)
        return model

    @cached_property
    def speed(self) -> SpeedModel:
        """Speed is a share of the fastest route's."""
        times = self.times[self.ran]
        return SpeedModel(self.encoding, self.rows[self.ran], times.min() / times, self._pending)

    @cached_property
    def loss(self) -> losses.LossModel | None:
        lost, hint = self.losses[self.sound], self._hints.loss
        if not len(lost) or (
            np.ptp(lost) < _HARMLESS_LOSS and lost.max() <= 1 and hint.mean.max() < np.log(_HARMLESS_LOSS)
        ):
            return None
        return losses.LossModel(self.encoding, self.rows[self.sound], lost, hint)

    def predict(self, rows: Levels, rival: Levels | None = None) -> tuple[Floats, Floats, Floats, Floats]:
        """Per route: mean and deviation of log time, and the log chances that it works and that it is accurate."""
        design = self.encoding.design(rows)
        return *self.time.predict(design, rival), *self.chances(rows, design)

    def chances(self, rows: Levels, design: Floats) -> tuple[Floats, Floats]:
        """Per route, the log chances that it works and that it is accurate."""
        accurate = -np.logaddexp(0, -1.7 * self.loss.margin(design)) if self.loss else np.zeros(len(rows))
        return -self.failure.hazard(rows, design), accurate


def most_telling(results: Sequence[Result]) -> list[int]:
    """The places of the results worth a fit's time, which grows with their cube: the fastest and the latest."""
    if len(results) <= _MAX_RESULTS:
        return list(range(len(results)))
    ranked = sorted(range(len(results)), key=lambda place: (not results[place].passed, results[place].time))
    kept = {0, *ranked[: _MAX_RESULTS // 4]}
    latest = [place for place in range(len(results)) if place not in kept][len(kept) - _MAX_RESULTS :]
    return sorted([*kept, *latest])
