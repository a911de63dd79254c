"""The model of log time: sparse effects of single values, plus a Gaussian process for what active knobs do together.

The process follows Rasmussen and Williams (2006), chapter 2. Its size, like that of the noise, is learnt.
"""

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.sparse import Noise, Prior, SparseFit, whitener

_DECAY = 3.0  # Of the similarity of two routes that differ in every knob that matters.
_ROUNDS = 10, 6  # Without interactions, then with them.
_USUAL_NOISE = 0.006
_USUAL_DISTORTION = 0.03
_LARGE_EFFECT = 0.05  # Beyond this, a knob counts fully towards the distance between routes.
_MAX_INTERACTING_KNOBS = 32


class _Distances:
    """How far routes are from some known ones. A knob counts by its `relevance`; only the most relevant count."""

    def __init__(self, encoding: Encoding, relevance: Floats, rows: Levels) -> None:
        knobs = np.sort(np.argsort(-relevance, kind="stable")[:_MAX_INTERACTING_KNOBS])
        self._columns = np.flatnonzero(np.isin(encoding.knob, knobs))
        tables = [
            weight * encoding.distances(knob)[:, rows[:, knob]]
            for knob, weight in zip(knobs, relevance[knobs] / relevance[knobs].sum(), strict=True)
        ]
        self._from_baseline = sum(table[0] for table in tables)
        self._steps = np.vstack([table[1:] - table[0] for table in tables])

    def to(self, design: Floats) -> Floats:
        distance: Floats = self._from_baseline + design[:, self._columns] @ self._steps
        return distance


class TimeModel:
    """`noise` is the scatter of one measurement of a good route; `interaction`, of what single effects miss.

    `unexplained` is all scatter beyond `errors`, the standard errors that came with the log times: with few results,
    interaction can pass for noise. `unexplained_near_best` leaves out what only slow routes have. `effects` are the
    features' posterior means.
    """

    def __init__(self, encoding: Encoding, rows: Levels, log_times: Floats, errors: Floats, prior: Prior) -> None:
        self._encoding, self._rows, self._known = encoding, rows, rows
        self.fit = fit = SparseFit(encoding.design(rows), log_times, errors**2, encoding.family, prior)
        jitter = Noise(_USUAL_NOISE, 2 * _USUAL_NOISE, np.eye(len(rows)))
        # Effects add up only roughly, and worst in routes far slower than the best.
        distortion = Noise(_USUAL_DISTORTION, _USUAL_DISTORTION, np.diag((log_times - log_times.min()) ** 2))
        fit.refine([jitter, distortion], _ROUNDS[0])
        size = np.sqrt((prior.mean + fit.mean) ** 2 + fit.gaussian.variance + fit.variance * (1 - fit.membership[:, 0]))
        self._relevance = np.maximum.reduceat(size / (size + _LARGE_EFFECT), encoding.first) + 1e-9
        self._distances = _Distances(encoding, self._relevance, rows)
        start = max(_USUAL_NOISE, float(np.std(fit.target)) * min(0.3, 2 / len(encoding.sizes)))
        interaction = Noise(_USUAL_NOISE, start, np.exp(-_DECAY * self._distances.to(fit.design)))
        noises = [jitter, distortion, interaction]
        fit.refine(noises, _ROUNDS[1])
        self._prior = fit.gaussian
        self._covariance = fit.covariance(noises)
        self._white = whitener(self._covariance)
        self._weights = self._white.T @ (self._white @ (fit.target - fit.design @ fit.site_mean))
        self._loadings = self._loadings_of(fit.design)
        self._shift, self._spread = fit.gaussian_posterior(self._white)
        self.effects: Floats = self._shift + fit.mean
        self._distortion, self._fastest = distortion.variance, log_times.min()
        self._interacting = interaction.variance
        self.interaction = float(np.sqrt(distortion.variance * np.diag(distortion.shape).mean() + self._interacting))
        self.unexplained = float(np.sqrt(self.interaction**2 + jitter.variance))
        self.unexplained_near_best = float(np.sqrt(self._interacting + jitter.variance))
        self.noise = float(np.sqrt(jitter.variance + np.median(errors) ** 2))

    def components(self) -> tuple[Floats, Floats, Floats]:
        """Each effect's posterior as a mixture: per feature and component, the weight, mean and standard deviation."""
        fit = self.fit
        return fit.membership, fit.means + self._shift[:, None], np.sqrt(fit.variances + self._spread[:, None])

    def expect(self, pending: Levels) -> None:
        """Narrow the predictions as if these routes had been measured, so that routes out together differ."""
        count, rows = len(self._rows), np.vstack([self._rows, pending])
        design, self._known = self._encoding.design(rows), rows
        self._distances = _Distances(self._encoding, self._relevance, rows)
        self._loadings = self._loadings_of(design)
        covariance = self._shared(design) + self.noise**2 * np.eye(len(rows))
        covariance[:count, :count] = self._covariance
        self._white = whitener(covariance)

    def predict(self, design: Floats, rival: Levels | None = None) -> tuple[Floats, Floats]:
        """The mean and standard deviation for each route, without the noise of measuring it.

        With `rival`, one of the routes fitted, the deviation is that of the difference from it.
        """
        fit, prior, shared = self.fit, self._prior, self._shared(design)
        mean = prior.predict(design) + design @ fit.site_mean + shared[:, : len(self._weights)] @ self._weights
        own = 1 + self._interacting + design @ (fit.site_variance + prior.variance)
        own += ((design @ prior.factors) ** 2).sum(axis=1)
        if rival is not None:
            place = int((self._rows == rival).all(axis=1).argmax())
            of_rival = self._shared(fit.design[place : place + 1])[0]
            own += of_rival[place] - 2 * shared[:, place]
            shared -= of_rival
        explained = shared @ self._white.T
        return mean, np.sqrt(np.maximum(own - np.einsum("ij,ij->i", explained, explained), 1e-10))

    def deviations(self, count: int, rng: np.random.Generator) -> Floats:
        """Draws of how far all effects together lie from their means (Matheron's rule)."""
        fit, prior = self.fit, self._prior
        draws = rng.standard_normal((count, len(prior.mean))) * np.sqrt(fit.site_variance + prior.variance)
        draws += rng.standard_normal((count, prior.factors.shape[1])) @ prior.factors.T
        results = draws @ self._encoding.design(self._known).T + self.noise * rng.standard_normal(
            (count, len(self._known))
        )
        deviations: Floats = draws - results @ self._white.T @ (self._white @ self._loadings.T)
        return deviations

    def information(self, design: Floats) -> tuple[Floats, Floats]:
        """Per route, the mean log time, and the share of each effect's variance that building it would remove."""
        fit, prior, shared = self.fit, self._prior, self._shared(design)
        mean, deviation = self.predict(design)
        explained, seen = shared @ self._white.T, self._white @ self._loadings.T
        covariance = self._loadings_of(design).T - explained @ seen
        own = fit.site_variance + prior.variance + (prior.factors**2).sum(axis=1)
        variance = np.maximum(own - (seen**2).sum(axis=0), 1e-6 * own)
        scatter = deviation**2 + self.noise**2 + self._distortion * ((mean - self._fastest) ** 2 + deviation**2)
        return mean, covariance**2 / variance / scatter[:, None]

    def _loadings_of(self, design: Floats) -> Floats:
        loadings: Floats = (design * self.fit.site_variance).T + self._prior.loadings(design)
        return loadings

    def _shared(self, design: Floats) -> Floats:
        shared: Floats = 1 + design @ self._loadings + self._interacting * np.exp(-_DECAY * self._distances.to(design))
        return shared
