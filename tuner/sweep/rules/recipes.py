"""Whole-model recipes: what an engineer would try by hand, before any search.

First come the back end's lossless settings, then each likely format everywhere, from the most careful to the boldest.
A format that only some regions have is laid over each of the others, and where that misses ε those regions are left
alone. `reduced_recipes.py` goes on from those that miss. All of it follows from the regions' formats and estimates, so
a new format or region needs nothing here.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tuner.store.rows import Recipe
from tuner.sweep.rules.recipe_menu import MIN_GAIN, Menu, Tried, best_passing, named, needs_fallback
from tuner.sweep.rules.reduced_recipes import worth_reducing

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


def next_likely(menu: Menu, tried: Sequence[Tried], builds: int) -> Recipe | None:
    """The next recipe that needs no hints. `builds` is how many the whole sweep can afford."""
    return _first_new(_likely_recipes(menu, tried, builds), tried)


def next_unlikely(menu: Menu, tried: Sequence[Tried], builds: int) -> Recipe | None:
    """The estimates may be wrong, so where no format has gained anything the others get their turn."""
    recipes = []
    best = best_passing(tried).recipe.changes
    if not any(menu.lossless.items() <= each.recipe.changes.items() for each in tried if each.passes):
        recipes += _best_with_lossless(menu, tried, builds)
    elif menu.lossless_in_doubt and menu.lossless.items() <= best.items() and needs_fallback(menu, tried):
        recipes.append(_lossless_alone(menu))
    if _are_scarce(menu, builds) and worth_reducing(menu, tried):
        return _first_new(recipes, tried)
    broad, _ = _likely_formats(menu)
    for value in _by_saving(menu):
        recipe = _recipe(menu, _base(menu, tried), value)
        is_promising = not menu.formats_in(best) or menu.saving(recipe.changes) > menu.saving(best)
        if value not in broad and is_promising and not _is_worse_than_a_miss(menu, tried, value, None):
            recipes.append(recipe)
    return _first_new(recipes, tried)


def formats_left_open(menu: Menu, tried: Sequence[Tried]) -> list[str]:
    """Those that promise more than the best recipe gives in some region, so that a search will want their losses."""
    best = best_passing(tried).recipe.changes
    found = []
    for value in reversed(_by_saving(menu)):
        if any(menu.saving(best | {region: value}) > menu.saving(best) for region in menu.everywhere(value)):
            found.append(value)
    return found


def _answers_kept(menu: Menu, tried: Sequence[Tried], builds: int) -> list[Recipe]:
    """A format that keeps the top answer, alone. One answer that changes by chance can fail any other route's bound."""
    has_converted = any(menu.formats_in(each.recipe.changes) for each in tried)
    if not (menu.judges_answers and menu.is_bounded and has_converted):
        return []
    if builds < _BUILDS_TO_TEST_FIRST and not needs_fallback(menu, tried):
        return []
    _, narrow = _likely_formats(menu)
    return [_recipe(menu, _base(menu, tried), value) for value in narrow if value in menu.keep_answers]


def _first_new(recipes: Iterable[Recipe], tried: Sequence[Tried]) -> Recipe | None:
    for recipe in recipes:
        if not any(recipe.changes == each.recipe.changes or recipe.name == each.recipe.name for each in tried):
            return recipe
    return None


def _likely_recipes(menu: Menu, tried: Sequence[Tried], builds: int) -> Iterator[Recipe]:
    has_builds_to_spare = builds >= _BUILDS_TO_TEST_FIRST and not _are_scarce(menu, builds)
    if menu.lossless and not menu.lossless_in_doubt and not tried and has_builds_to_spare:
        yield _lossless_alone(menu)
    yield from _answers_kept(menu, tried, builds)
    best = best_passing(tried).recipe.changes
    promised = menu.saving(best)
    broad, narrow = _likely_formats(menu)
    has_missed = any(each.misses_epsilon and not _may_blame_overlay(menu, each, narrow) for each in tried)
    has_gained = any(value not in menu.keep_answers for value in menu.formats_in(best))
    if has_gained or not has_missed:
        broad = _substantial(menu, broad)
    # With few builds, the boldest format that passes is found by halving.
    halves = _are_scarce(menu, builds) and not menu.of_size
    if halves:
        broad = broad[:1] + _middle_first(broad[1:])
    elif not menu.of_size:
        broad = _plain_first(broad)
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
        if saving < passed and value not in best.values() and needs_fallback(menu, tried):
            yield recipe  # a more careful one, which may keep most of its gain
    if broad and narrow and not has_gained and any(each.misses_epsilon for each in tried):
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


def _best_with_lossless(menu: Menu, tried: Sequence[Tried], builds: int) -> list[Recipe]:
    """Settings in doubt are tried where it counts: fusions that help in float32 may be in the way of int8."""
    best = best_passing(tried).recipe
    alone = _lossless_alone(menu)
    if not menu.lossless:
        return []
    if not (menu.lossless_in_doubt and best.changes):
        return [alone]
    if builds - len(tried) < _BUILDS_TO_TEST_FIRST and worth_reducing(menu, tried):
        return []  # the last few builds gain more between the best recipe and a faster one that missed ε
    return [Recipe(name=f"{best.name}, with {alone.name}", changes=alone.changes | best.changes)]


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


def _plain_first(values: Sequence[str]) -> list[str]:
    """A format comes before its more careful variant, which is then built only if the format misses ε."""
    ordered = []
    for value in values:
        ordered += [plain for plain in values if plain == _family(value)]
        ordered.append(value)
    return list(dict.fromkeys(ordered))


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


def _base(menu: Menu, tried: Sequence[Tried]) -> dict[str, str]:
    """The lossless settings, unless they do harm. Until tried alone, they are blamed for a recipe that cannot run."""
    if menu.lossless_in_doubt:
        return {}
    alone = named(_lossless_alone(menu).name, tried)
    if alone is None:
        does_harm = any(each.failed for each in tried)
    else:
        does_harm = alone.failed or alone.misses_epsilon or (alone.ratio or 1.0) > MIN_GAIN
    return {} if does_harm else dict(menu.lossless)
