"""A recipe that misses ε, without the regions that lose most for what they gain."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from tuner.store.rows import Recipe
from tuner.sweep.rules.fallback import SAFE_SHARE
from tuner.sweep.rules.recipe_menu import MIN_GAIN, ByFormat, Menu, Tried, best_passing, named, needs_fallback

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


def formats_in_doubt(menu: Menu, tried: Sequence[Tried]) -> list[str]:
    """Those whose loss is worth measuring region by region, the most promising first."""
    if needs_fallback(menu, tried):
        tried = _under(SAFE_SHARE, tried)
    formats: list[str] = []
    safe = best_passing(tried).recipe.changes
    for each in sorted(worth_reducing(menu, tried), key=lambda each: each.share):
        changes = each.recipe.changes
        suspects = {region: changes[region] for region in _gains_over(menu, changes, safe)}
        is_hopeless = _HOPELESS * len(changes) < each.share < math.inf
        if len(suspects) > 1 and not (formats and is_hopeless):
            formats += menu.formats_in(suspects)
    return list(dict.fromkeys(formats))


def next_reduced(menu: Menu, tried: Sequence[Tried], losses: ByFormat) -> Recipe | None:
    """Of the recipes that miss ε, the one that promises most without its worst regions. `losses` are shares of ε.

    Under a bound, one that is clearly safe comes first, since the builds may end at any time.
    """
    if sum(bool(each.recipe.reduces) for each in tried) >= _MAX_REDUCED:
        return None
    if needs_fallback(menu, tried):
        safe = reduced_to(SAFE_SHARE, menu, tried, losses)
        if safe:
            return safe
    return reduced_to(1.0, menu, tried, losses)


def reduced_to(share: float, menu: Menu, tried: Sequence[Tried], losses: ByFormat) -> Recipe | None:
    """The reduced recipe that promises most within this share of ε."""
    tried = _under(share, tried)
    tighter = {}
    for region, by_format in losses.items():
        tighter[region] = {value: loss / share for value, loss in by_format.items()}
    best = best_passing(tried)
    # A reduced recipe that misses too is the nearer one to go on from.
    superseded = {each.recipe.reduces for each in tried if not each.passes}
    known = [each.recipe.changes for each in tried]
    to_beat = (best.ratio or 1.0) / MIN_GAIN
    found = None
    for each in worth_reducing(menu, tried):
        if each.recipe.name in superseded:
            continue
        recipe, ratio = _without_worst(menu, each, best, tighter, _origin(each.recipe, tried))
        if ratio < to_beat and recipe.changes not in known:
            found, to_beat = _with_a_new_name(recipe, tried), ratio
    return found


def _with_a_new_name(recipe: Recipe, tried: Sequence[Tried]) -> Recipe:
    names = itertools.chain([recipe.name], (f"{recipe.name} (try {number})" for number in itertools.count(2)))
    return structs.replace(recipe, name=next(name for name in names if not named(name, tried)))


def _under(share: float, tried: Sequence[Tried]) -> list[Tried]:
    """As if ε were only this share of itself."""
    return [replace(each, passes=each.passes and each.share <= share, share=each.share / share) for each in tried]


def worth_reducing(menu: Menu, tried: Sequence[Tried]) -> list[Tried]:
    """Those that miss ε, and ran faster than the best that passes."""
    to_beat = (best_passing(tried).ratio or 1.0) / MIN_GAIN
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
        source = named(recipe.reduces, tried)
        assert source
        recipe = source.recipe
    return recipe


def _without_worst(menu: Menu, missed: Tried, best: Tried, losses: ByFormat, origin: Recipe) -> tuple[Recipe, float]:
    """With its expected ratio. The worst regions lose most for what they gain, and get the best recipe's values."""
    changes, safe = dict(missed.recipe.changes), best.recipe.changes
    gains = _gains_over(menu, changes, safe)
    share = min(missed.share, _RUINOUS)
    alone = {region: losses.get(region, {}).get(changes[region]) for region in gains}
    costs, power = _costs(alone, share, as_squares=menu.judges_answers)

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


def _costs(losses: Mapping[str, float | None], together: float, *, as_squares: bool) -> tuple[dict[str, float], int]:
    """Each region's part in the loss, and the power in which losses add. An unmeasured one counts as typical."""
    measured = [loss for loss in losses.values() if loss is not None]
    typical = together / max(1, len(losses))
    if measured:
        typical = statistics.median(measured)
    alone = {}
    for region, loss in losses.items():
        alone[region] = max(typical if loss is None else loss, 1 / _RUINOUS)
    power = 1
    if as_squares or sum(alone.values()) > _ADDS_UP * together:
        power = 2
    return {region: loss**power for region, loss in alone.items()}, power
