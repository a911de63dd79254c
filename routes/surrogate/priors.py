"""What is expected before the first build: from the caller's hints, and from an earlier sweep."""

from collections.abc import Iterable, Mapping

import numpy as np

from routes.errors import RouteError
from routes.hints import Hint
from routes.results import Outcome, checked_result
from routes.surrogate.encoding import Encoding
from routes.surrogate.losses import Costs
from routes.surrogate.models import Models, Priors, most_informative
from routes.surrogate.sparse import Prior

_PRECISION = "-precision:"
_PRECISION_SAVING = 0.45  # Guessed of all regions together, where the caller gives no hint.
_GUESS_ERROR = 0.8  # These errors are shares of the expected effect.
_HINT_ERROR = 0.4
_SHARED_ERROR = 0.5  # Hints for one value, such as int8, tend to be wrong by the same factor.
_HINT_TRUST = 0.99
_EARLIER_TRUST = 0.7  # Another device or version may differ, so no effect is ruled out.


def hinted_priors(encoding: Encoding, hints: Mapping[tuple[str, str], Hint]) -> Priors:
    """With no hint, all that is known is that lower precision tends to buy time with accuracy."""
    table = np.array([hints.get(one, Hint()) for one in encoding.features], float)
    saving, loss, cost, error, odds = table.reshape(-1, len(Hint._fields)).T
    is_region = np.array([name.startswith(_PRECISION) for name, _ in encoding.features], dtype=bool)
    is_hinted = ~np.isnan(saving)
    guess = _PRECISION_SAVING / max(4, len(set(encoding.knob[is_region])))
    mean = np.where(is_hinted, np.log1p(-saving), -guess * is_region)
    values = np.array([value for _, value in encoding.features], dtype=str)
    # A format that is said to do little to a region is as doubtful as one that is said to do more there.
    best = np.minimum.reduceat(mean, encoding.first)[encoding.knob] if len(mean) else mean
    size = np.where(is_hinted & is_region, np.minimum(-abs(mean), best / 2), mean)
    shared = _SHARED_ERROR * size * (is_region | (mean < 0))
    factors = shared[:, None] * (values[:, None] == np.unique(values[mean != 0]))
    variance = (np.where(is_hinted, _HINT_ERROR, _GUESS_ERROR) * size) ** 2
    time = Prior(mean, variance, _HINT_TRUST * (is_hinted | is_region), factors)
    if not np.isnan(odds).all():
        time.odds = np.nan_to_num(odds, nan=1.0)
    return Priors(time, Costs.expected(is_region, loss, error), np.zeros(len(mean)), np.nan_to_num(np.log(cost)))


def add_earlier_sweep(encoding: Encoding, priors: Priors, earlier: Iterable[Outcome]) -> dict[str, str]:
    """Move `priors` to what another sweep found, and give those of its winner's changes that are still possible."""
    try:
        outcomes = [(route, checked_result(time, loss)) for route, time, loss in earlier]
    except (TypeError, ValueError) as error:
        raise RouteError(f"prior must hold (route, time, loss) tuples: {error}") from None
    if not all(isinstance(route, Mapping) for route, _ in outcomes):
        raise RouteError("Each route in prior must map knob names to values.")
    outcomes = [outcomes[place] for place in most_informative([result for _, result in outcomes])]

    # Values that are gone stay in the fit, or their effects would be laid on values that remain.
    choices = {name: dict.fromkeys(values) for name, values in encoding.values.items()}
    for route, _ in outcomes:
        for name, value in route.items():
            choices.setdefault(name, {})[str(value)] = None
    baseline = {name: next(iter(values)) for name, values in choices.items()}
    seen = [
        ({name: str(value) for name, value in route.items() if str(value) != baseline[name]}, result)
        for route, result in outcomes
    ]
    if not encoding.features or not any(result.ran for _, result in seen):
        return {}

    wider = Encoding(baseline, choices)
    models = Models(wider, seen, hinted_priors(wider, {}), wider.rows([]))
    columns = [wider.columns[feature] for feature in encoding.features]
    design = wider.design(models.rows)[:, columns]
    timed = design[models.ran].any(axis=0)
    effects, time = models.time.effects[columns][timed], priors.time
    time.mean[timed], time.trust[timed], time.factors[timed] = effects, _EARLIER_TRUST, 0
    time.variance[timed] = (_HINT_ERROR * effects) ** 2
    priors.blame = _EARLIER_TRUST * models.failure.blame[columns]
    if models.loss:
        is_news = design[models.sound].any(axis=0) & ~priors.loss.measured
        priors.loss.mean[is_news] = models.loss.costs()[columns][is_news]
    if not models.passed.any():
        return {}
    winner = seen[int(np.where(models.passed, models.times, np.inf).argmin())][0]
    return dict(feature for feature in winner.items() if feature in encoding.columns)
