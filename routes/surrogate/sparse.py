"""Bayesian regression that learns how many features matter, and how much.

An effect is a sparse part plus a small dense one, as in the sparse linear mixed model of Zhou, Carbonetto and Stephens
(2013). The sparse part's prior is a mixture of a spike at zero and Gaussians on a grid of sizes, as in adaptive
shrinkage (Stephens 2017). The mixture's weights, the dense part's size and the noise are all fitted to the results.

The posterior comes from expectation propagation (Minka 2001), which stands one Gaussian, a *site*, in for each mixture.
It needs no random numbers and no earlier state, so a resumed search gets the same fit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from routes.surrogate.encoding import Floats, Levels

_SIZES = np.array([0.004, 0.015, 0.05, 0.15, 0.5])
MEANS = 0.7 * np.r_[0, -_SIZES, _SIZES]
SPREADS = np.r_[0.0001, 0.8 * _SIZES, 0.8 * _SIZES]
# Where learning starts. Defaults were chosen with care, so large gains are the rarest.
_START_WEIGHTS = np.array([0.16, 0.14, 0.11, 0.04, 0.005, 0.16, 0.14, 0.11, 0.09, 0.045])
_SETTLING_ROUNDS = 4  # Until the effects are roughly right, what they miss is not noise.
_DAMPING = 0.4
_MAX_VARIANCE_KEPT = 0.5
_PRIOR_FEATURES = 80.0  # The starting weights count as this many features,
_FAMILY_PRIOR_FEATURES = 15.0  # and the overall weights as this many within one family.
_USUAL_DENSE = 0.004
_DENSE_PRIOR_RESULTS = 2.0  # The dense part's usual size counts as this many results,
_PRIOR_RESULTS = 1.0  # and a noise's as this many.


@dataclass
class Prior:
    """What is known of each effect beforehand: a Gaussian, to which the sparse part is added.

    Its covariance is `variance` on the diagonal plus `factors @ factors.T`. `trust` is the chance that there is nothing
    to add, so a trusted feature with no mean and no variance is inert.
    """

    mean: Floats
    variance: Floats
    trust: Floats
    factors: Floats
    curvature: Callable[[Floats], Floats] | None = None  # What routes are known to have beyond a sum of effects.
    odds: Floats | None = None  # How many times as likely as usual each feature is to have a sparse part.

    @classmethod
    def unknown(cls, features: int) -> "Prior":
        return cls(np.zeros(features), np.zeros(features), np.zeros(features), np.zeros((features, 0)))

    def predict(self, design: Floats) -> Floats:
        return design @ self.mean + (self.curvature(design) if self.curvature else 0)

    def loadings(self, design: Floats) -> Floats:
        """The covariance of each effect with each route's sum of effects."""
        loadings: Floats = (design * self.variance).T + self.factors @ (design @ self.factors).T
        return loadings


class Noise:
    """A part of what the features leave unexplained: a covariance of known shape, and a size that is learnt."""

    def __init__(self, usual: float, start: float, shape: Floats) -> None:
        self.usual, self.variance, self.shape = usual, start**2, shape


def whitener(covariance: Floats) -> Floats:
    """The inverse of the Cholesky factor."""
    factor, failed = lapack.dpotrf(covariance, lower=True)
    if failed:  # Rounding alone can do this, where variances differ by many orders of magnitude.
        return whitener(covariance + np.diag(1e-6 * np.diag(covariance)))
    inverse: Floats = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return inverse


