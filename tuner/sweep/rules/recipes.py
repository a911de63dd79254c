"""Whole-model recipes: what an engineer would try by hand, before any search.

First come the back end's lossless settings, then each likely format everywhere, from the most careful to the boldest.
A format that only some regions have is laid over each of the others, and where that misses ε those regions are left
alone. Last, a recipe that misses ε is tried without its worst regions. All of it follows from the regions' formats and
estimates, so a new format or region needs nothing here.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tuner.store.rows import Recipe

ByFormat = Mapping[str, Mapping[str, float]]
"""Region, then format, to a number."""

PLAIN = "fp16"
"""What a GPU's user would ship without tuning. It comes first, so that every winner is seen beside it."""
_BROAD = 0.9
"""A format is broad if its regions hold this share of what those of the broadest could gain."""
_NEGLIGIBLE = 0.1
"""Below this share, as for the last layer of a convolutional network, a format is left to the search."""
_SUBSTANTIAL = 0.5
"""Of the best format's estimated saving. One that promises less waits until another has missed ε."""
_CLOSE = 0.8
"""Of the best recipe's estimated saving. Which of two kinds of kernel is the faster depends on the device."""
_SHARE_OF_BUILDS = 0.25
"""Where the likely recipes would take more than this, some are left out, so that builds remain to refine the best."""
_BUILDS_TO_TEST_FIRST = 8
"""With fewer, the back end's lossless settings are taken on trust until the formats have had their builds."""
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
    bits: Mapping[str, int] = field(default_factory=dict)
    """That are read of a weight, in each format."""
    lossless_in_doubt: bool = False
    """On such a model those settings often cost time, so they are not taken on trust."""
    judges_answers: bool = False
    """Only the top answer counts, so a format that is made to keep it may be safe with few bits."""
    bounds_answers: bool = False
    """The share of them that change must be bounded on held-out samples."""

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


def next_likely(menu: Menu, tried: Sequence[Tried], builds: int) -> Recipe | None:
    """The next recipe that needs no hints. `builds` is how many the whole sweep can afford."""
    return _first_new(_likely_recipes(menu, tried, builds), tried)


def next_unlikely(menu: Menu, tried: Sequence[Tried], builds: int) -> Recipe | None:
    """The estimates may be wrong, so where no format has gained anything the others get their turn."""
    recipes = _safest(menu, tried, builds)
    if menu.lossless:  # where few builds have kept it from being first
        recipes.append(_lossless_alone(menu))
    if _are_scarce(menu, builds) and _worth_reducing(menu, tried):
        return _first_new(recipes, tried)
    best = best_passing(tried).recipe.changes
    broad, _ = _likely_formats(menu)
    for value in _by_saving(menu):
        recipe = _recipe(menu, _base(menu, tried), value)
        is_promising = not menu.formats_in(best) or menu.saving(recipe.changes) > menu.saving(best)
        if value not in broad and is_promising and not _is_worse_than_a_miss(menu, tried, value, None):
            recipes.append(recipe)
    return _first_new(recipes, tried)


def formats_in_doubt(menu: Menu, tried: Sequence[Tried]) -> list[str]:
    """Those whose loss is worth measuring region by region, the most promising first."""
    formats: list[str] = []
    safe = best_passing(tried).recipe.changes
    for each in sorted(_worth_reducing(menu, tried), key=lambda each: each.share):
        changes = each.recipe.changes
        suspects = {region: changes[region] for region in _gains_over(menu, changes, safe)}
        is_hopeless = _HOPELESS * len(changes) < each.share < math.inf
        if len(suspects) > 1 and not (formats and is_hopeless):
            formats += menu.formats_in(suspects)
    return list(dict.fromkeys(formats))


def formats_left_open(menu: Menu, tried: Sequence[Tried]) -> list[str]:
    """Those that promise more than the best recipe gives in some region, so that a search will want their losses."""
    best = best_passing(tried).recipe.changes
    found = []
    for value in reversed(_by_saving(menu)):
        if any(menu.saving(best | {region: value}) > menu.saving(best) for region in menu.everywhere(value)):
            found.append(value)
    return found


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


