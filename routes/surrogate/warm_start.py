"""What an earlier sweep suggests. Its knobs and values need not all exist any more."""

from collections.abc import Iterable, Mapping

import numpy as np

from routes.errors import RouteError
from routes.searches.base import Outcome, checked_result
from routes.surrogate.beliefs import Beliefs, Hints, most_telling
from routes.surrogate.encoding import Encoding

_TRUST = 0.7  # Another device or version may differ, so no effect is ruled out.


def read_prior(encoding: Encoding, prior: Iterable[Outcome]) -> tuple[Hints, dict[str, str]]:
    """Hints for the models, and the changes of the earlier winner that are still possible."""
    try:
        outcomes = [(route, checked_result(time, loss)) for route, time, loss in prior]
    except (TypeError, ValueError) as error:
        raise RouteError(f"prior must hold (route, time, loss) tuples: {error}") from None
    if not all(isinstance(route, Mapping) for route, _ in outcomes):
        raise RouteError("Each route in prior must map knob names to values.")
    outcomes = [outcomes[place] for place in most_telling([result for _, result in outcomes])]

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
    hints = Hints.usual(encoding)
    if not encoding.features or not any(result.ran for _, result in seen):
        return hints, {}

    wider = Encoding(baseline, choices)
    earlier = Beliefs(wider, seen, Hints.usual(wider), wider.rows([]))
    columns = [wider.columns[feature] for feature in encoding.features]
    design = wider.design(earlier.rows)[:, columns]
    timed = design[earlier.ran].max(axis=0) > 0
    hints.time.membership[timed], hints.time.trust[timed] = earlier.time.fit.membership[columns][timed], _TRUST
    hints.blame = _TRUST * earlier.failure.blame[columns]
    if earlier.loss:
        costs = np.where(design[earlier.sound].any(axis=0), earlier.loss.costs()[columns], hints.loss.mean)
        hints.loss = hints.loss._replace(mean=costs)
    if not earlier.passed.any():
        return hints, {}
    winner = seen[int(np.where(earlier.passed, earlier.times, np.inf).argmin())][0]
    return hints, dict(feature for feature in winner.items() if feature in encoding.columns)
