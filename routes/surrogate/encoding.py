"""Routes as rows of numbers."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Levels = NDArray[np.intp]


class Encoding:
    """A route is a row with a *level* per knob, 0 for the baseline's value. A *feature* is a knob at another level."""

    def __init__(self, baseline: Mapping[str, str], choices: Mapping[str, Iterable[str]]) -> None:
        listed = {name: tuple(dict.fromkeys([baseline[name], *values])) for name, values in choices.items()}
        self.values = {name: values for name, values in listed.items() if len(values) > 1}
        self.features = [(name, value) for name, values in self.values.items() for value in values[1:]]
        self.columns = {feature: column for column, feature in enumerate(self.features)}
        self.sizes = np.array([len(values) for values in self.values.values()], dtype=np.intp)
        self.knob = np.repeat(np.arange(len(self.sizes)), self.sizes - 1)
        self.first = np.cumsum(self.sizes - 1) - (self.sizes - 1)
        self.level = np.arange(len(self.features)) - self.first[self.knob] + 1
        prefixes = [name.partition(":")[0] for name in self.values]
        self.family = np.unique(prefixes, return_inverse=True)[1][self.knob]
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

    def distances(self, knob: int, any_change: float) -> Floats:
        """Between each two of a knob's levels: 1, or for numbered values `any_change` plus how far apart they are."""
        differs, places = 1 - np.eye(self.sizes[knob]), self._places[knob]
        return differs if places is None else any_change * differs + np.abs(places[:, None] - places)

    def random_rows(self, densities: Floats, rng: np.random.Generator) -> Levels:
        """A route per density, in which each knob is changed with that probability."""
        shape = len(densities), len(self.sizes)
        return rng.integers(1, self.sizes, shape) * (rng.random(shape) < densities[:, None])


def _places(values: tuple[str, ...]) -> Floats | None:
    """Each value's rank from 0 to 1, for a knob with several whole numbers: near values tend to act alike."""
    if len(values) < 3 or not all(value.isdecimal() for value in values):
        return None
    ordered = {value: rank for rank, value in enumerate(sorted(values, key=lambda value: (len(value), value)))}
    return np.array([ordered[value] / (len(values) - 1) for value in values])
