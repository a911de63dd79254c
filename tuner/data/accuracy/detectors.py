"""Recognising a detector's outputs, in their usual forms.

- One tensor with a box and a score for each class in each row, as YOLO gives, with the fields first or last.
- Boxes beside a tensor of logits or probabilities, as DETR and SSD give.
- Boxes, scores and labels after TopK or NonMaxSuppression, in one tensor or in several.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.data.accuracy.layout import Columns, Detector, Head
from tuner.data.elements import Array, family

References = Mapping[str, Sequence[Array]]
"""Each output's references on the first few samples."""

_BOX_NAME = re.compile(r"box|dets", re.IGNORECASE)
_COUNT_NAME = re.compile(r"num|count|valid", re.IGNORECASE)
_BOX_FIELDS = 4
_MAX_PICKED_FIELDS = 7
"""A box, its score, its class and the number of its image."""
_MIN_CANDIDATES = 100
"""DETR proposes this many boxes, and other detectors more. Fewer rows with no batch axis are a batch of images."""
_NEARLY_ALL = 0.99
"""Of the rows. A few boxes of negligible score may be malformed."""
_PIXELS = 4
"""Boxes that reach beyond this are in pixels. Those in shares of the image end near 1."""
_SUM_TOLERANCE = 0.01
"""Room for half precision."""


@dataclass(frozen=True)
class _Table:
    """One way to read an output as rows of fields."""

    output: str
    axis: int | None
    """Of the fields, as in `Columns`."""
    rank: int
    values: Array
    """The rows of all the samples."""
    rows: tuple[int, ...]
    """How many each sample has."""

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def columns(self, fields: Iterable[int] | None = None) -> Columns:
        if fields is None:
            fields = range(self.width)
        return Columns(self.output, tuple(fields), self.axis)


def find_detector(references: References, heads: Mapping[str, Head]) -> Detector | None:
    for name, arrays in references.items():
        if family(arrays[0].dtype) != "float" or not 2 <= arrays[0].ndim <= 4:
            continue
        for axis in _field_axes(arrays[0].ndim):
            if not _may_hold_boxes(arrays[0].shape[axis], heads[name]):
                continue
            table = _table(name, arrays, axis)
            if table is None or not len(table.values):
                continue
            if table.width == _BOX_FIELDS:
                detector = _beside_its_scores(table, references, heads[name])
            else:
                detector = _with_its_scores(table, references, heads[name])
            if detector is not None:
                detector = replace(detector, is_batched=table.rank > 2)
                return replace(detector, count=_count_output(detector, references))
    return None


def _field_axes(rank: int) -> tuple[int, ...]:
    """Fields come last, or else first after any batch axis."""
    if rank < 2:
        return ()
    return (rank - 1, 1) if rank > 2 else (1, 0)


def _may_hold_boxes(fields: int, head: Head) -> bool:
    """Straight from a layer, boxes and scores cannot both be in range. A ReLU's features may look so by chance."""
    is_one_layer = head.channels is not None and head.activation != "sigmoid"
    return fields == _BOX_FIELDS or (fields > _BOX_FIELDS and not is_one_layer)


def _table(name: str, arrays: Sequence[Array], axis: int | None) -> _Table | None:
    """None where the samples differ in their number of fields."""
    if axis is not None and len({array.shape[axis] for array in arrays}) > 1:
        return None
    parts = []
    for array in arrays:
        fields_last = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
        if not fields_last.shape[-1]:
            return None
        parts.append(fields_last.reshape(-1, fields_last.shape[-1]))
    values = np.concatenate(parts, dtype=np.float32)
    return _Table(name, axis, arrays[0].ndim, values, tuple(map(len, parts)))