class SparseFit:
    """Effects of the columns of `design` on `target`, beside a constant whose prior variance is 1.

    `errors` are the results' known variances. `mean`, `variance` and `membership` (the chance of each component of the
    mixture) describe the sparse part of each effect. Features of one `family` share their weights.
    """

    def __init__(self, design: Floats, target: Floats, errors: Floats, family: Levels, prior: Prior) -> None:
        self.design, self.target, self.trust = design, target - prior.predict(design), prior.trust
        self._prior, self._family, self._rounds = prior, family, 0
        self._dense = np.full(len(family), _USUAL_DENSE**2)
        self._known = 1 + np.diag(errors + 1e-8) + design @ prior.loadings(design)
        self._cells = (family[:, None] * len(MEANS) + np.arange(len(MEANS))).ravel()
        active = min(0.8, 3 / np.sqrt(len(family)))
        self._start = np.r_[1 - active, active * _START_WEIGHTS]
        self._weights = np.tile(self._start, (len(family), 1))
        self._update_posterior(np.zeros(len(family)), np.full(len(family), 1e6))
        self.site_mean, self.site_variance = self.mean, self.variance

    @property
    def gaussian(self) -> Prior:
        """The prior of all that is not sparse, with the dense part as it has been learnt."""
        return replace(self._prior, variance=self._prior.variance + self._dense * (1 - self.trust))

    def covariance(self, noises: Sequence[Noise]) -> Floats:
        total: Floats = (
            self.design * (self.site_variance + self._dense * (1 - self.trust))
        ) @ self.design.T + self._known
        for noise in noises:
            total += noise.variance * noise.shape
        return total

    def gaussian_posterior(self, white: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of the part of each effect that is not sparse. `white` whitens the covariance."""
        prior = self.gaussian
        seen = prior.loadings(self.design) @ white.T
        mean = prior.mean + seen @ (white @ (self.target - self.design @ self.site_mean))
        return mean, np.maximum(prior.variance + (prior.factors**2).sum(axis=1) - (seen**2).sum(axis=1), 0)

    def refine(self, noises: Sequence[Noise], rounds: int) -> None:
        """Improve the effects and the weights, and the sizes of `noises` in place."""
        for _ in range(rounds):
            white = whitener(self.covariance(noises))
            weights = white.T @ (white @ (self.target - self.design @ self.site_mean))
            seen = white @ self.design
            precision = np.einsum("ij,ij->j", seen, seen) + 1e-6
            # The cavity is what the results say of an effect, given the others' priors but not its own.
            scores = weights @ self.design
            cavity_mean = self.site_mean + scores / precision
            cavity_variance = np.maximum(1 / precision - self.site_variance, 1e-6 * self.site_variance)
            self._update_posterior(cavity_mean, cavity_variance)
            self._update_sites(cavity_mean, cavity_variance)
            self._update_weights()
            self._rounds += 1
            if self._rounds > _SETTLING_ROUNDS:
                _update_noises(noises, white.T @ white, weights)
                self._update_dense(scores, precision)

    def _update_posterior(self, cavity_mean: Floats, cavity_variance: Floats) -> None:
        total = cavity_variance[:, None] + SPREADS**2
        gap = cavity_mean[:, None] - MEANS
        misfit = gap * gap / total
        likelihood = np.exp(-0.5 * (misfit - misfit.min(axis=1, keepdims=True))) / np.sqrt(total) + 1e-200
        odds = self._hinted_weights() * likelihood
        self.bayes_factor: Floats = odds.sum(axis=1) / likelihood[:, 0]  # Against a feature that is known to be inert.
        untrusted = (1 - self.trust) * self.bayes_factor
        untrusted /= untrusted + self.trust
        self._counts = odds * (untrusted / odds.sum(axis=1))[:, None]
        self.membership: Floats = self._counts.copy()
        self.membership[:, 0] += 1 - untrusted
        pull = SPREADS**2 / total
        self.means: Floats = MEANS + pull * gap
        self.variances: Floats = pull * cavity_variance[:, None]
        self.mean: Floats = np.einsum("ij,ij->i", self.membership, self.means)
        scatter = self.variances + (self.means - self.mean[:, None]) ** 2
        self.variance: Floats = np.einsum("ij,ij->i", self.membership, scatter)

    def _hinted_weights(self) -> Floats:
        if self._prior.odds is None:
            return self._weights
        weights = self._weights.copy()
        weights[:, 1:] *= self._prior.odds[:, None]
        hinted: Floats = weights / weights.sum(axis=1, keepdims=True)
        return hinted

    def _update_sites(self, cavity_mean: Floats, cavity_variance: Floats) -> None:
        # A two-humped posterior can be wider than any site could make it; its mean is still matched.
        kept = np.minimum(self.variance / cavity_variance, _MAX_VARIANCE_KEPT)
        variance = self.site_variance ** (1 - _DAMPING) * (cavity_variance * kept / (1 - kept)) ** _DAMPING
        mean = self.mean + (self.mean - cavity_mean) * variance / cavity_variance
        # All sites move at once, and each would explain a surprising result alone. Long steps make the fit diverge.
        reach = np.sqrt(self.site_variance)
        self.site_mean = self.site_mean + np.clip(_DAMPING * (mean - self.site_mean), -reach, reach)
        self.site_variance = variance

    def _update_dense(self, scores: Floats, precision: Floats) -> None:
        variance = self._dense * (1 - self.trust)
        explained = np.bincount(self._family, self._dense * variance * scores**2)
        freedom = np.bincount(self._family, variance * precision)
        overall = (explained.sum() + _DENSE_PRIOR_RESULTS * _USUAL_DENSE**2) / (freedom.sum() + _DENSE_PRIOR_RESULTS)
        learnt = (explained + _DENSE_PRIOR_RESULTS * overall) / (freedom + _DENSE_PRIOR_RESULTS)
        self._dense = learnt[self._family]

    def _update_weights(self) -> None:
        counts = np.bincount(self._cells, self._counts.ravel()).reshape(-1, len(MEANS))
        overall = counts.sum(axis=0) + _PRIOR_FEATURES * self._start
        others = (counts + _FAMILY_PRIOR_FEATURES * overall / overall.sum())[self._family] - self._counts
        self._weights = np.maximum(others / others.sum(axis=1, keepdims=True), 1e-9)


def _update_noises(noises: Sequence[Noise], inverse: Floats, weights: Floats) -> None:
    """Half a step of MacKay's (1992) fixed point for the variances that make the results likeliest."""
    for noise in noises:
        explained = noise.variance**2 * (weights @ noise.shape @ weights)
        freedom = noise.variance * np.vdot(inverse, noise.shape)
        learnt = (explained + _PRIOR_RESULTS * noise.usual**2) / (freedom + _PRIOR_RESULTS)
        noise.variance = float(np.sqrt(noise.variance * learnt))
