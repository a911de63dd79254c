"""`full`: every combination of the listed values."""

from collections.abc import Iterator

from routes.route import Route
from routes.searches.base import PlannedSearch


class Full(PlannedSearch):
    """Exhaustive grid search."""

    @property
    def most_builds(self) -> int:
        return self._space.size

    def _plan(self) -> Iterator[Route]:
        return self._space.product(self._space.choices, self._space.baseline)
