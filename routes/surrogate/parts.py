"""What the times of a model's parts say of each value, so that a gain in one part is not hidden by a loss in another.

Each part's log time has a sparse regression of its own. They share which values do anything at all, as in a grouped
spike-and-slab prior. Their sum becomes the prior of the model of total time, which corrects whatever the parts miss.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from routes.surrogate.encoding import Encoding, Flags, Floats, Levels
from routes.surrogate.sparse import Noise, Prior, SparseFit, whitener

_MAX_RESULTS = 80  # The latest. Each part has a regression of its own, so fewer are affordable than for the total.
_MIN_RESULTS = 3
_GROUP_RANGE = 10, 26
_MAX_CELLS = 600  # Groups times results, which bounds the time of a fit.
_MIN_PRESENCE = 0.75  # A part that is named in fewer of the builds counts towards the rest.
_MIN_SHARE = 0.002  # Added to each group's share of the time: a part may vanish, and a tiny one is all noise.
_SCALE = 2.0  # An effect on a part is larger than that on the whole.
_USUAL_NOISE = 0.02
_USUAL_DISTORTION = 0.05
_ROUNDS = 14
_TRUST = 0.6  # A value that acts a little on every part shows only in the total.
_REGION_TRUST = 0.995  # That a region's knob acts on that region alone.


def shares_by_group(parts: Sequence[Mapping[str, float]]) -> tuple[Floats, dict[str, int]]:
    """Per build and group of parts the share of the time, NaN where a name is missing; and each part's group."""
    counts = Counter(name for named in parts for name in named)
    usual = {name for name, count in counts.items() if count >= _MIN_PRESENCE * len(parts)}
    # Where most builds lack one name or another, too few would be of use. Only names that all have are kept then.
    has_enough = 2 * sum(usual <= named.keys() for named in parts) >= len(parts)
    names = sorted(name for name in usual if has_enough or counts[name] == len(parts))
    totals = np.array([[sum(named.values())] for named in parts])
    shares = np.array([[named.get(name, np.nan) for name in names] for named in parts]) / totals
    # Where a part is missing, its time may be under another name, so the rest is not known either.
    rest = 1 - shares.sum(axis=1, keepdims=True)
    if np.nanmax(rest, initial=0) > _MIN_SHARE:
        shares = np.hstack([shares, np.maximum(rest, 0)])
    groups = _clusters(shares, int(np.clip(_MAX_CELLS // len(parts), *_GROUP_RANGE)))
    merged = np.column_stack([shares[:, groups == group].sum(axis=1) for group in range(groups.max() + 1)])
    return merged, dict(zip(names, groups.tolist(), strict=False))


def _clusters(shares: Floats, count: int) -> Levels:
    """Parts whose times move together answer to the same knobs, so Ward's (1963) clustering joins them."""
    if shares.shape[1] <= count:
        return np.arange(shares.shape[1])
    from scipy.cluster.hierarchy import fcluster, ward

    usual = np.nanmedian(shares, axis=0) + _MIN_SHARE
    moves = np.nan_to_num(np.log((shares + _MIN_SHARE) / usual)) * np.sqrt(usual)
    return np.unique(fcluster(ward(moves.T), count, "maxclust"), return_inverse=True)[1]


def with_parts(
    known: Prior, encoding: Encoding, design: Floats, log_times: Floats, parts: Sequence[Mapping[str, float]]
) -> Prior:
    """The prior of the effects on total log time, near the fastest route, once the parts have had their say."""
    used = np.flatnonzero(list(map(bool, parts)))[-_MAX_RESULTS:]
    if len(used) < _MIN_RESULTS:
        return known
    shares, group_of = shares_by_group([parts[place] for place in used])
    if shares.shape[1] < 2 or np.isfinite(shares).sum(axis=0).min() < _MIN_RESULTS:
        return known
    # A knob such as -precision:stem acts on the part called stem.
    own = np.array([group_of.get(name.partition(":")[2], -1) for name, _ in encoding.features])
    own[known.mean == 0] = -1
    inert = np.where(own >= 0, _REGION_TRUST, known.trust * (known.mean == 0))
    targets = np.log(shares + _MIN_SHARE) + log_times[used, None]
    groups = [
        _Group(design[used], target, encoding.family, _region_prior(known, own == group, target, inert))
        for group, target in enumerate(targets.T)
    ]
    _refine_together(groups, inert)
    levels, effects, variances = (np.array(column) for column in zip(*(one.posterior() for one in groups), strict=True))

    fastest = design[log_times.argmin()]
    times, sign = np.exp(levels + effects @ fastest), 1 - 2 * fastest
    weights = times / times.sum()
    mean, variance = sign * np.log(weights @ np.exp(sign * effects)), weights**2 @ variances
    # Any other hint, and the parts, are two estimates of one effect.
    pull = variance / (variance + known.variance + 1e-12) * (known.variance > 0) * (own < 0)

    def curvature(design: Floats) -> Floats:
        missed: Floats = np.log(np.exp(levels + design @ effects.T).sum(axis=1)) - design @ mean
        return missed

    trust, factors = np.maximum(known.trust, _TRUST), known.factors * pull[:, None]
    return Prior(mean + pull * (known.mean - mean), (1 - pull) * variance, trust, factors, curvature, known.odds)


def _region_prior(known: Prior, acts_here: Flags, target: Floats, inert: Floats) -> Prior:
    """What is expected of the whole time, as an effect on the one group where it falls."""
    share = np.exp(target[np.isfinite(target)][0])
    mean = acts_here * np.log(np.maximum(1 + np.expm1(known.mean) / share, 0.2)) / _SCALE
    ratio = mean / np.where(acts_here, known.mean, 1)
    return Prior(mean, known.variance * ratio**2, np.maximum(inert, 0.5), known.factors * ratio[:, None])


class _Group:
    """The regression for one group of parts, on the builds in which its log time is known."""

    def __init__(self, design: Floats, log_times: Floats, family: Levels, prior: Prior) -> None:
        is_known = np.isfinite(log_times)
        self._first = log_times[is_known][0]
        target = (log_times[is_known] - self._first) / _SCALE
        self.fit = SparseFit(design[is_known], target, np.zeros(len(target)), family, prior)
        self.noises = [
            Noise(_USUAL_NOISE / _SCALE, _USUAL_NOISE / _SCALE, np.eye(len(target))),
            Noise(_USUAL_DISTORTION, _USUAL_DISTORTION, np.diag((target - target.min()) ** 2)),
        ]

    def posterior(self) -> tuple[float, Floats, Floats]:
        """The baseline's log time, and each effect's mean and variance."""
        fit = self.fit
        mean, variance = fit.gaussian_posterior(whitener(fit.covariance(self.noises)))
        level = np.median(fit.target - fit.design @ (mean - fit.gaussian.mean + fit.mean))
        return self._first + _SCALE * level, _SCALE * (mean + fit.mean), _SCALE**2 * (variance + fit.variance)


def _refine_together(groups: Sequence[_Group], inert: Floats) -> None:
    """A value that acts on one part is likelier to act on another. The share of active values is learnt."""
    active = 0.3
    for _ in range(_ROUNDS):
        for group in groups:
            group.fit.refine(group.noises, 1)
        evidence = np.minimum(np.log([group.fit.bayes_factor for group in groups]), 30)
        chance = active * (1 - inert)
        odds = np.clip(np.log(chance / (1 - chance)) + evidence.sum(axis=0), -60, 60)
        active = (np.sum(1 / (1 + np.exp(-odds))) + 6) / (len(inert) + 20)  # Under a Beta(6, 14) prior.
        for group, own in zip(groups, evidence, strict=True):
            group.fit.trust = (group.fit.trust + np.minimum(1 / (1 + np.exp(odds - own)), 0.999)) / 2