def _safest(menu: Menu, tried: Sequence[Tried], builds: int) -> list[Recipe]:
    """The best recipe's overlay alone, as a fallback. The search sees too few answers to tell what a bound will say."""
    _, narrow = _likely_formats(menu)
    kept = [value for value in narrow[:1] if value in best_passing(tried).recipe.changes.values()]
    if not menu.bounds_answers or builds < _BUILDS_TO_TEST_FIRST:
        return []
    return [_recipe(menu, _base(menu, tried), value) for value in kept]


def _first_new(recipes: Iterable[Recipe], tried: Sequence[Tried]) -> Recipe | None:
    for recipe in recipes:
        if not any(recipe.changes == each.recipe.changes or recipe.name == each.recipe.name for each in tried):
            return recipe
    return None


def _likely_recipes(menu: Menu, tried: Sequence[Tried], builds: int) -> Iterator[Recipe]:
    if menu.lossless and not tried and builds >= _BUILDS_TO_TEST_FIRST and not _are_scarce(menu, builds):
        yield _lossless_alone(menu)
    best = best_passing(tried).recipe.changes
    promised = menu.saving(best)
    broad, narrow = _likely_formats(menu)
    has_missed = any(each.misses_epsilon and not _may_blame_overlay(menu, each, narrow) for each in tried)
    if menu.formats_in(best) or not has_missed:
        broad = _substantial(menu, broad)
    # With few builds, the boldest format that passes is found by halving.
    halves = _are_scarce(menu, builds) and not menu.of_size
    if halves:
        broad = broad[:1] + _middle_first(broad[1:])
    open_recipes = []
    for value in broad:
        for overlay in _overlays(menu, value, narrow, best if halves else {}):
            if halves and _is_bolder_than_a_miss(menu, tried, broad, value, _no_bolder(menu, value, narrow, overlay)):
                continue
            if not _is_worse_than_a_miss(menu, tried, value, overlay):
                open_recipes.append((value, _recipe(menu, _base(menu, tried), value, overlay)))
    for value, recipe in open_recipes:
        if menu.saving(recipe.changes) >= max(promised, _passed_in_family(menu, tried, value)):
            yield recipe
    for value, recipe in open_recipes:
        passed, saving = _passed_in_family(menu, tried, value), menu.saving(recipe.changes)
        if not menu.of_size and -math.inf < passed < saving and saving >= _CLOSE * promised:
            yield recipe  # a bolder variant of one that has passed
    if broad and narrow and not menu.formats_in(best) and any(each.misses_epsilon for each in tried):
        recipe = _recipe_around(menu, _base(menu, tried), broad[0], narrow[0])
        if menu.saving(recipe.changes) >= _NEGLIGIBLE * menu.saving(menu.everywhere(broad[0])):
            yield recipe


def _overlays(menu: Menu, value: str, narrow: Sequence[str], best: Mapping[str, str]) -> list[str | None]:
    """In the order to try, less those that promise less than one which `best` has. None is the format alone."""
    overlays = [*narrow[:1], None, *narrow[1:]]
    savings = {overlay: menu.saving(_recipe(menu, {}, value, overlay).changes) for overlay in overlays}
    least = max((savings[overlay] for overlay in narrow if overlay in best.values()), default=-math.inf)
    useless = {overlay for overlay in narrow if _is_coarser(menu, overlay, value) and savings[overlay] <= savings[None]}
    return [overlay for overlay in overlays if savings[overlay] >= least and overlay not in useless]


def _is_coarser(menu: Menu, overlay: str, value: str) -> bool:
    """An overlay is made for its regions, but with fewer bits it may still lose more than the format under it."""
    return menu.bits.get(overlay, 0) < menu.bits.get(value, 0) and not menu.judges_answers


