"""The routes that an expression describes. They are counted and generated, never stored."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from routes.knobs import Knobs
from routes.route import Route


@dataclass(frozen=True)
class Space:
    """`baseline` has the fixed values, and the default of each knob in `choices` even where its list omits that."""

    knobs: Knobs
    baseline: Route
    choices: Mapping[str, tuple[str, ...]]

    @property
    def size(self) -> int:
        """The number of combinations of the listed values."""
        return math.prod(map(len, self.choices.values()))

    @property
    def reachable(self) -> int:
        """The number of combinations when a knob may also stay at its default."""
        return math.prod(len({*values, self.baseline[name]}) for name, values in self.choices.items())

    def flips(self, around: Route) -> list[tuple[str, str]]:
        """Each listed value that `around` does not have, with knobs right to left as in trtexec."""
        choices = reversed(list(self.choices.items()))
        return [(name, value) for name, values in choices for value in values if value != around[name]]

    def product(self, names: Iterable[str], around: Route) -> Iterator[Route]:
        """`around` with every combination of these knobs' lists, the rightmost knob changing fastest."""
        wanted = set(names)
        lists = [
            [None if value == around[name] else (name, value) for value in values]
            for name, values in self.choices.items()
            if name in wanted
        ]
        return (around.with_changes(dict(filter(None, settings))) for settings in itertools.product(*lists))
