"""The model of what a build costs: a sparse regression of log seconds, which starts from the caller's hints."""

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.sparse import Noise, Prior, SparseFit, whitener

_SCALE = 3.0  # A value changes a build's time by more than it does the engine's.
_USUAL_NOISE = 0.1
_HINT_ERROR = 0.4
_HINT_TRUST = 0.9
_MIN_RANGE = 0.5  # In log seconds. Builds that differ by less are taken to cost the same.
_ROUNDS = 14


def cost_effects(encoding: Encoding, rows: Levels, seconds: Floats, hinted: Floats) -> Floats:
    """What each feature adds to a build's log seconds. `hinted` is what the caller expects of that, or 0."""
    logs = np.log(seconds)
    if len(logs) < 2 or (np.ptp(logs) < _MIN_RANGE and not hinted.any()):
        return hinted
    design, prior = encoding.design(rows), Prior.unknown(len(hinted))
    prior.mean, prior.trust = hinted / _SCALE, _HINT_TRUST * (hinted != 0)
    prior.variance = (_HINT_ERROR * prior.mean) ** 2
    fit = SparseFit(design, (logs - logs[0]) / _SCALE, np.zeros(len(logs)), encoding.family, prior)
    noises = [Noise(_USUAL_NOISE / _SCALE, _USUAL_NOISE / _SCALE, np.eye(len(logs)))]
    fit.refine(noises, _ROUNDS)
    return _SCALE * (fit.gaussian_posterior(whitener(fit.covariance(noises)))[0] + fit.mean)
