"""The model of log time."""

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.regression import Regression
from routes.surrogate.sparse import Hint, Mixture, Noise, SparseFit

# Nothing, four sizes of gain and four of harm. Defaults were chosen with care, so large gains are the rarest.
_MEANS = np.array([0, -0.015, -0.05, -0.15, -0.5, 0.015, 0.05, 0.15, 0.5])
_SPREADS = np.array([0.0003, 0.01, 0.025, 0.07, 0.3, 0.01, 0.025, 0.07, 0.3])
_ACTIVE_SHARES = np.array([0.14, 0.16, 0.06, 0.01, 0.19, 0.19, 0.17, 0.08])
OF_PRECISION = np.array([0.04, 0.25, 0.45, 0.13, 0.01, 0.06, 0.04, 0.015, 0.005])
COMPONENTS = len(_MEANS)
_DECAYS = (1.0, 3.0, 10.0)
_ROUNDS = (20, 8, 8)
_USUAL_NOISE = 0.012
_USUAL_INTERACTION = 0.008
_USUAL_DISTORTION = 0.03
_LARGE = 0.2


class TimeModel(Regression):
    """`noise` is the scatter of one measurement of a good route; `interaction`, of what single effects miss."""

    def __init__(self, encoding: Encoding, rows: Levels, log_times: Floats, errors: Floats, hint: Hint) -> None:
        active = min(0.7, 1.5 / np.sqrt(len(encoding.features)))
        prior = Mixture(_MEANS, _SPREADS, np.r_[1 - active, active * _ACTIVE_SHARES], encoding.family, hint)
        fit = SparseFit(encoding.design(rows), log_times, errors**2 + 1e-6, 1.0, prior)
        usual = _USUAL_NOISE / 2 if errors.any() else _USUAL_NOISE
        jitter = Noise(usual, 2 * usual, np.eye(len(rows)))
        # Effects add up only roughly, and worst in routes far slower than the best.
        distortion = Noise(_USUAL_DISTORTION, _USUAL_DISTORTION, np.diag((log_times - log_times.min()) ** 2))
        fit.refine([jitter, distortion], _ROUNDS[0])
        start = max(_USUAL_INTERACTION, float(np.sqrt(0.05 * active * np.var(log_times))))
        interactions = {decay: Noise(_USUAL_INTERACTION, start) for decay in _DECAYS}
        super().__init__(encoding, rows, fit, [jitter, distortion], interactions, _LARGE, _ROUNDS[1:])
        distorted = distortion.variance * np.diag(distortion.shape).mean()
        self.interaction = float(np.sqrt(distorted + sum(part.variance for part in interactions.values())))
        self.noise = float(np.sqrt(jitter.variance + np.median(errors) ** 2))
