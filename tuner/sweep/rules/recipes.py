"""Whole-model recipes: what an engineer would try by hand, before any search.

First come the back end's lossless settings, then each likely format everywhere, from the most careful to the boldest.
A format that only some regions have is laid over each of the others. Last, a recipe that misses ε is tried without its
worst regions. All of it follows from the regions' formats and estimates, so a new format or region needs nothing here.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tuner.store.rows import Recipe

ByFormat = Mapping[str, Mapping[str, float]]
"""Region, then format, to a number."""

PLAIN = "fp16"
"""What a GPU's user would ship without tuning. It comes first, so that every winner is seen beside it."""
_BROAD = 0.9
"""A format is broad if its regions hold this share of what those of the broadest could gain."""
_SUBSTANTIAL = 0.5
"""Of the best format's estimated saving. One that promises less is left until the others have failed."""
_MIN_GAIN = 1.02
"""Twice the least gain that can be confirmed."""
_AIM = 0.8
"""Of ε, for a recipe without its worst regions. The hints come from three samples, and are off by about a fifth."""
_ADDS_UP = 1.5
"""Where the regions' own losses sum to more than this times their loss together, they add as squares."""
_MAX_REDUCED = 3
"""The search does better than a fourth guess."""
_HOPELESS = 2.0
"""Of ε, for the average region. Hardly any region would then fit, even alone."""
_RUINOUS = 1e6
"""In shares of ε. It stands for an infinite loss."""


@dataclass(frozen=True)
class Menu:
    """What recipes are made from, within the user's expression."""

    savings: ByFormat
    """The share of the objective that each value is estimated to save."""
    lossless: Mapping[str, str] = field(default_factory=dict)
    """The back end's settings that an engineer would turn on first."""
    of_size: bool = False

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

    @property
    def misses_epsilon(self) -> bool:
        return not self.passes and self.share > 1


_DEFAULT = Tried(Recipe(name="the default", changes={}), passes=True, ratio=1.0)


def best_passing(tried: Sequence[Tried]) -> Tried:
    """The default, where no recipe beats it."""
    passing = [each for each in tried if each.passes and each.ratio is not None]
    return min([_DEFAULT, *passing], key=lambda each: each.ratio or math.inf)


def next_whole(menu: Menu, tried: Sequence[Tried], *, builds_are_scarce: bool) -> Recipe | None:
    """The next recipe that needs no hints."""
    known = [each.recipe.changes for each in tried]
    names = [each.recipe.name for each in tried]
    for recipe in _whole_recipes(menu, tried, builds_are_scarce):
        if recipe.changes not in known and recipe.name not in names:
            return recipe
    return None


def formats_in_doubt(menu: Menu, tried: Sequence[Tried]) -> list[str]:
    """Those whose loss is worth measuring region by region, the most promising first."""
    formats: list[str] = []
    for each in sorted(_worth_reducing(menu, tried), key=lambda each: each.share):
        is_hopeless = _HOPELESS * len(each.recipe.changes) < each.share < math.inf
        if not (formats and is_hopeless):
            formats += menu.formats_in(each.recipe.changes)
    return list(dict.fromkeys(formats))


def next_reduced(menu: Menu, tried: Sequence[Tried], losses: ByFormat) -> Recipe | None:
    """Of the recipes that miss ε, the one that promises most without its worst regions. `losses` are shares of ε."""
    reduced = [each for each in tried if each.recipe.reduces]
    if len(reduced) >= _MAX_REDUCED:
        return None
    best = best_passing(tried)
    superseded = {each.recipe.reduces for each in reduced}
    known = [each.recipe.changes for each in tried]
    to_beat = (best.ratio or 1.0) / _MIN_GAIN
    found = None
    for each in _worth_reducing(menu, tried):
        if each.recipe.name in superseded:
            continue
        recipe, ratio = _without_worst(menu, each, best, losses, _origin(each.recipe, tried))
        if ratio < to_beat and recipe.changes not in known:
            found, to_beat = recipe, ratio
    return found


def _whole_recipes(menu: Menu, tried: Sequence[Tried], builds_are_scarce: bool) -> Iterator[Recipe]:
    base: dict[str, str] = {}
    if menu.lossless:
        alone = Recipe(name=" ".join(map("=".join, menu.lossless.items())), changes=dict(menu.lossless))
        yield alone
        if _does_no_harm(_named(alone.name, tried)):
            base = alone.changes
    best = best_passing(tried)
    promised = menu.saving(best.recipe.changes)
    broad, narrow, others = _in_order(menu)

    # Where one format has missed ε a bolder one seldom passes, so it gets no scarce build.
    missed: set[str | None] = set()
    for value in broad:
        whole = Recipe(name=f"all {value}", changes=base | menu.everywhere(value))
        by_overlay: dict[str | None, Recipe] = {None: whole}
        for overlay in narrow:
            name = f"all {value}, with {overlay} where it applies"
            by_overlay[overlay] = Recipe(name=name, changes=whole.changes | menu.everywhere(overlay))
        for laid_over, recipe in by_overlay.items():
            is_given_up = builds_are_scarce and laid_over in missed and not menu.of_size
            if not is_given_up and menu.saving(recipe.changes) >= promised:
                yield recipe
            result = _named(recipe.name, tried)
            if result and result.misses_epsilon:
                missed.add(laid_over)

    # The estimates may be wrong, so where no format has gained anything the unlikely ones get their turn.
    has_gained = bool(menu.formats_in(best.recipe.changes))
    for value in others:
        recipe = Recipe(name=f"all {value}", changes=base | menu.everywhere(value))
        if builds_are_scarce and missed:
            return
        if not has_gained or menu.saving(recipe.changes) > promised:
            yield recipe


