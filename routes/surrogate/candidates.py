"""Candidate routes: those that would be best if the effects were as drawn from the posterior (Thompson 1933)."""

import numpy as np

from routes.surrogate.encoding import Floats, Levels
from routes.surrogate.models import Models

_BLAME_RANGE = 0.2, 0.9  # What a route may hold once some have failed. Halving the suspects takes about 0.7.
_STEPS = 250  # Into which epsilon is divided.
_OPENING_BUILDS = 4
_MIN_REACH = 8


def within_epsilon(models: Models, effects: Floats, room: Floats) -> Levels:
    """Per row of effects, the fastest route that spends at most `room` of epsilon: a multiple-choice knapsack."""
    encoding, each = models.encoding, np.arange(len(effects))
    rows = encoding.cheapest(effects)
    if not models.loss:
        return rows
    steps, left = np.rint(_STEPS * np.minimum(models.loss.shares(), 9)).astype(int), (_STEPS * room).astype(int)
    least = np.zeros((len(effects), left.max() + 1))
    choices: dict[int, Levels] = {}
    width = least.shape[1]
    for knob in np.unique(encoding.knob[steps > 0]):
        before, choice = least.copy(), choices.setdefault(knob, np.zeros(least.shape, dtype=np.intp))
        for feature in np.flatnonzero((encoding.knob == knob) & (steps < width)):
            taken, step = before[:, : width - steps[feature]] + effects[:, feature, None], steps[feature]
            choice[:, step:][taken < least[:, step:]] = encoding.level[feature]
            least[:, step:] = np.minimum(least[:, step:], taken)
    for knob, choice in reversed(choices.items()):
        rows[:, knob] = level = choice[each, left]
        left = left - (level > 0) * steps[encoding.first[knob] + level - 1]
    return rows


def sample_routes(
    models: Models, best: Levels, spreads: Floats, reach: Floats, cooling: float, rng: np.random.Generator
) -> Levels:
    """A route for each of `spreads`, which scale the draws. Each differs from `best` in at most its `reach` of knobs.

    A value that multiplies the build time by c is left out of all but 1 in c ** `cooling`, and of all while it is
    put off.
    """
    encoding, count, blame = models.encoding, len(spreads), models.failure.blame
    effects = models.time.effects + spreads[:, None] * models.time.deviations(count, rng)
    effects[(rng.random(effects.shape) > np.exp(-cooling * models.cost[0])) | models.put_off] = 1
    if not models.sound.all():
        order = np.argsort(blame * rng.uniform(0.2, 1, effects.shape), axis=1)
        held = np.take_along_axis((effects < 0) * -np.log1p(-0.999 * blame), order, axis=1).cumsum(axis=1)
        is_over = np.take_along_axis(held, order.argsort(axis=1), axis=1) > rng.uniform(*_BLAME_RANGE, (count, 1))
        effects[is_over] = 1
    rows = within_epsilon(models, effects, rng.uniform(0.8, 1.1, count))
    if kinds := encoding.kind.max():
        # A build that changes one kind of value alone shows how that kind behaves, whatever the others do.
        builds = len(models.rows)
        kind = np.full(count, builds % (kinds + 1)) if builds <= _OPENING_BUILDS else rng.integers(-1, kinds + 1, count)
        rows = np.where((kind[:, None] == encoding.kind) | (kind[:, None] < 0), rows, best)
    moves = encoding.design(rows) - encoding.design(best[None])
    ranks = np.add.reduceat(moves * effects, encoding.first, axis=1).argsort(axis=1, kind="stable").argsort(axis=1)
    return np.where(ranks < np.maximum(_MIN_REACH, reach[:, None] * len(best)), rows, best)
