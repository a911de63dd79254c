"""A quantity as sparse effects of single values, plus a Gaussian process for what the active knobs do together."""

from collections.abc import Sequence

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.sparse import Noise, SparseFit, whitener

_INTERACTING_KNOBS = 24
_ANY_CHANGE = 0.25  # Between numbered values, the distance that does not depend on how far apart they are.


class DistanceKernel:
    """How alike routes are to some known ones. A knob counts by its `relevance`; only the most relevant count."""

    def __init__(self, encoding: Encoding, relevance: Floats, rows: Levels) -> None:
        knobs = np.sort(np.argsort(-relevance, kind="stable")[:_INTERACTING_KNOBS])
        self._columns = np.flatnonzero(np.isin(encoding.knob, knobs))
        tables = [
            weight * encoding.distances(knob, _ANY_CHANGE)[:, rows[:, knob]]
            for knob, weight in zip(knobs, relevance[knobs] / relevance[knobs].sum(), strict=True)
        ]
        self._from_baseline = sum(table[0] for table in tables)
        self._steps = np.vstack([table[1:] - table[0] for table in tables])

    def distance(self, design: Floats) -> Floats:
        distance: Floats = self._from_baseline + design[:, self._columns] @ self._steps
        return distance


class Regression:
    """Completes a `fit` of single effects with interactions, which fade with distance at each of the rates `decays`.

    `large` is the size of effect beyond which a knob counts fully. The first of `noises` is that of a new result.
    """

    def __init__(
        self,
        encoding: Encoding,
        rows: Levels,
        fit: SparseFit,
        noises: Sequence[Noise],
        interactions: dict[float, Noise],
        large: float,
        rounds: Sequence[int],
    ) -> None:
        self.fit, self._encoding, self._rows, self._interactions = fit, encoding, rows, interactions
        for count in rounds:
            size = np.sqrt(fit.mean**2 + fit.variance * (1 - fit.membership[:, 0]))
            self._relevance = np.maximum.reduceat(size / (size + large), encoding.first)
            self._kernel = DistanceKernel(encoding, self._relevance, rows)
            distance = self._kernel.distance(fit.design)
            for decay, part in interactions.items():
                part.shape = np.exp(-decay * distance)
            fit.refine([*noises, *interactions.values()], count)
        self._covariance = fit.covariance([*noises, *interactions.values()])
        self._white = whitener(self._covariance)
        self._weights = self._white.T @ (self._white @ (fit.target - fit.design @ fit.site_mean))
        self._loadings = (fit.design * fit.site_variance).T

    def expect(self, pending: Levels, noise: float) -> None:
        """Narrow the predictions as if these routes had been measured, so that routes out together differ."""
        fit, count = self.fit, len(self._rows)
        rows = np.vstack([self._rows, pending])
        design = self._encoding.design(rows)
        self._kernel = DistanceKernel(self._encoding, self._relevance, rows)
        self._loadings = (design * fit.site_variance).T
        covariance = self._shared(design) + noise**2 * np.eye(len(rows))
        covariance[:count, :count] = self._covariance
        self._white = whitener(covariance)

    def predict(self, design: Floats, rival: Levels | None = None) -> tuple[Floats, Floats]:
        """The mean and standard deviation for each route, without the noise of measuring it.

        With `rival`, one of the routes fitted, the deviation is that of the difference from it.
        """
        fit, shared = self.fit, self._shared(design)
        mean = design @ fit.site_mean + shared[:, : len(self._weights)] @ self._weights
        own = fit.level_variance + design @ fit.site_variance + sum(p.variance for p in self._interactions.values())
        if rival is not None:
            place = int((self._rows == rival).all(axis=1).argmax())
            of_rival = self._shared(fit.design[place : place + 1])[0]
            own += of_rival[place] - 2 * shared[:, place]
            shared -= of_rival
        explained = shared @ self._white.T
        return mean, np.sqrt(np.maximum(own - np.einsum("ij,ij->i", explained, explained), 1e-10))

    def _shared(self, design: Floats) -> Floats:
        total: Floats = self.fit.level_variance + design @ self._loadings
        distance = self._kernel.distance(design)
        for decay, part in self._interactions.items():
            total += part.variance * np.exp(-decay * distance)
        return total
