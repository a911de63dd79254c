"""`fast`: the baseline, then each other value alone."""

from collections.abc import Iterator

from routes.route import Route
from routes.searches.base import PlannedSearch


class Fast(PlannedSearch):
    """One factor at a time, as in trtexec."""

    @property
    def most_builds(self) -> int:
        return 1 + len(self._space.flips(self._space.baseline))

    def _plan(self) -> Iterator[Route]:
        baseline = self._space.baseline
        yield baseline
        for name, value in self._space.flips(baseline):
            yield baseline.with_changes({name: value})
