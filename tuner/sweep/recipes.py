"""The recipes of a sweep: `rules/recipes.py` chooses each, and the cache records it before it is built."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from routes.route import Route
from tuner.precision.region import KEEP, KEEP_ANSWERS, Region
from tuner.store.history import History
from tuner.store.rows import Recipe
from tuner.store.writing import append
from tuner.sweep.hints import counts_answers, current_hints, estimated_savings
from tuner.sweep.rules import recipes as rules
from tuner.sweep.rules.recipe_menu import ByFormat, Menu, Tried, best_passing
from tuner.sweep.rules.reduced_recipes import formats_in_doubt, next_reduced, reduced_to
from tuner.sweep.state import Sweep


class Recipes:
    """Gives the routes of a sweep's recipes, once its default has been tried."""

    def __init__(self, sweep: Sweep) -> None:
        self._history = sweep.history
        self._menu = _menu(sweep)
        self._unbuilt = [route for route in self._history.recipes if route not in self._history.entries]

    def next_likely(self, all_builds: int) -> Route | None:
        """`all_builds` is how many the sweep can afford, with those that it has made."""
        if self._unbuilt:
            return self._unbuilt.pop(0)
        return self._next(partial(rules.next_likely, self._menu, builds=all_builds))

    def formats_in_doubt(self) -> list[str]:
        return formats_in_doubt(self._menu, _tried(self._history))

    def formats_left_open(self) -> list[str]:
        return rules.formats_left_open(self._menu, _tried(self._history))

    def next_after_hints(self, all_builds: int) -> Route | None:
        reduced = self._next(partial(next_reduced, self._menu, losses=self._losses()))
        if reduced is not None:
            return reduced
        return self._next(partial(rules.next_unlikely, self._menu, builds=all_builds))

    def next_within(self, share: float) -> Route | None:
        """One that is reduced to this share of ε."""
        return self._next(partial(reduced_to, share, self._menu, losses=self._losses()))

    def _next(self, choose: Callable[[Sequence[Tried]], Recipe | None]) -> Route | None:
        """A recipe whose route has been built already needs only its name."""
        history = self._history
        while recipe := choose(_tried(history)):
            append(history, recipe)
            route = history.baseline.with_changes(recipe.changes)
            if route not in history.entries:
                return route
        return None

    def _losses(self) -> ByFormat:
        losses: dict[str, dict[str, float]] = {}
        for setting, hint in current_hints(self._history).items():
            region, _, value = setting.rpartition("=")
            if "loss" in hint:
                losses.setdefault(region, {})[value] = hint["loss"]
        return losses


def best_route(history: History) -> Route:
    """The best recipe's, or else the default's."""
    return history.baseline.with_changes(best_passing(_tried(history)).recipe.changes)


def _tried(history: History) -> list[Tried]:
    """Judged as the search judges, since the samples that are held out must not steer it."""
    found = []
    for route, recipe in history.recipes.items():
        entry = history.told.get(route)
        if entry is None or entry.failed:
            found.append(Tried(recipe, failed=entry is not None))
            continue
        _, ratio, share = history.search_result(entry)
        speedup = history.speedup(entry)
        if speedup:
            ratio = 1 / speedup
        is_too_large = history.size_share(entry.trial) > 1
        found.append(Tried(recipe, share <= 1, ratio, 0.0 if is_too_large else share))
    return found


def _menu(sweep: Sweep) -> Menu:
    """Only the values that the user's expression lets vary."""
    choices = sweep.space.choices
    savings: dict[str, dict[str, float]] = {}
    for setting, saving in estimated_savings(sweep.history, sweep.measurer.prepared).items():
        region, _, value = setting.rpartition("=")
        if value in choices.get(region, ()) and value != sweep.history.baseline[region]:
            savings.setdefault(region, {})[value] = saving
    # A region that no format helps, such as an embedding table when time counts, would only add loss.
    helped = {region: formats for region, formats in savings.items() if max(formats.values()) > 0}
    savings = helped or savings
    lossless = {}
    for name, value in sweep.settings.traits.lossless_settings:
        if savings and value in choices.get(name, ()) and value != sweep.history.baseline[name]:
            lossless[name] = value
    prepared = sweep.measurer.prepared
    in_doubt = any(name in prepared.knob_list.slowdowns for name in lossless)
    return Menu(
        savings,
        lossless,
        of_size=sweep.settings.goal.of_size,
        bits=_bits(prepared.regions),
        lossless_in_doubt=in_doubt,
        judges_answers=counts_answers(sweep.history.gate),
        is_bounded=sweep.settings.bounds_loss,
        keep_answers=KEEP_ANSWERS,
    )


def _bits(regions: Sequence[Region]) -> dict[str, int]:
    """By the region that reads most in each format, and to the nearest power of two, since scales add a little."""
    bits = {}
    reading = [{value: fixed for value, (fixed, _) in region.times.items()} for region in regions]
    for region, read in sorted(zip(regions, reading, strict=True), key=lambda pair: pair[1].get(KEEP, 0.0)):
        for value in region.formats:
            if read.get(value) and read.get(KEEP):
                bits[value] = round(2 ** round(math.log2(32 * read[value] / read[KEEP])))
    return bits
