"""The model of accuracy loss: each value has a cost, never below zero, and a route's loss is a p-norm of its costs.

Some losses add as they are (p = 1), others as squares, so p is fitted too. Default values have costs as well, since
the baseline may miss epsilon. The parameters are logarithms with Gaussian priors, fitted by Gauss-Newton steps.
"""

from typing import NamedTuple

import numpy as np

from routes.surrogate.encoding import Encoding, Flags, Floats, Levels
from routes.surrogate.sparse import whitener

RUINOUS = 50.0  # Beyond this many epsilons a loss says only that the route is broken.
_FLOOR = 0.1  # Added before taking logarithms: differences far inside epsilon do not matter.
_HARMLESS = np.log(1e-4), 3.0  # The mean and spread of a log cost,
_LOSSY = np.log(0.25), 1.2
_UNAVOIDABLE = np.log(0.01), 3.0
_POWER = 0.3, 0.35  # and of log p.
_SHARED_SPREAD = 1.2  # Lossy values are large or small together, as epsilon is tight or loose.
_MEASURED_SPREAD = 0.2  # Of a loss measured alone, which may have been on other samples.
_MEASURED_SHARED_SPREAD = 0.4  # Other samples, and more of them, move all such losses together.
_ERRORS = np.geomspace(0.6, 0.04, 6)  # What the norm may miss. Fitting loosely at first avoids poor local optima.
_USUAL_ERROR = 0.06
_FAR_ERROR = 0.04  # The further from epsilon, the less a loss has to fit.
_STEPS = 4
_MAX_STEP = 1.5
_DECAY = 20.0  # What the norm misses is nearly a new draw for each set of lossy values, but the same for the same set.


class Costs(NamedTuple):
    """Per feature, the mean and spread of its log cost, whether it is likely to cost something, and whether it
    was measured alone."""

    mean: Floats
    spread: Floats
    lossy: Flags
    measured: Flags

    @classmethod
    def expected(cls, lossy: Flags, alone: Floats, errors: Floats | float = np.nan) -> "Costs":
        """`alone` is the loss with each feature as the only change, or NaN where that is not known.

        `errors` are the factors by which those may be off, or NaN for the usual one.
        """
        mean, spread = np.where(lossy[:, None], _LOSSY, _HARMLESS).T
        measured = ~np.isnan(alone)
        mean[measured], spread[measured] = np.log(np.clip(alone[measured], 1e-4, 2 * RUINOUS)), _MEASURED_SPREAD
        spread = np.where(measured & ~np.isnan(errors), np.log(errors), spread)
        return cls(mean, spread, lossy | (alone > 0), measured)

    def worst(self) -> Floats:
        """What each feature might cost without that being a surprise."""
        return np.where(
            self.measured | ~self.lossy, np.exp(self.mean + self.measured * (self.spread - _MEASURED_SPREAD)), RUINOUS
        )


class LossModel:
    """Predicts whether a route stays within epsilon, by the Laplace approximation."""

    def __init__(self, encoding: Encoding, rows: Levels, losses: Floats, prior: Costs) -> None:
        self._first, self._features = encoding.first, len(encoding.features)
        self._held = self._with_defaults(encoding.design(rows))
        rest = np.array([*[_HARMLESS] * len(encoding.sizes), _UNAVOIDABLE, _POWER])
        self._prior_mean, self._variance = np.r_[prior.mean, rest[:, 0]], np.r_[prior.spread, rest[:, 1]] ** 2
        self._shared = np.r_[
            np.where(prior.measured, np.maximum(_MEASURED_SHARED_SPREAD, prior.spread), _SHARED_SPREAD * prior.lossy),
            np.zeros(len(rest)),
        ]
        self._target = np.log(losses + _FLOOR)
        self._logs, best = self._prior_mean, -np.inf
        for error in _ERRORS:
            evidence = self._fit(error) - np.log(error / _USUAL_ERROR) ** 2 / 2
            if evidence > best:
                best, kept = evidence, (self._logs, error)
        self._logs, self._error = kept
        self._linearise(self._error)

    def margin(self, design: Floats) -> Floats:
        """By how many standard deviations each route is expected to stay within epsilon."""
        held = self._with_defaults(design)
        mean, slopes = self._norm(held, self._logs)
        shared = slopes @ self._loadings + self._error**2 * self._kernel(held)
        own = slopes**2 @ self._variance + (slopes @ self._shared) ** 2 + 1.01 * self._error**2
        variance = np.maximum(own - ((shared @ self._white.T) ** 2).sum(axis=1), 1e-8)
        mean += slopes @ (self._prior_mean - self._logs) + shared @ self._weights
        margin: Floats = (np.log(1 + _FLOOR) - mean) / np.sqrt(variance)
        return margin

    def shares(self) -> Floats:
        """Each feature's share of epsilon, on the scale on which losses add."""
        shares: Floats = np.exp(np.exp(np.clip(self._logs[-1], -1, 2)) * self.costs())
        return shares

    def costs(self) -> Floats:
        """Each feature's log cost."""
        costs: Floats = self._logs[: self._features]
        return costs

    def _fit(self, error: float) -> float:
        """Improve the parameters, and give the log evidence for this size of error."""
        for _ in range(_STEPS):
            evidence = self._linearise(error)
            step = self._prior_mean + self._loadings @ self._weights - self._logs
            self._logs = self._logs + step * min(0.8, _MAX_STEP / (np.abs(step).max() + 1e-9))
        return evidence

    def _linearise(self, error: float) -> float:
        mean, slopes = self._norm(self._held, self._logs)
        self._loadings = (slopes * self._variance).T + np.outer(self._shared, slopes @ self._shared)
        missed = error**2 * (self._kernel(self._held) + 0.01 * np.eye(len(mean)))
        far = np.diag((_FAR_ERROR * (self._target - np.log(1 + _FLOOR))) ** 2)
        self._white = whitener(slopes @ self._loadings + missed + far)
        surprise = self._white @ (self._target - mean - slopes @ (self._prior_mean - self._logs))
        self._weights = self._white.T @ surprise
        return float(np.log(np.diag(self._white)).sum() - surprise @ surprise / 2)

    def _kernel(self, held: Floats) -> Floats:
        """To each route fitted. Routes are apart by the costs of the values that only one of them has."""
        costs = np.exp(self._logs[:-1])
        costs /= 1 + costs
        apart = (held @ costs)[:, None] + self._held @ costs - 2 * (held * costs) @ self._held.T
        similarity: Floats = np.exp(-_DECAY * np.maximum(apart, 0))
        return similarity

    def _with_defaults(self, design: Floats) -> Floats:
        return np.hstack([design, 1 - np.add.reduceat(design, self._first, axis=1), np.ones((len(design), 1))])

    @staticmethod
    def _norm(held: Floats, logs: Floats) -> tuple[Floats, Floats]:
        """Each route's log of loss plus floor, and its slope in each parameter."""
        power = np.exp(np.clip(logs[-1], -1, 2))
        parts = held * np.exp(power * logs[:-1])
        total = parts.sum(axis=1)
        shares, loss = parts / total[:, None], total ** (1 / power)
        slopes = np.column_stack([shares, shares @ logs[:-1] - np.log(loss)])
        return np.log(loss + _FLOOR), slopes * (loss / (loss + _FLOOR))[:, None]
