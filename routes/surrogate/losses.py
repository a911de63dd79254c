"""The model of accuracy loss: a sum of what each value costs. Some losses add as they are, others as squares."""

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.regression import Regression
from routes.surrogate.sparse import Hint, Mixture, Noise, SparseFit, whitener

RUINOUS = 50.0  # Beyond this many epsilons a loss says only that the route is broken.
_MEANS = np.array([0, 0.03, 0.1, 0.3, 1, 3, 15, 150, -0.3, -3])
_SPREADS = np.array([0.001, 0.02, 0.05, 0.15, 0.5, 2, 10, 200, 0.3, 5])
_ACTIVE_SHARES = np.array([0.22, 0.24, 0.22, 0.15, 0.08, 0.04, 0.01, 0.03, 0.002])
COMPONENTS = len(_MEANS)
_ROUNDS = (12, 6)
_USUAL_ERROR = 0.04
_DECAY = 8.0  # What a sum misses is nearly a new draw for each set of lossy values, but the same for the same set.


class LossModel(Regression):
    def __init__(self, encoding: Encoding, rows: Levels, losses: Floats, hint: Hint) -> None:
        fits = (_fit_power(encoding, rows, losses, hint, power) for power in (1, 2))
        power, fit, _ = max(fits, key=lambda tried: tried[2])
        error = power * _USUAL_ERROR
        # Far from epsilon a loss is allowed to be far from the sum; near it, repeating a route would repeat its loss.
        far = Noise(error, 2 * error, np.diag((fit.target - 1) ** 2 * np.minimum(fit.target, 1) + 0.02))
        super().__init__(encoding, rows, fit, [far], {_DECAY: Noise(error / 2, error)}, 0.1, _ROUNDS[1:])

    def margin(self, design: Floats) -> Floats:
        """By how many standard deviations each route is expected to stay within epsilon."""
        mean, deviation = self.predict(design)
        return (1 - mean) / deviation


def _fit_power(
    encoding: Encoding, rows: Levels, losses: Floats, hint: Hint, power: int
) -> tuple[int, SparseFit, float]:
    """A fit of `losses ** power`, scored by predicting each loss from the others."""
    design, target = encoding.design(rows), losses**power
    # Until a large loss has been seen, allowing for one would make every untried value look reckless.
    active = min(0.5, 6 / len(encoding.features)) * _ACTIVE_SHARES * (np.abs(_MEANS[1:]) <= max(1, target.max()))
    prior = Mixture(_MEANS, _SPREADS, np.r_[1 - active.sum(), active], encoding.family, hint)
    fit = SparseFit(design, target, np.full(len(target), 1e-5), 100.0, prior)
    noise = Noise(power * _USUAL_ERROR, 2 * power * _USUAL_ERROR, np.diag(target**2 + 0.01))
    fit.refine([noise], _ROUNDS[0])
    white = whitener(fit.covariance([noise]))
    precision = np.einsum("ij,ij->j", white, white)
    misses = (white.T @ (white @ (target - design @ fit.site_mean))) ** 2 / precision
    # Student's t, as a density of the loss itself so that the powers compare.
    scores = np.log(precision) / 2 - 2 * np.log1p(misses / 3) + np.log(power) + (power - 1) * np.log(losses + 1e-9)
    return power, fit, float(scores[losses > 0.1].sum())
