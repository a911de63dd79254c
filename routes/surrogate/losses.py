"""Accuracy loss as a sum of what each value costs. Some losses add up as they are, others as their squares."""

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.sparse import Mixture, Noise, SparseFit, whitener

RUINOUS = 50.0  # Beyond this many epsilons a loss says only that the route is broken.
_MEANS = np.array([0, 0.03, 0.1, 0.3, 1, 3, 15, 150, -0.3, -3])
_SPREADS = np.array([0.001, 0.02, 0.05, 0.15, 0.5, 2, 10, 200, 0.3, 5])
_ACTIVE_SHARES = np.array([0.22, 0.24, 0.22, 0.15, 0.08, 0.04, 0.01, 0.03, 0.01])
COMPONENTS = len(_MEANS)
_ROUNDS = 14
_USUAL_ERROR = 0.06


class LossModel:
    def __init__(
        self, encoding: Encoding, rows: Levels, losses: Floats, hints: Floats, trust: Floats, power: int
    ) -> None:
        active = min(0.5, 6 / len(encoding.features))
        prior = Mixture(_MEANS, _SPREADS, np.r_[1 - active, active * _ACTIVE_SHARES], encoding.family, hints, trust)
        target = losses**power
        self.fit = SparseFit(encoding.design(rows), target, 100 + 1e-6 * np.eye(len(rows)), prior)
        noise = Noise(np.diag(target**2 + 0.01), power * _USUAL_ERROR, (2 * power * _USUAL_ERROR) ** 2)
        self.fit.refine([noise], _ROUNDS)
        self._error = noise.variance
        white = whitener(self.fit.covariance([noise]))
        residual = white @ (target - self.fit.design @ self.fit.site_mean)
        self._loadings = white @ (self.fit.design * self.fit.site_variance)
        self._offset = 100 * white.sum(axis=1)
        self._effects = self.fit.site_mean + residual @ self._loadings
        self._intercept = residual @ self._offset
        # Each loss predicted from all the others, scored as a density of the loss itself so that powers compare.
        precision = np.einsum("ij,ij->j", white, white)
        scores = np.log(precision) / 2 - 2 * np.log1p((white.T @ residual) ** 2 / precision / 3)
        self.score = float((scores + np.log(power) + (power - 1) * np.log(losses + 1e-9))[losses > 0.1].sum())

    def margin(self, design: Floats) -> Floats:
        """By how many standard deviations each route is expected to stay within epsilon."""
        explained = design @ self._loadings.T + self._offset
        doubt = 100 + design @ self.fit.site_variance - np.einsum("ij,ij->i", explained, explained)
        margin: Floats = (1 - self._intercept - design @ self._effects) / np.sqrt(np.maximum(doubt, 0) + self._error)
        return margin
