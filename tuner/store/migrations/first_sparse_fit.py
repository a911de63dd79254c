"""The first release's estimate of effects that were only tested in groups. It must never change.

It is a Bayesian regression in which most values do nothing, solved by expectation propagation.
`routes/surrogate/sparse.py` explains the method, and holds today's form of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from routes.route import Route
from tuner.backends.families import PRECISION

Floats = NDArray[np.float64]
Setting = tuple[str, str]

# The prior of an effect on log time: nothing, four sizes of gain and four of harm.
_MEANS = np.array([0, -0.015, -0.05, -0.15, -0.5, 0.015, 0.05, 0.15, 0.5])
_SPREADS = np.array([0.0003, 0.01, 0.025, 0.07, 0.3, 0.01, 0.025, 0.07, 0.3])
_ACTIVE_SHARES = np.array([0.14, 0.16, 0.06, 0.01, 0.19, 0.19, 0.17, 0.08])
_SHARES_OF_PRECISION = np.array([0.04, 0.25, 0.45, 0.13, 0.01, 0.06, 0.04, 0.015, 0.005])
_PRECISION_TRUST = 0.7
_GLOBAL_PRIOR_FEATURES = 40.0
_FAMILY_PRIOR_FEATURES = 8.0

_USUAL_NOISE = 0.012
_USUAL_DISTORTION = 0.03
_USUAL_INTERACTION = 0.008
_NOISE_PRIOR_RESULTS = 2.0
_DECAYS = (1.0, 3.0, 10.0)
_LARGE_EFFECT = 0.2
_INTERACTING_KNOBS = 24

_ROUNDS_ALONE = 20
_ROUNDS_WITH_INTERACTIONS = (8, 8)
_SETTLING_ROUNDS = 6
_STEP = 0.3
_MAX_KEPT = 0.6


@dataclass
class _Noise:
    """A part of what the effects leave unexplained: a covariance of known shape, and a size that is learnt."""

    usual: float
    variance: float
    shape: Floats


def sparse_slopes(times: Mapping[Route, float]) -> dict[Setting, float]:
    """Each changed value's effect on log time."""
    values: dict[str, dict[str, None]] = {}
    for route in times:
        for name, value in route.changes.items():
            values.setdefault(name, {})[value] = None
    features = [(name, value) for name in values for value in values[name]]
    design = np.zeros((len(times), len(features)))
    for row, route in enumerate(times):
        design[row, [features.index(setting) for setting in route.changes.items()]] = 1
    log_times = np.log(list(times.values()))
    log_times -= log_times[0]

    active = min(0.7, 1.5 / np.sqrt(len(features)))
    fit = _Fit(design, log_times, features, np.r_[1 - active, active * _ACTIVE_SHARES])
    jitter = _Noise(_USUAL_NOISE, (2 * _USUAL_NOISE) ** 2, np.eye(len(times)))
    distortion = _Noise(_USUAL_DISTORTION, _USUAL_DISTORTION**2, np.diag((log_times - log_times.min()) ** 2))
    fit.refine([jitter, distortion], _ROUNDS_ALONE)

    start = max(_USUAL_INTERACTION**2, float(0.05 * active * np.var(log_times)))
    interactions = {decay: _Noise(_USUAL_INTERACTION, start, np.zeros(())) for decay in _DECAYS}
    for rounds in _ROUNDS_WITH_INTERACTIONS:
        distances = _distances(list(times), features, fit)
        for decay, interaction in interactions.items():
            interaction.shape = np.exp(-decay * distances)
        fit.refine([jitter, distortion, *interactions.values()], rounds)
    return dict(zip(features, fit.mean.tolist(), strict=True))


def _distances(routes: Sequence[Route], features: Sequence[Setting], fit: "_Fit") -> Floats:
    """Between each two routes: the share of the knobs that matter in which they differ."""
    sizes = np.sqrt(fit.mean**2 + fit.variance * (1 - fit.membership[:, 0]))
    relevance: dict[str, float] = {}
    for (name, _), size in zip(features, sizes, strict=True):
        relevance[name] = max(relevance.get(name, 0.0), size / (size + _LARGE_EFFECT))
    chosen = sorted(relevance, key=lambda name: -relevance[name])[:_INTERACTING_KNOBS]
    total = sum(relevance[name] for name in chosen)
    distances = np.zeros((len(routes), len(routes)))
    for name in chosen:
        held = np.array([route.changes.get(name, "") for route in routes])
        distances += relevance[name] / total * (held[:, None] != held)
    return distances


