"""`mixed-fast`: `fast`, then every subset of the best values of the best seven knobs."""

from collections.abc import Iterator
from itertools import compress, product

from routes.route import Route
from routes.searches.two_phase import TwoPhaseSearch

_KNOBS = 7


class MixedFast(TwoPhaseSearch):
    def _combine(self, anchor: Route, improving: list[tuple[str, str]]) -> Iterator[Route]:
        best = improving[:_KNOBS]
        for mask in product((True, False), repeat=len(best)):
            yield anchor.with_changes(dict(compress(best, mask)))

    def _most_combinations(self) -> int:
        knobs = min(_KNOBS, len(self._space.choices))
        return (1 << knobs) - 1 - knobs
