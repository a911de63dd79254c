"""`mixed`: `fast`, then every combination of the lists of the best ten knobs."""

import math
from collections.abc import Iterator

from routes.route import Route
from routes.searches.two_phase import TwoPhaseSearch

_KNOBS = 10


class Mixed(TwoPhaseSearch):
    """A grid over the knobs that improved most, as in trtexec."""

    def _combine(self, anchor: Route, improving: list[tuple[str, str]]) -> Iterator[Route]:
        return self._space.product((name for name, _ in improving[:_KNOBS]), anchor)

    def _max_combinations(self) -> int:
        return math.prod(sorted(map(len, self._space.choices.values()))[-_KNOBS:])