def _in_order(menu: Menu) -> tuple[list[str], list[str], list[str]]:
    """The likely formats that are broad, those that are narrow, and all but the broad ones, most promising first."""
    formats = list(dict.fromkeys(value for values in menu.savings.values() for value in values))
    saving = {value: menu.saving(menu.everywhere(value)) for value in formats}
    formats.sort(key=lambda value: -saving[value])
    likely = [value for value in formats if saving[value] > 0 or value == PLAIN]
    reach = {value: _reach(menu, value) for value in likely}
    narrow = [value for value in likely if reach[value] < _BROAD * max(reach.values())]
    broad = [value for value in likely if value not in narrow]
    if broad and not menu.of_size:  # a size is known beforehand, so the smallest that passes ends the matter
        least = _SUBSTANTIAL * saving[broad[0]]
        broad = [value for value in broad if saving[value] >= least or value == PLAIN]
        # A format is offered only if it is more accurate than those that are faster.
        broad.sort(key=lambda value: (value != PLAIN, saving[value]))
    return broad, narrow, [value for value in formats if value not in broad]


def _reach(menu: Menu, value: str) -> float:
    """What the regions that have this format could gain, each in its best."""
    return sum(max(0.0, *menu.savings[region].values()) for region in menu.everywhere(value))


def _named(name: str, tried: Sequence[Tried]) -> Tried | None:
    return next((each for each in tried if each.recipe.name == name), None)


def _does_no_harm(result: Tried | None) -> bool:
    return result is not None and result.passes and (result.ratio or 1.0) <= _MIN_GAIN


def _worth_reducing(menu: Menu, tried: Sequence[Tried]) -> list[Tried]:
    """Those that miss ε, and ran faster than the best that passes."""
    to_beat = (best_passing(tried).ratio or 1.0) / _MIN_GAIN
    found = []
    for each in tried:
        if each.misses_epsilon and menu.formats_in(each.recipe.changes) and _ratio(menu, each) < to_beat:
            found.append(each)
    return found


def _ratio(menu: Menu, tried: Tried) -> float:
    return tried.ratio or 1 - menu.saving(tried.recipe.changes)


def _origin(recipe: Recipe, tried: Sequence[Tried]) -> Recipe:
    """The recipe from which this one was first reduced."""
    while recipe.reduces:
        source = _named(recipe.reduces, tried)
        assert source
        recipe = source.recipe
    return recipe


def _without_worst(menu: Menu, missed: Tried, best: Tried, losses: ByFormat, origin: Recipe) -> tuple[Recipe, float]:
    """With its expected ratio. The worst regions lose most for what they gain, and get the best recipe's values."""
    changes, safe = dict(missed.recipe.changes), best.recipe.changes
    gains = {}
    for region, value in changes.items():
        if region in menu.savings and safe.get(region) != value:
            gains[region] = menu.savings[region].get(value, 0.0) - menu.savings[region].get(safe.get(region, ""), 0.0)
    share = min(missed.share, _RUINOUS)
    costs, power = _costs({region: losses.get(region, {}).get(changes[region]) for region in gains}, share)

    left = sorted(gains, key=lambda region: -gains[region] / costs[region])
    while left:
        kept = sum(costs[region] for region in left) / sum(costs.values())
        expected = (kept * share**power + (1 - kept) * best.share**power) ** (1 / power)
        if expected <= max(_AIM, (1 + best.share) / 2):
            break
        worst = left.pop()
        del changes[worst]
        if worst in safe:
            changes[worst] = safe[worst]

    all_gain = sum(max(0.0, gain) for gain in gains.values())
    kept_gain = sum(max(0.0, gains[region]) for region in left) / (all_gain or 1.0)
    safe_ratio = best.ratio or 1.0
    ratio = safe_ratio - kept_gain * (safe_ratio - _ratio(menu, missed))
    count = sum(changes.get(region) != value for region, value in origin.changes.items())
    name = f"{origin.name}, but for {count} region{'s' * (count > 1)}"
    return Recipe(name=name, changes=changes, reduces=missed.recipe.name), ratio


def _costs(losses: Mapping[str, float | None], together: float) -> tuple[dict[str, float], int]:
    """Each region's part in the loss, and the power in which losses add. An unmeasured one counts as typical."""
    measured = [loss for loss in losses.values() if loss is not None]
    typical = together / max(1, len(losses))
    if measured:
        typical = statistics.median(measured)
    alone = {}
    for region, loss in losses.items():
        alone[region] = max(typical if loss is None else loss, 1 / _RUINOUS)
    power = 1
    if sum(alone.values()) > _ADDS_UP * together:
        power = 2
    return {region: loss**power for region, loss in alone.items()}, power
