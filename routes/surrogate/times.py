"""Log time as sparse effects of single values, plus a Gaussian process for what the active knobs do together."""

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.sparse import Mixture, Noise, SparseFit, whitener

# Nothing, four sizes of gain and four of harm. Defaults were chosen with care, so large gains are the rarest.
_MEANS = np.array([0, -0.015, -0.05, -0.15, -0.5, 0.015, 0.05, 0.15, 0.5])
_SPREADS = np.array([0.0003, 0.01, 0.025, 0.07, 0.3, 0.01, 0.025, 0.07, 0.3])
_ACTIVE_SHARES = np.array([0.14, 0.16, 0.06, 0.01, 0.19, 0.19, 0.17, 0.08])
COMPONENTS = len(_MEANS)
_INTERACTING_KNOBS = 24
_REACHES = (1.0, 4.0)
_ROUNDS = (10, 6, 6)
_USUAL_NOISE = 0.012
_USUAL_INTERACTION = 0.01


class TimeModel:
    """`pending` routes narrow the predictions as if they had been timed, so that a batch spreads out."""

    def __init__(
        self,
        encoding: Encoding,
        rows: Levels,
        times: Floats,
        stderrs: Floats,
        hints: Floats,
        trust: Floats,
        pending: Levels,
    ) -> None:
        self._encoding = encoding
        logs = np.log(times)
        self._centre = float(logs[0])
        active = min(0.7, 1.5 / np.sqrt(len(encoding.features)))
        prior = Mixture(_MEANS, _SPREADS, np.r_[1 - active, active * _ACTIVE_SHARES], encoding.family, hints, trust)
        measured = np.minimum(stderrs / times, 1.0) ** 2
        self.fit = SparseFit(encoding.design(rows), logs - self._centre, 1 + np.diag(measured + 1e-6), prior)
        usual = _USUAL_NOISE / 2 if measured.any() else _USUAL_NOISE
        jitter = Noise(np.eye(len(rows)), usual, (2 * usual) ** 2)
        self.fit.refine([jitter], _ROUNDS[0])
        start = max(_USUAL_INTERACTION**2, 0.05 * float(np.var(logs)) * active)
        self._joint = [Noise(np.eye(0), _USUAL_INTERACTION, start) for _ in _REACHES]
        for rounds in _ROUNDS[1:]:
            self._weigh_knobs(rows)
            for noise, shape in zip(self._joint, self._likeness(self.fit.design), strict=True):
                noise.shape = shape
            self.fit.refine([jitter, *self._joint], rounds)
        self.noise = float(np.sqrt(jitter.variance + np.median(measured)))
        covariance = self.fit.covariance([jitter, *self._joint])
        white = whitener(covariance)
        self._weights = white.T @ (white @ (self.fit.target - self.fit.design @ self.fit.site_mean))
        self._seen = encoding.design(np.vstack([rows, pending]))
        self._spread = (self._seen * self.fit.site_variance).T
        if len(pending):
            self._weigh_knobs(np.vstack([rows, pending]), again=False)
            noise_levels = np.r_[measured + jitter.variance, np.full(len(pending), self.noise**2)] + 1e-6
            white = whitener(self._covariance_with_seen(self._seen) + np.diag(noise_levels))
        self._white = white

    def predict(self, design: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation of each route's true log time."""
        shared = self._covariance_with_seen(design)
        mean = self._centre + design @ self.fit.site_mean + shared[:, : len(self._weights)] @ self._weights
        explained = shared @ self._white.T
        own = 1 + design @ self.fit.site_variance + sum(noise.variance for noise in self._joint)
        return mean, np.sqrt(np.maximum(own - np.einsum("ij,ij->i", explained, explained), 1e-10))

    def _covariance_with_seen(self, design: Floats) -> Floats:
        total: Floats = 1 + design @ self._spread
        for noise, shape in zip(self._joint, self._likeness(design), strict=True):
            total += noise.variance * shape
        return total

    def _likeness(self, design: Floats) -> list[Floats]:
        distance = self._from_baseline + design[:, self._columns] @ self._steps
        return [np.exp(-reach * distance) for reach in _REACHES]

    def _weigh_knobs(self, rows: Levels, again: bool = True) -> None:
        """Tabulate distances to `rows`, in which a knob counts by how much it seems to matter alone."""
        encoding = self._encoding
        if again:
            size = np.sqrt(self.fit.mean**2 + self.fit.variance * (1 - self.fit.membership[:, 0]))
            self._relevance = np.maximum.reduceat(size / (size + 0.1), encoding.first)
        knobs = np.sort(np.argsort(-self._relevance, kind="stable")[:_INTERACTING_KNOBS])
        weights = self._relevance[knobs] / self._relevance[knobs].sum()
        self._columns = np.flatnonzero(np.isin(encoding.knob, knobs))
        tables = []
        for knob, weight in zip(knobs, weights, strict=True):
            apart = weight * np.not_equal.outer(np.arange(encoding.sizes[knob]), rows[:, knob])
            if (places := encoding.places[knob]) is not None:
                apart = 0.4 * apart + weight * np.abs(places[:, None] - places[rows[:, knob]])
            tables.append(apart)
        self._from_baseline = sum(table[0] for table in tables)
        self._steps = np.vstack([table[1:] - table[0] for table in tables])
