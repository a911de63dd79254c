"""The recipes of a sweep: `rules/recipes.py` chooses each, and the cache records it before it is built."""

from routes.route import Route
from tuner.precision.region import KEEP
from tuner.store.history import History
from tuner.store.rows import Recipe
from tuner.store.writing import append
from tuner.sweep.hints import current_hints, estimated_savings
from tuner.sweep.rules import recipes as rules
from tuner.sweep.rules.recipes import ByFormat, Menu, Tried
from tuner.sweep.state import Sweep

_SCARCE_SHARE = 0.25
"""Builds are scarce once the recipes have had this share of all that there will be."""


class Recipes:
    """Gives the routes of a sweep's recipes, once its default has been tried."""

    def __init__(self, sweep: Sweep) -> None:
        self._history = sweep.history
        self._menu = _menu(sweep)
        self._unbuilt = [route for route in self._history.recipes if route not in self._history.entries]

    def next_whole(self, all_builds: int) -> Route | None:
        """`all_builds` is how many the sweep can afford, with those that it has made."""
        if self._unbuilt:
            return self._unbuilt.pop(0)
        while True:
            is_scarce = len(self._history.recipes) >= _SCARCE_SHARE * all_builds
            recipe = rules.next_whole(self._menu, tried(self._history), builds_are_scarce=is_scarce)
            if recipe is None:
                return None
            route = self._record(recipe)
            if route not in self._history.entries:
                return route

    def formats_in_doubt(self) -> list[str]:
        return rules.formats_in_doubt(self._menu, tried(self._history))

    def next_reduced(self) -> Route | None:
        while True:
            recipe = rules.next_reduced(self._menu, tried(self._history), self._losses())
            if recipe is None:
                return None
            route = self._record(recipe)
            if route not in self._history.entries:
                return route

    def _record(self, recipe: Recipe) -> Route:
        append(self._history, recipe)
        return self._history.baseline.with_changes(recipe.changes)

    def _losses(self) -> ByFormat:
        losses: dict[str, dict[str, float]] = {}
        for setting, hint in current_hints(self._history).items():
            region, _, value = setting.rpartition("=")
            if "loss" in hint:
                losses.setdefault(region, {})[value] = hint["loss"]
        return losses


def tried(history: History) -> list[Tried]:
    found = []
    for route, recipe in history.recipes.items():
        entry = history.entries.get(route)
        if entry is None or entry.failed:
            found.append(Tried(recipe))
            continue
        share = 0.0
        if entry.trial.accuracy:
            share = history.gate.share(entry.trial.accuracy.overall)
        ratio = entry.trial.ratio
        speedup = history.speedup(entry)
        if speedup:
            ratio = 1 / speedup
        found.append(Tried(recipe, history.passes(entry), ratio, share))
    return found


def _menu(sweep: Sweep) -> Menu:
    """Only the values that the user's expression lets vary."""
    choices = sweep.space.choices
    savings: dict[str, dict[str, float]] = {}
    for setting, saving in estimated_savings(sweep.history, sweep.measurer.prepared).items():
        region, _, value = setting.rpartition("=")
        if value != KEEP and value in choices.get(region, ()):
            savings.setdefault(region, {})[value] = saving
    lossless = {}
    for name, value in sweep.settings.traits.lossless_settings:
        if savings and value in choices.get(name, ()):
            lossless[name] = value
    return Menu(savings, lossless, sweep.settings.goal.of_size)
