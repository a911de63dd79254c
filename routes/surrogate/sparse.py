"""Bayesian regression in which most features do nothing, solved by expectation propagation.

Each effect's prior is a mixture of Gaussians: a spike at zero, and slabs of several sizes. Expectation propagation
stands one Gaussian (a *site*) in for each mixture, and adjusts it until it gives the posterior mean and variance that
the mixture would. It needs no random numbers and no earlier state, so a resumed search gets the same fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from routes.surrogate.encoding import Floats, Levels

_SETTLING_ROUNDS = 6  # Until the effects are roughly right, what they miss is not noise.
_STEP = 0.3
_MAX_KEPT = 0.6
_GLOBAL_PRIOR_FEATURES = 40.0  # The prior shares count as this many features when the true shares are learnt,
_FAMILY_PRIOR_FEATURES = 8.0  # and the learnt shares as this many within one family of knobs.
_NOISE_PRIOR_RESULTS = 2.0


@dataclass(frozen=True)
class Hint:
    """Outside knowledge: per feature, the chance of each component of the mixture, and how far to trust that."""

    membership: Floats
    trust: Floats


@dataclass(frozen=True)
class Mixture:
    """The prior of an effect. The components' true `shares` are learnt, overall and for each family of features."""

    means: Floats
    spreads: Floats
    shares: Floats
    family: Levels
    hint: Hint


class Noise:
    """A part of what the features leave unexplained: a covariance of known shape, and a size that is learnt."""

    def __init__(self, usual: float, start: float, shape: Floats | None = None) -> None:
        self.usual, self.variance = usual, start**2
        self.shape = np.zeros(()) if shape is None else shape


def whitener(covariance: Floats) -> Floats:
    """The inverse of the Cholesky factor."""
    factor, failed = lapack.dpotrf(covariance, lower=True)
    if failed:  # Rounding alone can do this, where variances differ by many orders of magnitude.
        return whitener(covariance + np.diag(1e-6 * np.diag(covariance)))
    inverse: Floats = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return inverse


class SparseFit:
    """Effects of the columns of `design` on `target`, beside a constant whose prior variance is `level_variance`."""

    def __init__(self, design: Floats, target: Floats, errors: Floats, level_variance: float, prior: Mixture) -> None:
        self.design, self.target, self.level_variance, self._prior = design, target, level_variance, prior
        self._rounds = 0
        self._known = level_variance + np.diag(errors)
        self._cells = (prior.family[:, None] * len(prior.shares) + np.arange(len(prior.shares))).ravel()
        self._shares = np.tile(prior.shares, (design.shape[1], 1))
        self._update_posterior(np.zeros(design.shape[1]), np.full(design.shape[1], 1e6 * prior.spreads.max() ** 2))
        self.site_mean, self.site_variance = self.mean, self.variance

    def covariance(self, noises: Sequence[Noise]) -> Floats:
        total: Floats = (self.design * self.site_variance) @ self.design.T + self._known
        for noise in noises:
            total += noise.variance * noise.shape
        return total

    def refine(self, noises: Sequence[Noise], rounds: int) -> None:
        """Improve the effects, and the sizes of `noises` in place."""
        for _ in range(rounds):
            white = whitener(self.covariance(noises))
            inverse = white.T @ white
            weights = inverse @ (self.target - self.design @ self.site_mean)
            seen = white @ self.design
            evidence = np.einsum("ij,ij->j", seen, seen) + 1e-6 / self._prior.spreads.max() ** 2
            # What the results alone say of each effect, given the others' priors.
            cavity_mean = self.site_mean + weights @ self.design / evidence
            cavity_variance = np.maximum(1 / evidence - self.site_variance, 1e-6 * self.site_variance)
            self._update_posterior(cavity_mean, cavity_variance)
            self._update_sites(cavity_mean, cavity_variance)
            self._update_shares()
            self._rounds += 1
            for noise in noises if self._rounds > _SETTLING_ROUNDS else ():
                explained = noise.variance**2 * (weights @ noise.shape @ weights)
                freedom = noise.variance * np.vdot(inverse, noise.shape)
                learnt = (explained + _NOISE_PRIOR_RESULTS * noise.usual**2) / (freedom + _NOISE_PRIOR_RESULTS)
                noise.variance = float(np.sqrt(noise.variance * learnt))

    def _update_posterior(self, cavity_mean: Floats, cavity_variance: Floats) -> None:
        prior = self._prior
        shares = self._shares + prior.hint.trust[:, None] * (prior.hint.membership - self._shares)
        total = cavity_variance[:, None] + prior.spreads**2
        gap = cavity_mean[:, None] - prior.means
        fit = gap * gap / total
        odds = shares * np.exp(-0.5 * (fit - fit.min(axis=1, keepdims=True))) / np.sqrt(total)
        pull = prior.spreads**2 / total
        self.membership: Floats = odds / odds.sum(axis=1, keepdims=True)
        self.means: Floats = prior.means + pull * gap
        self.variances: Floats = pull * cavity_variance[:, None]
        self.mean: Floats = np.einsum("ij,ij->i", self.membership, self.means)
        scatter = self.variances + (self.means - self.mean[:, None]) ** 2
        self.variance: Floats = np.einsum("ij,ij->i", self.membership, scatter)

    def _update_sites(self, cavity_mean: Floats, cavity_variance: Floats) -> None:
        # A two-humped posterior can be wider than any site could make it; its mean is still matched.
        kept = np.minimum(self.variance / cavity_variance, _MAX_KEPT)
        variance = self.site_variance ** (1 - _STEP) * (cavity_variance * kept / (1 - kept)) ** _STEP
        mean = self.mean + (self.mean - cavity_mean) * variance / cavity_variance
        # All sites move at once, and each would explain a surprising result alone. Long steps make the fit diverge.
        reach = np.sqrt(self.site_variance)
        self.site_mean = self.site_mean + np.clip(_STEP * (mean - self.site_mean), -reach, reach)
        self.site_variance = variance

    def _update_shares(self) -> None:
        counts = np.bincount(self._cells, self.membership.ravel()).reshape(-1, self.membership.shape[1])
        overall = counts.sum(axis=0) + _GLOBAL_PRIOR_FEATURES * self._prior.shares
        others = (counts + _FAMILY_PRIOR_FEATURES * overall / overall.sum())[self._prior.family] - self.membership
        self._shares = np.maximum(others / others.sum(axis=1, keepdims=True), 1e-9)