def _no_bolder(menu: Menu, value: str, narrow: Sequence[str], overlay: str | None) -> list[str | None]:
    """The overlays up to this one."""
    overlays = [*narrow[:1], None, *narrow[1:]]
    if narrow and _is_coarser(menu, narrow[0], value):
        overlays = [None, *narrow]
    return overlays[: overlays.index(overlay) + 1]


def _may_blame_overlay(menu: Menu, tried: Tried, narrow: Sequence[str]) -> bool:
    """Whether a miss may be that of an overlay with fewer bits, and so says nothing of the format under it."""
    formats = menu.formats_in(tried.recipe.changes)
    most = max((menu.bits.get(value, 0) for value in formats), default=0)
    return not menu.judges_answers and any(menu.bits.get(value, 0) < most for value in formats if value in narrow)


def _passed_in_family(menu: Menu, tried: Sequence[Tried], value: str) -> float:
    """The most that a passing recipe promises with this format's kernels. The estimates order those reliably."""
    savings = []
    for each in tried:
        if each.passes and _family(value) in map(_family, menu.formats_in(each.recipe.changes)):
            savings.append(menu.saving(each.recipe.changes))
    return max(savings, default=-math.inf)


def _family(value: str) -> str:
    """A format's variants are named after it, as w8_fast is."""
    return value.partition("_")[0]


def _are_scarce(menu: Menu, builds: int) -> bool:
    broad, narrow = _likely_formats(menu)
    return len(_substantial(menu, broad)) * (1 + len(narrow)) > _SHARE_OF_BUILDS * builds


def _lossless_alone(menu: Menu) -> Recipe:
    return Recipe(name=_spelled(menu.lossless), changes=dict(menu.lossless))


def _recipe(menu: Menu, base: dict[str, str], value: str, overlay: str | None = None) -> Recipe:
    name, changes = f"all {value}", base | menu.everywhere(value)
    if base:
        name += f" and {_spelled(base)}"
    if overlay:
        name += f", with {overlay} where it applies"
        changes |= menu.everywhere(overlay)
    return Recipe(name=name, changes=changes)


def _recipe_around(menu: Menu, base: dict[str, str], value: str, overlay: str) -> Recipe:
    """Such as a detector's convolutions without its transformer, or a decoder without its head."""
    spared = menu.everywhere(overlay)
    changes = {region: value for region in menu.everywhere(value) if region not in spared}
    return Recipe(name=f"{_recipe(menu, base, value).name}, but not where {overlay} applies", changes=base | changes)


def _spelled(changes: Mapping[str, str]) -> str:
    return " ".join(map("=".join, changes.items()))


def _is_bolder_than_a_miss(
    menu: Menu, tried: Sequence[Tried], formats: Sequence[str], value: str, overlays: Sequence[str | None]
) -> bool:
    """Whether a format that is no bolder has missed ε under one of these overlays."""
    careful = [other for other in formats if menu.boldness(other) <= menu.boldness(value)]
    for other, overlay in itertools.product(careful, overlays):
        converted = _recipe(menu, {}, other, overlay).changes
        if any(each.misses_epsilon and each.recipe.changes.items() >= converted.items() for each in tried):
            return True
    return False


def _is_worse_than_a_miss(menu: Menu, tried: Sequence[Tried], value: str, overlay: str | None) -> bool:
    """Whether a format that has more bits, and promises more too, has missed ε."""
    saving = menu.saving(menu.everywhere(value))
    for other, bits in menu.bits.items():
        if bits > menu.bits.get(value, bits) and menu.saving(menu.everywhere(other)) > saving:
            converted = _recipe(menu, {}, other, overlay).changes
            if any(each.misses_epsilon and each.recipe.changes.items() >= converted.items() for each in tried):
                return True
    return False


def _middle_first(values: Sequence[str]) -> list[str]:
    """Of two middles the more careful, since the builds may end before another passes."""
    if not values:
        return []
    middle = (len(values) - 1) // 2
    return [values[middle], *_middle_first(values[middle + 1 :]), *_middle_first(values[:middle])]


