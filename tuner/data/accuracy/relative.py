"""cos and relL2 of each piece of an output that a user reads by itself.

Over a whole tensor, both weigh values by their size. So an offset, one large row, or boxes in pixels would hide what
happens to the rest. Here each entry of the batch and each part is measured alone, with any offset taken out.

The rows within an entry, such as a passage's tokens, are not: they are read together, and the worst of hundreds of
them is several times their mean even in a sound engine. A row that is far larger than the others is scaled down.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tuner.data.accuracy.layout import Level, OutputLayout
from tuner.data.accuracy.parts import take_part
from tuner.data.elements import Array

BANNED_LOGIT = 1000
"""A logit this far below its row's largest has been masked out. Masks add -1e4 or less."""
_NEGLIGIBLE_LOGIT, _TIMES_THE_LEAD = 30, 10
"""A class counts for nothing where its probability is below e^-30 of the best one's, and its logit is also ten times as
far behind as the best tenth are. No bell-shaped row has such a logit, so a bias has put it there."""
_MIN_ENTRY = 16
"""Values. A smaller entry is often near zero by chance, so the whole batch is then measured as one."""
_MIN_DIRECTION = 4
"""Values. Fewer have hardly any direction, so cos is taken as for an error at right angles: relL2² / 2."""
_QUIETEST_ENTRY = 0.01**2
"""Of the median entry's energy. The error of a quieter one, such as silence, is measured against this much."""
_LOUDEST_ROW = 2**2
"""Times the energy of the row at the upper quartile."""
_ONE_EVEN_CHANCE = 0.5**2
"""The least energy against which probabilities are measured, since 1e-6 in place of 1e-7 changes nothing."""
_ROUNDING = 2.0**-22
"""Four units in the last place of float32: an error that an offset causes merely by being stored."""
_CHUNK = 1 << 16


class _Energies(NamedTuple):
    """Sums of squares, and the number of values in each."""

    error: Array
    actual: Array
    reference: Array
    size: Array


def worst_piece(actual: Array, reference: Array, keep: Array | None, layout: OutputLayout) -> dict[str, float]:
    """`keep` marks the positions that count, over the leading axes. Any classes are on the last axis."""
    is_counted = None
    if keep is not None:
        is_counted = np.broadcast_to(keep.reshape(keep.shape + (1,) * (reference.ndim - keep.ndim)), reference.shape)
    losses = [_piece_losses(actual, reference, is_counted, layout.level, _has_logits(layout))]
    for split in layout.splits:
        if reference.shape[split.axis : split.axis + 1] != (len(split.part_of),):
            continue
        for part, level in enumerate(split.levels):
            counted = None if is_counted is None else take_part(is_counted, split, part)
            ours, theirs = take_part(actual, split, part), take_part(reference, split, part)
            losses.append(_piece_losses(ours, theirs, counted, level, is_logits=False))
    cosines, distances = zip(*losses, strict=True)
    return {"cos": max(cosines), "relL2": max(distances)}


def _has_logits(layout: OutputLayout) -> bool:
    return layout.is_logits and layout.scores is not None and layout.scores.form == "logits"


def _piece_losses(
    actual: Array, reference: Array, is_counted: Array | None, level: Level, is_logits: bool
) -> tuple[float, float]:
    if not reference.size:
        return 0.0, 0.0
    entries, rows, width = _as_rows(reference.shape, is_logits)
    chunks = list(_row_energies(actual, reference, is_counted, width, level, is_logits))
    by_row = _Energies(*(np.concatenate(column).reshape(entries, rows) for column in zip(*chunks, strict=True)))
    least = _ONE_EVEN_CHANCE if level.is_probability else 0.0
    by_entry = _entry_energies(by_row, least)
    floor = np.maximum(least, _QUIETEST_ENTRY * _quantile_above_zero(by_entry.reference, 0.5))
    has_direction = by_entry.size >= _MIN_DIRECTION
    floor = np.where(has_direction, floor, np.maximum(floor, by_entry.size * level.mean_square))
    squared_distances = by_entry.error / np.maximum(by_entry.reference, floor)
    cosines = np.where(
        has_direction & (by_entry.reference >= floor), _cosine_distances(by_entry), squared_distances / 2
    )
    # What is not finite here, such as a reference of zeros, is left to the loss over the whole tensor.
    is_measured = np.isfinite(squared_distances)
    cosine = min(2.0, float(cosines.max(initial=0, where=is_measured)))
    return cosine, math.sqrt(squared_distances.max(initial=0, where=is_measured))


