"""`mixed-fast`: `fast`, then every subset of the best values of the best seven knobs."""

from collections.abc import Iterator
from itertools import compress, product

from routes.route import Route
from routes.searches.two_phase import TwoPhaseSearch

_KNOBS = 7


class MixedFast(TwoPhaseSearch):
    """Subsets of the values that improved most."""

    def _combine(self, anchor: Route, improving: list[tuple[str, str]]) -> Iterator[Route]:
        best = improving[:_KNOBS]
        usual = self._results[anchor].loss
        costs = [max(self._results[anchor.with_changes(dict([flip]))].loss - usual, 0) for flip in best]
        masks = product((True, False), repeat=len(best))
        # Losses roughly add up. Subsets that will likely miss epsilon go last, where a budget may cut them off.
        for mask in sorted(masks, key=lambda mask: usual + sum(compress(costs, mask)) > 1):
            yield anchor.with_changes(dict(compress(best, mask)))

    def _max_combinations(self) -> int:
        knobs = min(_KNOBS, len(self._space.choices))
        return (1 << knobs) - 1 - knobs