class _Fit:
    """The effects of the design's columns on the target."""

    def __init__(self, design: Floats, target: Floats, features: Sequence[Setting], usual_shares: Floats) -> None:
        self._design = design
        self._target = target
        self._usual_shares = usual_shares
        self._shares = np.tile(usual_shares, (len(features), 1))
        self._family = np.unique([name.partition(":")[0] for name, _ in features], return_inverse=True)[1]
        self._trust = _PRECISION_TRUST * np.array([name.startswith(PRECISION) for name, _ in features])
        self._rounds = 0
        self._update_posterior(np.zeros(len(features)), np.full(len(features), 1e6 * _SPREADS.max() ** 2))
        self._site_mean = self.mean
        self._site_variance = self.variance

    def refine(self, noises: Sequence[_Noise], rounds: int) -> None:
        """Improve the effects, and the sizes of the noises in place."""
        design = self._design
        for _ in range(rounds):
            covariance = (design * self._site_variance) @ design.T + 1 + 1e-6 * np.eye(len(design))
            for noise in noises:
                covariance += noise.variance * noise.shape
            inverse = np.linalg.inv(covariance).astype(np.float64, copy=False)
            weights = inverse @ (self._target - design @ self._site_mean)
            evidence = np.sum(design * (inverse @ design), axis=0) + 1e-6 / _SPREADS.max() ** 2
            # What the results alone say of each effect, given the others' priors.
            said_mean = self._site_mean + weights @ design / evidence
            said_variance = np.maximum(1 / evidence - self._site_variance, 1e-6 * self._site_variance)
            self._update_posterior(said_mean, said_variance)
            self._update_sites(said_mean, said_variance)
            self._update_shares()
            self._rounds += 1
            if self._rounds > _SETTLING_ROUNDS:
                for noise in noises:
                    _learn_size(noise, inverse, weights)

    def _update_posterior(self, said_mean: Floats, said_variance: Floats) -> None:
        shares = self._shares + self._trust[:, None] * (_SHARES_OF_PRECISION - self._shares)
        total = said_variance[:, None] + _SPREADS**2
        gap = said_mean[:, None] - _MEANS
        misfit = gap * gap / total
        odds = shares * np.exp(-0.5 * (misfit - misfit.min(axis=1, keepdims=True))) / np.sqrt(total)
        pull = _SPREADS**2 / total
        means = _MEANS + pull * gap
        self.membership: Floats = odds / odds.sum(axis=1, keepdims=True)
        self.mean: Floats = np.sum(self.membership * means, axis=1)
        scatter = pull * said_variance[:, None] + (means - self.mean[:, None]) ** 2
        self.variance: Floats = np.sum(self.membership * scatter, axis=1)

    def _update_sites(self, said_mean: Floats, said_variance: Floats) -> None:
        kept = np.minimum(self.variance / said_variance, _MAX_KEPT)
        variance = self._site_variance ** (1 - _STEP) * (said_variance * kept / (1 - kept)) ** _STEP
        mean = self.mean + (self.mean - said_mean) * variance / said_variance
        reach = np.sqrt(self._site_variance)
        self._site_mean = self._site_mean + np.clip(_STEP * (mean - self._site_mean), -reach, reach)
        self._site_variance = variance

    def _update_shares(self) -> None:
        counts = np.zeros((self._family.max() + 1, len(_MEANS)))
        np.add.at(counts, self._family, self.membership)
        overall = counts.sum(axis=0) + _GLOBAL_PRIOR_FEATURES * self._usual_shares
        others = (counts + _FAMILY_PRIOR_FEATURES * overall / overall.sum())[self._family] - self.membership
        self._shares = np.maximum(others / others.sum(axis=1, keepdims=True), 1e-9)


def _learn_size(noise: _Noise, inverse: Floats, weights: Floats) -> None:
    explained = noise.variance**2 * (weights @ noise.shape @ weights)
    freedom = noise.variance * np.vdot(inverse, noise.shape)
    learnt = (explained + _NOISE_PRIOR_RESULTS * noise.usual**2) / (freedom + _NOISE_PRIOR_RESULTS)
    noise.variance = float(np.sqrt(noise.variance * learnt))
