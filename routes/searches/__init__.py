"""Search strategies, one a file, behind one ask/tell interface."""

from collections.abc import Iterable
from importlib import import_module
from numbers import Integral

from routes.errors import RouteError, quoted
from routes.hints import Hints, read_hints
from routes.results import Outcome
from routes.searches.base import Search
from routes.space import Space

# Imported on demand, because `adaptive` needs NumPy.
_CLASSES = {"fast": "Fast", "mixed": "Mixed", "mixed-fast": "MixedFast", "full": "Full", "adaptive": "Adaptive"}
SEARCHES = tuple(_CLASSES)


def make_search(
    name: str,
    space: Space,
    budget: int | None = None,
    seed: int = 0,
    prior: Iterable[Outcome] = (),
    *,
    hints: Hints | None = None,
) -> Search:
    """A search of `space` in at most `budget` routes.

    `prior` is `(route, time, loss)` from another sweep. `hints` maps `-name=value` to any of `saving`, `loss` and
    `cost`. Only `adaptive` uses `prior`. The mixed searches scan in the order of the hinted savings.
    """
    if name not in SEARCHES:
        raise RouteError(f"Unknown search {quoted(name)}. Choose from {', '.join(SEARCHES)}.")
    if not isinstance(space, Space):
        raise RouteError(f"space must come from parse, not be a {type(space).__name__}.")
    if budget is not None and (not isinstance(budget, Integral) or budget < 0):
        raise RouteError(f"The budget must be a whole number of routes, not {quoted(budget)}.")
    if not isinstance(seed, Integral):
        raise RouteError(f"The seed must be a whole number, not {quoted(seed)}.")
    strategy: type[Search] = getattr(import_module(f"{__name__}.{name.replace('-', '_')}"), _CLASSES[name])
    return strategy(
        space, None if budget is None else int(budget), int(seed), prior, read_hints({} if hints is None else hints)
    )
