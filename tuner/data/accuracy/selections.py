"""Rows that TopK or NonMaxSuppression has picked. A small error reorders them, so they are matched up first."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tuner.core.tensors import Tensors
from tuner.data.accuracy.layout import Columns, Detector, Head, Selection
from tuner.data.elements import Array, family

_MAX_ROWS = 5000
"""Matching takes memory for each pair of rows."""
_MAX_MATCHED_FIELDS = 512
"""Of each output. Matching takes time for each field, and a mask has thousands."""
_ANOTHER_ROW = 25
"""Times the median squared distance of a pair. A pair five times as far apart is two different rows."""
_SCORE_MARGIN = 2
"""Times the largest error of a score. Two rows can change places when each moves by that error."""


def find_selection(
    references: Mapping[str, Sequence[Array]], heads: Mapping[str, Head], detector: Detector | None
) -> Selection | None:
    first = _picked_outputs(references, heads, detector)
    tables = [name for name in first if _is_table(first[name], heads[name])]
    if not tables:
        return None
    table = min(tables, key=lambda name: first[name].ndim)
    if detector is not None and detector.boxes.output in tables:
        table = detector.boxes.output
    rows = first[table].shape[:-1]
    lowest_rank = min(first.values(), key=np.ndim)
    if lowest_rank.ndim < first[table].ndim:
        rows = lowest_rank.shape
    elif detector is None and not heads[table].joins and first[table].ndim < 3:
        return None
    names = tuple(name for name in first if first[name].shape[: len(rows)] == rows)
    ranked_by = None
    if all(heads[name].picker == "top-k" for name in names):
        ranked_by = _sorted_column({name: first[name] for name in names}, rows)
    return Selection(names, len(rows) - 1, ranked_by)


def _picked_outputs(
    references: Mapping[str, Sequence[Array]], heads: Mapping[str, Head], detector: Detector | None
) -> Tensors:
    """The first reference of each output that has picked rows."""
    picked = {name for name in references if heads[name].picker}
    if detector is not None and detector.labels is not None:
        picked.update(detector.outputs)
        picked.discard(detector.count)
    first = {}
    for name, arrays in references.items():
        if name in picked and arrays[0].ndim:
            first[name] = arrays[0]
    return first


def _is_table(array: Array, head: Head) -> bool:
    """The order of a classifier's best scores is itself the answer. Only rows that carry more, such as boxes, move."""
    if head.activation == "top-k" or head.index:
        return False
    return family(array.dtype) == "float" and array.ndim > 1


def _as_table(array: Array, rows: tuple[int, ...]) -> Array:
    """As entries of the batch, rows and fields. `rows` are the leading axes, of which the last runs over the rows."""
    fields = math.prod(array.shape[len(rows) :])
    return array.reshape(math.prod(rows[:-1]), rows[-1], fields)


def _sorted_column(tensors: Tensors, rows: tuple[int, ...]) -> Columns | None:
    for name, array in tensors.items():
        if family(array.dtype) != "float":
            continue
        steps = np.diff(_as_table(array, rows).astype(np.float64), axis=1)
        is_sorted = (steps <= 0).all(axis=(0, 1)) & (steps < 0).any(axis=(0, 1))
        if is_sorted.any():
            return Columns(name, (int(is_sorted.argmax()),))
    return None


def match_rows(outputs: Tensors, references: Tensors, selection: Selection) -> tuple[Tensors, Tensors]:
    """The selection's outputs and references, with each row beside its partner. Zeros stand for a missing one."""
    if not _are_comparable(outputs, references, selection):
        return {}, {}
    axis, first = selection.axis, selection.outputs[0]
    count = max(outputs[first].shape[axis], references[first].shape[axis])
    if not 0 < count <= _MAX_ROWS:
        return {}, {}
    rows = (*references[first].shape[:axis], count)
    ours = {name: _as_table(_padded(outputs[name], axis, count), rows) for name in selection.outputs}
    theirs = {name: _as_table(_padded(references[name], axis, count), rows) for name in selection.outputs}
    for entry in range(math.prod(rows[:-1])):
        our_entry = {name: table[entry] for name, table in ours.items()}
        their_entry = {name: table[entry] for name, table in theirs.items()}
        _reorder(our_entry, their_entry, selection.ranked_by)
    for name in selection.outputs:
        shape = (*rows, *references[name].shape[axis + 1 :])
        ours[name], theirs[name] = ours[name].reshape(shape), theirs[name].reshape(shape)
    return ours, theirs


def _are_comparable(outputs: Tensors, references: Tensors, selection: Selection) -> bool:
    """Whether the outputs differ from the references in nothing but their common number of rows."""
    axis = selection.axis
    counts = set()
    for name in selection.outputs:
        if name not in outputs:
            return False
        ours, theirs = outputs[name].shape, references[name].shape
        if len(ours) != len(theirs) or ours[:axis] != theirs[:axis] or ours[axis + 1 :] != theirs[axis + 1 :]:
            return False
        counts.add((ours[: axis + 1], theirs[: axis + 1]))
    return len(counts) == 1


def _padded(array: Array, axis: int, count: int) -> Array:
    padded = np.zeros((*array.shape[:axis], count, *array.shape[axis + 1 :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _reorder(ours: Tensors, theirs: Tensors, ranked_by: Columns | None) -> None:
    """Moves our rows in place."""
    # Imported here, since SciPy is slow to load and few models pick rows.
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    if all(np.array_equal(ours[name], theirs[name]) for name in theirs):
        return
    our_fields, their_fields = _fields(ours), _fields(theirs)
    spread = their_fields.std(axis=0)
    spread[spread == 0] = 1
    distances = cdist(their_fields / spread, our_fields / spread, "sqeuclidean")
    # The logarithm lets a row with no partner take any place, rather than push a chain of others out of theirs.
    typical = max(float(np.median(distances.min(axis=1))), 1e-12)
    places, partners = linear_sum_assignment(np.log1p(distances / typical))
    for table in ours.values():
        table[:] = table[partners]
    if ranked_by is not None:
        is_tie = _changed_at_the_cut(ours, theirs, distances[places, partners], ranked_by)
        for name, table in ours.items():
            table[is_tie] = theirs[name][is_tie]


def _fields(tables: Tensors) -> Array:
    fields = np.concatenate([table[:, :_MAX_MATCHED_FIELDS].astype(np.float64) for table in tables.values()], axis=1)
    finite: Array = np.nan_to_num(fields, posinf=0, neginf=0)
    return finite


def _changed_at_the_cut(ours: Tensors, theirs: Tensors, distances: Array, ranked_by: Columns) -> Array:
    """The rows that gave way to another whose score all but tied with the last that TopK keeps."""
    our_scores = ours[ranked_by.output][:, ranked_by.fields[0]].astype(np.float64)
    their_scores = theirs[ranked_by.output][:, ranked_by.fields[0]].astype(np.float64)
    is_another_row = distances > _ANOTHER_ROW * np.median(distances)
    margin = _SCORE_MARGIN * np.abs(our_scores - their_scores)[~is_another_row].max()
    is_at_the_cut = np.maximum(our_scores, their_scores) <= their_scores.min() + margin
    changed: Array = is_another_row & is_at_the_cut
    for table in ours.values():
        changed &= np.isfinite(table.astype(np.float64)).all(axis=1)
    return changed
