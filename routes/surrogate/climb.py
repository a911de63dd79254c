"""Hill climbing over routes, scoring many candidates at a time."""

from collections.abc import Callable

import numpy as np

from routes.surrogate.encoding import Encoding, Flags, Floats, Levels

Score = Callable[[Levels], Floats]
_MAX_MOVES = 400
_SWAPS = 60


def climb(
    encoding: Encoding, start: Levels, score: Score, rng: np.random.Generator, steps: int, allowed: Flags | None = None
) -> tuple[Levels, float]:
    """The best route found from `start`, and its score. Only `allowed` features are added; any may be dropped."""
    row, best = start, float(score(start[None])[0])
    for _ in range(steps):
        moves = np.arange(len(encoding.features))
        if allowed is not None:
            moves = moves[allowed | (row[encoding.knob] == encoding.level)]
        if not len(moves):
            break
        moves = rng.permutation(moves)[:_MAX_MOVES]
        knobs = encoding.knob[moves]
        levels = np.where(row[knobs] == encoding.level[moves], 0, encoding.level[moves])
        singles = np.tile(row, (len(moves), 1))
        singles[np.arange(len(moves)), knobs] = levels
        single_scores = score(singles)
        # Take the best one, two, three... moves at once. Random pairs let one value be traded for another.
        order = np.argsort(-single_scores, kind="stable")[: np.clip(np.sum(single_scores > best), 2, 24)]
        runs = np.tile(row, (len(order), 1))
        for count, move in reversed(list(enumerate(order))):
            runs[count:, knobs[move]] = levels[move]
        one, other = rng.integers(len(moves), size=(2, _SWAPS if allowed is None else 0))
        swaps = singles[one]
        swaps[np.arange(len(one)), knobs[other]] = levels[other]
        candidates = np.vstack([runs, swaps])
        scores = score(candidates)
        if scores.max() <= best + 1e-9:
            break
        row, best = candidates[scores.argmax()], float(scores.max())
    return row, best