def _have_corners(boxes: Array) -> bool:
    return bool((boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() >= _NEARLY_ALL)


def _are_boxes(boxes: Array) -> bool:
    if _are_whole(boxes):
        return False
    return _have_corners(boxes) or bool((boxes[:, 2:] >= 0).all(axis=1).mean() >= _NEARLY_ALL)


def _are_whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def _are_probabilities(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _companions(boxes: _Table, references: References) -> Iterator[_Table]:
    """The other outputs that hold something for each of the boxes."""
    for name, arrays in references.items():
        if name == boxes.output or family(arrays[0].dtype) not in ("float", "integer"):
            continue
        for axis in (None, *_field_axes(arrays[0].ndim)):
            width = 1 if axis is None else arrays[0].shape[axis]
            if any(array.size != rows * width for array, rows in zip(arrays, boxes.rows, strict=True)):
                continue
            table = _table(name, arrays, axis)
            if table is not None:
                yield table
                break


def _labels_beside(boxes: _Table, references: References) -> Columns | None:
    for table in _companions(boxes, references):
        if table.width == 1 and _are_whole(table.values):
            return table.columns()
    return None


def _beside_its_scores(boxes: _Table, references: References, head: Head) -> Detector | None:
    has_corners = _have_corners(boxes.values)
    is_named = bool(_BOX_NAME.search(boxes.output))
    # Corners may have been rounded to whole pixels.
    if not (_are_boxes(boxes.values) or (has_corners and is_named)):
        return None
    looks_like_boxes = has_corners or head.picker is not None or head.activation == "sigmoid"
    if boxes.rank > 3 and boxes.values.max() <= _PIXELS:
        looks_like_boxes = False  # it may be a picture of four channels
    if not (looks_like_boxes or is_named):
        return None
    tables = [table for table in _companions(boxes, references) if not _are_whole(table.values)]
    for table in tables:
        if table.width == 1 and _are_probabilities(table.values):
            labels = _labels_beside(boxes, references)
            return Detector(boxes.columns(), table.columns(), labels, has_corners=has_corners)
    # With one box to an image, the model is a classifier that also locates.
    is_one_to_an_image = boxes.rank == 2 and head.picker is None and max(boxes.rows) < _MIN_CANDIDATES
    if is_one_to_an_image or not tables:
        return None
    detector = Detector(boxes.columns(), tables[0].columns(), has_corners=has_corners)
    return _with_form_of_scores(detector, tables[0].values)


def _with_form_of_scores(detector: Detector, scores: Array) -> Detector:
    """Most rows hold no object. Under a softmax, the first or the last class says so by being the largest."""
    if not _are_probabilities(scores):
        detector = replace(detector, form="logits")
    elif np.allclose(scores.sum(axis=1), 1, atol=_SUM_TOLERANCE):
        detector = replace(detector, form="probabilities")
    else:
        return detector
    best = scores.argmax(axis=1)
    # Sigmoid logits say so by all being negative.
    is_softmax = scores.shape[1] > 1 and np.median(scores.max(axis=1)) > 0
    for background in (scores.shape[1] - 1, 0):
        if is_softmax and np.mean(best == background) > 0.5:
            return replace(detector, background=background)
    return detector


def _with_its_scores(table: _Table, references: References, head: Head) -> Detector | None:
    """Reads one tensor as boxes with their scores."""
    cuts = _cuts(head, table.axis)
    detector = None
    if table.width <= _MAX_PICKED_FIELDS and table.axis == table.rank - 1:
        detector = _picked_rows(table, _labels_beside(table, references))
    detector = detector or _boxes_then_scores(table, cuts) or _two_parts(table, cuts)
    if detector is None:
        return None
    fields = detector.boxes.fields
    boxes = table.values[:, list(fields)]
    is_joined_there = fields[0] in cuts or fields[-1] + 1 in cuts
    # Without one of these signs, any tensor of probabilities would pass for boxes and scores.
    if boxes.max() > _PIXELS or is_joined_there or (head.picker and detector.labels):
        return replace(detector, has_corners=_have_corners(boxes))
    return None


def _cuts(head: Head, axis: int | None) -> list[int]:
    """Where the graph joined parts along the axis."""
    for split in head.joins:
        if split.axis == axis:
            return [int(place) + 1 for place in np.flatnonzero(np.diff(split.part_of))]
    return []


def _picked_rows(table: _Table, labels: Columns | None) -> Detector | None:
    """A box, one score and a class in each row, in whichever order."""
    values, fields = table.values, range(table.width)
    readings = []
    for start in range(table.width - _BOX_FIELDS + 1):
        box_fields = fields[start : start + _BOX_FIELDS]
        others = [field for field in fields if field not in box_fields]
        whole = [field for field in others if _are_whole(values[:, field])]
        scores = [field for field in others if field not in whole]
        if len(scores) != 1 or not _are_probabilities(values[:, scores]) or not (whole or labels):
            continue
        if not _are_boxes(values[:, box_fields]):
            continue
        detector = Detector(table.columns(box_fields), table.columns(scores), labels)
        if whole:
            detector = replace(detector, labels=table.columns(whole[-1:]), extras=table.columns(whole[:-1]))
        readings.append(replace(detector, has_corners=_have_corners(values[:, box_fields])))
    # In shares of the image, a score beside three of the box's fields also looks like a centre and a size.
    readings.sort(key=lambda detector: not detector.has_corners)
    return next(iter(readings), None)


def _boxes_then_scores(table: _Table, cuts: list[int]) -> Detector | None:
    """A box, perhaps its objectness, a probability for each class, and then anything else."""
    values = table.values
    has_boxes_last = bool(cuts) and cuts[0] == table.width - _BOX_FIELDS and cuts[0] > _BOX_FIELDS
    if has_boxes_last or not _are_boxes(values[:, :_BOX_FIELDS]):
        return None
    end = _BOX_FIELDS
    while end < table.width and _are_probabilities(values[:, end]):
        end += 1
    scores = values[:, _BOX_FIELDS:end]
    if not scores.any():
        return None
    extras = table.columns(range(end, table.width))
    detector = Detector(table.columns(range(_BOX_FIELDS)), table.columns(range(_BOX_FIELDS, end)), extras=extras)
    if not _has_objectness(scores, cuts):
        return detector
    classes = table.columns(range(_BOX_FIELDS + 1, end))
    return replace(detector, objectness=table.columns([_BOX_FIELDS]), scores=classes)


def _has_objectness(scores: Array, cuts: list[int]) -> bool:
    """Classes that are conditional on an object sum to about 1 even in the many rows that hold none."""
    if scores.shape[1] < 2:
        return False
    if _BOX_FIELDS + 1 in cuts or (scores[:, 0] == 1).all():
        return True
    is_laid_out_as_yolov5 = cuts == [2, _BOX_FIELDS]
    return is_laid_out_as_yolov5 and bool(np.median(scores[:, 1:].sum(axis=1)) > 0.5)


def _two_parts(table: _Table, cuts: list[int]) -> Detector | None:
    """Boxes that the graph has joined to scores of any form, on either side."""
    if not cuts or (table.rank == 2 and max(table.rows) < _MIN_CANDIDATES):
        return None
    fields = range(table.width)
    readings = []
    if cuts[-1] == _BOX_FIELDS:
        readings.append((fields[:_BOX_FIELDS], fields[_BOX_FIELDS:]))
    if cuts[0] == table.width - _BOX_FIELDS:
        readings.append((fields[-_BOX_FIELDS:], fields[:-_BOX_FIELDS]))
    for boxes, scores in readings:
        if _are_boxes(table.values[:, boxes]):
            detector = Detector(table.columns(boxes), table.columns(scores))
            return _with_form_of_scores(detector, table.values[:, scores])
    return None


def _count_output(detector: Detector, references: References) -> str | None:
    """TensorRT's NMS plugins pad their rows, and say in one integer for each image how many are filled."""
    if detector.labels is None or not detector.is_batched:
        return None
    boxes = references[detector.boxes.output]
    for name, arrays in references.items():
        if name in detector.outputs or not _COUNT_NAME.search(name):
            continue
        is_one_for_each = all(array.size == len(own) for array, own in zip(arrays, boxes, strict=True))
        if is_one_for_each and _are_whole(arrays[0]):
            return name
    return None