def _as_rows(shape: tuple[int, ...], is_logits: bool) -> tuple[int, int, int]:
    """The numbers of entries, of rows in each, and of values in a row. A feature map's rows are its channels."""
    size = math.prod(shape)
    if len(shape) < 2:
        return 1, 1, size
    width = shape[-1]
    if len(shape) > 3 and not is_logits:
        width = math.prod(shape[2:])
    entries = shape[0]
    if size // entries < _MIN_ENTRY:
        entries = 1
    return entries, size // entries // width, width


def _row_energies(
    actual: Array, reference: Array, is_counted: Array | None, width: int, level: Level, is_logits: bool
) -> Iterator[_Energies]:
    """A few rows at a time, in double precision."""
    actual, reference = actual.reshape(-1, width), reference.reshape(-1, width)
    if is_counted is not None:
        is_counted = is_counted.reshape(-1, width)
    step = max(1, _CHUNK // width)
    for start in range(0, len(reference), step):
        rows = slice(start, start + step)
        ours, theirs = actual[rows].astype(np.float64), reference[rows].astype(np.float64)
        counts = np.isfinite(theirs)
        if is_counted is not None:
            counts &= is_counted[rows]
        if is_logits:
            banned_below = _banned_below(np.where(counts, theirs, -math.inf))
            counts &= (theirs > banned_below) | (ours > banned_below)
        yield _energies(ours, theirs, counts, level.offset, is_logits)


def _banned_below(logits: Array) -> Array:
    """For each row, the logit below which a class has been suppressed."""
    best: Array = logits.max(axis=1, keepdims=True)
    if (logits >= best - _NEGLIGIBLE_LOGIT).all():
        return best - BANNED_LOGIT
    # At least the runner-up, so that a row of few classes keeps two.
    place = max(0, logits.shape[1] - max(2, logits.shape[1] // 10))
    lead = best - np.partition(logits, place, axis=1)[:, place, None]
    limits: Array = best - np.clip(_TIMES_THE_LEAD * lead, _NEGLIGIBLE_LOGIT, BANNED_LOGIT)
    return limits


def _energies(ours: Array, theirs: Array, counts: Array, offset: float, is_logits: bool) -> _Energies:
    is_left_out = ~counts
    count = counts.sum(axis=1)
    rounding: Array | float = 0.0
    ours[is_left_out] = theirs[is_left_out] = 0
    if is_logits or offset:
        rounding = _ROUNDING**2 * _squares(theirs)
        for values in (ours, theirs):
            if is_logits:
                # A softmax ignores whatever all of a row's logits share.
                values -= (values.sum(axis=1) / np.maximum(count, 1))[:, None]
            else:
                values -= offset
            values[is_left_out] = 0
    error = np.maximum(_squares(ours - theirs) - rounding, 0)
    return _Energies(error, _squares(ours), _squares(theirs), count)


def _squares(rows: Array) -> Array:
    # Not BLAS, whose threads would still be spinning when the engine is timed.
    sums: Array = np.einsum("ij,ij->i", rows, rows)
    return sums


def _entry_energies(by_row: _Energies, least: float) -> _Energies:
    loudest = max(least, _LOUDEST_ROW * _quantile_above_zero(by_row.reference, 0.75))
    weights = np.where(by_row.reference > loudest, loudest / by_row.reference, 1.0)
    return _Energies(
        (weights * by_row.error).sum(axis=1),
        (weights * by_row.actual).sum(axis=1),
        (weights * by_row.reference).sum(axis=1),
        by_row.size.sum(axis=1),
    )


def _quantile_above_zero(energies: Array, share: float) -> float:
    ranked = np.sort(energies[energies > 0])
    if not ranked.size:
        return 0.0
    return float(ranked[int(share * (ranked.size - 1))])


def _cosine_distances(energies: _Energies) -> Array:
    """By the law of cosines, which keeps its digits where the two are close."""
    ours, theirs = np.sqrt(energies.actual), np.sqrt(energies.reference)
    distances = (energies.error - (ours - theirs) ** 2) / (2 * ours * theirs)
    return np.where(ours > 0, distances, 1.0)