def _by_saving(menu: Menu) -> list[str]:
    """The formats that bear on the whole model, most promising first."""
    formats = list(dict.fromkeys(value for values in menu.savings.values() for value in values))
    least = _NEGLIGIBLE * max((_reach(menu, value) for value in formats), default=0.0)
    formats = [value for value in formats if _reach(menu, value) >= least]
    return sorted(formats, key=lambda value: -menu.saving(menu.everywhere(value)))


def _likely_formats(menu: Menu) -> tuple[list[str], list[str]]:
    """Those that nearly all regions have, and those that only some do. Each list is in the order to try."""
    reach = {}
    for value in _by_saving(menu):
        if value == PLAIN or menu.saving(menu.everywhere(value)) > 0:
            reach[value] = _reach(menu, value)
    broad, narrow = [], []
    for value in reach:
        if reach[value] < _BROAD * max(reach.values()):
            narrow.append(value)
        else:
            broad.append(value)
    if menu.of_size:  # a size is known beforehand, so the smallest that passes ends the matter
        return broad, narrow
    broad.sort(key=lambda value: (value != PLAIN, menu.boldness(value)))
    return broad, sorted(narrow, key=menu.boldness)


def _substantial(menu: Menu, formats: Sequence[str]) -> list[str]:
    savings = {value: menu.saving(menu.everywhere(value)) for value in formats}
    least = _SUBSTANTIAL * max(savings.values(), default=0.0)
    return [value for value in formats if savings[value] >= least or value == PLAIN]


def _reach(menu: Menu, value: str) -> float:
    """What the regions that have this format could gain, each in its best."""
    return sum(max(0.0, *menu.savings[region].values()) for region in menu.everywhere(value))


def _named(name: str, tried: Sequence[Tried]) -> Tried | None:
    return next((each for each in tried if each.recipe.name == name), None)


def _base(menu: Menu, tried: Sequence[Tried]) -> dict[str, str]:
    """The lossless settings, unless they do harm. Until tried alone, they are blamed for a recipe that cannot run."""
    alone = _named(_lossless_alone(menu).name, tried)
    if menu.lossless_in_doubt:
        does_harm = not (alone and alone.passes and (alone.ratio or 1.0) * _MIN_GAIN < 1)
    elif alone is None:
        does_harm = any(each.failed for each in tried)
    else:
        does_harm = alone.failed or alone.misses_epsilon or (alone.ratio or 1.0) > _MIN_GAIN
    return {} if does_harm else dict(menu.lossless)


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
    gains = _gains_over(menu, changes, safe)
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

    ratio = _ratio_with_only(left, gains, _ratio(menu, missed), best.ratio or 1.0)
    count = sum(changes.get(region) != value for region, value in origin.changes.items())
    name = f"{origin.name}, but for {count} region{'s' * (count > 1)}"
    return Recipe(name=name, changes=changes, reduces=missed.recipe.name), ratio


def _gains_over(menu: Menu, changes: Mapping[str, str], safe: Mapping[str, str]) -> dict[str, float]:
    """For each region in which the two differ, how much more its changed value saves than its safe one."""
    gains = {}
    for region, value in changes.items():
        safe_value = safe.get(region, "")
        if region in menu.savings and value != safe_value:
            savings = menu.savings[region]
            gains[region] = savings.get(value, 0.0) - savings.get(safe_value, 0.0)
    return gains


def _ratio_with_only(kept: Sequence[str], gains: Mapping[str, float], bold_ratio: float, safe_ratio: float) -> float:
    """Between the two ratios, by the share of the gain that the kept regions have."""
    all_gain = sum(max(0.0, gain) for gain in gains.values())
    if not all_gain:
        return safe_ratio
    kept_gain = sum(max(0.0, gains[region]) for region in kept)
    return safe_ratio - kept_gain / all_gain * (safe_ratio - bold_ratio)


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
