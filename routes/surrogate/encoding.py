"""Routes as rows of numbers."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Levels = NDArray[np.intp]
_MIN_KNOBS_OF_A_KIND = 30
_SWITCH = 1 - np.eye(2)


class Encoding:
    """A route is a row with a *level* per knob, 0 for the baseline's value. A *feature* is a knob at another level.

    Knobs of one `kind` share a default, and features of one `family` also a prefix. They tend to act alike.
    """

    def __init__(self, baseline: Mapping[str, str], choices: Mapping[str, Iterable[str]]) -> None:
        listed = {name: tuple(dict.fromkeys([baseline[name], *values])) for name, values in choices.items()}
        self.values = {name: values for name, values in listed.items() if len(values) > 1}
        self.features = [(name, value) for name, values in self.values.items() for value in values[1:]]
        self.columns = {feature: column for column, feature in enumerate(self.features)}
        self.sizes = np.array([len(values) for values in self.values.values()], dtype=np.intp)
        self.knob = np.repeat(np.arange(len(self.sizes)), self.sizes - 1)
        self.first = np.cumsum(self.sizes - 1) - (self.sizes - 1)
        self.level = np.arange(len(self.features)) - self.first[self.knob] + 1
        self.kind = _kinds([values[0] for values in self.values.values()])
        families = [
            (name.partition(":")[0] if ":" in name else "") + f" {kind}"
            for name, kind in zip(self.values, self.kind, strict=True)
        ]
        self.family = np.unique(families, return_inverse=True)[1][self.knob]
        self._places = [_places(values) for values in self.values.values()]

    def covers(self, changes: Mapping[str, str]) -> bool:
        return changes.items() <= self.columns.keys()

    def rows(self, routes: Iterable[Mapping[str, str]]) -> Levels:
        """Levels from each route's changes."""
        found = [[self.columns[feature] for feature in changes.items()] for changes in routes]
        rows = np.zeros((len(found), len(self.sizes)), dtype=np.intp)
        for row, columns in zip(rows, found, strict=True):
            row[self.knob[columns]] = self.level[columns]
        return rows

    def changes(self, row: Levels) -> dict[str, str]:
        return dict(self.features[self.first[knob] + row[knob] - 1] for knob in np.flatnonzero(row))

    def design(self, rows: Levels) -> Floats:
        """A column per feature: 1 where the route has it."""
        design: Floats = (rows.take(self.knob, axis=1) == self.level).astype(np.float64)
        return design

    def cheapest(self, costs: Floats) -> Levels:
        """For each row of features' costs, the route whose sum of them is least."""
        lowest = np.minimum(np.minimum.reduceat(costs, self.first, axis=1), 0)
        rows: Levels = np.maximum.reduceat(
            (costs == lowest[:, self.knob]) * (costs < 0) * self.level, self.first, axis=1
        )
        return rows

    def differences(self, knob: int) -> list[Floats]:
        """How each two of a knob's levels differ, from 0 to 1: at all and, for numbers, in size and alignment."""
        return [1 - np.eye(self.sizes[knob]), *(abs(places[:, None] - places) for places in self._places[knob])]

    def distances(self, knob: int) -> Floats:
        """The mean of `differences`."""
        return _SWITCH if self.sizes[knob] == 2 else np.mean(self.differences(knob), axis=0)

    def ranks(self, rows: Levels) -> Floats:
        """A column per numbered knob: its value's rank, from -0.5 to 0.5."""
        columns = [places[0][levels] - 0.5 for places, levels in zip(self._places, rows.T, strict=True) if places]
        return np.array(columns).reshape(len(columns), len(rows)).T

    def random_rows(self, densities: Floats, rng: np.random.Generator) -> Levels:
        """A route per density, in which each knob is changed with that probability."""
        shape = len(densities), len(self.sizes)
        return rng.integers(1, self.sizes, shape) * (rng.random(shape) < densities[:, None])


def _kinds(defaults: list[str]) -> Levels:
    """Switching something off is not like switching something on. Knobs with a rare default join the commonest kind."""
    common = [value for value, count in Counter(defaults).most_common() if count >= _MIN_KNOBS_OF_A_KIND]
    return np.array([common.index(value) if value in common else 0 for value in defaults], dtype=np.intp)


def _places(values: tuple[str, ...]) -> list[Floats]:
    """For a knob with several whole numbers, each one's rank by size, and by the power of two that divides it."""
    if len(values) < 3 or not all(value.isdecimal() and len(value) < 19 for value in values):
        return []
    numbers = np.array(list(map(int, values)))
    by_size, by_alignment = (np.unique(key, return_inverse=True)[1] for key in (numbers, numbers & -numbers))
    ranks = [by_size] if np.array_equal(by_size, by_alignment) else [by_size, by_alignment]
    return [rank / max(rank.max(), 1) for rank in ranks]
