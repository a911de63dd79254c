"""What whole-model recipes are made from, and what has become of those that were tried."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tuner.store.rows import Recipe
from tuner.sweep.rules.fallback import lacks_fallback

ByFormat = Mapping[str, Mapping[str, float]]
"""Region, then format, to a number."""
MIN_GAIN = 1.02
"""Twice the least gain that can be confirmed."""


@dataclass(frozen=True)
class Menu:
    """What recipes are made from, within the user's expression."""

    savings: ByFormat
    """The share of the objective that each value is estimated to save."""
    lossless: Mapping[str, str] = field(default_factory=dict)
    """The back end's settings that an engineer would turn on first."""
    of_size: bool = False
    bits: Mapping[str, int] = field(default_factory=dict)
    """That are read of a weight, in each format."""
    lossless_in_doubt: bool = False
    """On such a model those settings often cost time, so they are not taken on trust."""
    judges_answers: bool = False
    """Only the top answer counts, so a format that is made to keep it may be safe with few bits."""
    is_bounded: bool = False
    """A route that passes in the search may yet fail on the held-out samples."""
    keep_answers: Collection[str] = ()
    """The formats that compute the top answer exactly."""

    def boldness(self, value: str) -> tuple[int, float]:
        """Among formats of one width, one is offered only if it is more accurate than those that are faster."""
        return -self.bits.get(value, 0), self.saving(self.everywhere(value))

    def everywhere(self, value: str) -> dict[str, str]:
        return {region: value for region, formats in self.savings.items() if value in formats}

    def saving(self, changes: Mapping[str, str]) -> float:
        return sum(self.savings.get(region, {}).get(value, 0.0) for region, value in changes.items())

    def formats_in(self, changes: Mapping[str, str]) -> list[str]:
        return list(dict.fromkeys(value for region, value in changes.items() if region in self.savings))


@dataclass(frozen=True)
class Tried:
    """A recipe and what became of it. One that is still being built neither passes nor misses ε."""

    recipe: Recipe
    passes: bool = False
    ratio: float | None = None
    """Its objective over the default's."""
    share: float = 0.0
    """Its loss, as a share of ε."""
    failed: bool = False
    """It could not be built or run."""

    @property
    def misses_epsilon(self) -> bool:
        return not self.passes and self.share > 1


_DEFAULT = Tried(Recipe(name="the default", changes={}), passes=True, ratio=1.0)


def best_passing(tried: Sequence[Tried]) -> Tried:
    """The default, where no recipe beats it."""
    passing = [each for each in tried if each.passes and each.ratio is not None]
    return min([_DEFAULT, *passing], key=lambda each: each.ratio or math.inf)


def needs_fallback(menu: Menu, tried: Sequence[Tried]) -> bool:
    return menu.is_bounded and lacks_fallback((1 / each.ratio, each.share) for each in tried if each.ratio)


def named(name: str, tried: Sequence[Tried]) -> Tried | None:
    return next((each for each in tried if each.recipe.name == name), None)
