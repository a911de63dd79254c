"""Recognising a detector's outputs, in their usual forms.

- One tensor with a box and a score for each class in each row, as YOLO gives, with the rows on either axis.
- Boxes beside a tensor of logits or probabilities, as DETR and SSD give.
- Boxes, scores and labels after TopK or NonMaxSuppression, in one tensor or in several.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tuner.data.accuracy.detections import as_table
from tuner.data.accuracy.layout import Columns, Detector, Head
from tuner.data.elements import Array, family

References = Mapping[str, Sequence[Array]]
"""Each output's references on the first few samples."""

_BOX_NAME = re.compile(r"box|dets", re.IGNORECASE)
_BOX_FIELDS = 4
_MAX_PICKED_FIELDS = 7
"""A box, its score, its class and the number of its image."""
_NEARLY_ALL = 0.99
"""Of the rows. A few boxes of negligible score may be malformed."""
_PIXELS = 4
"""Boxes that reach beyond this are in pixels. Those in shares of the image end near 1."""


def find_detector(references: References, heads: Mapping[str, Head]) -> Detector | None:
    for name, arrays in references.items():
        if family(arrays[0].dtype) != "float" or not 2 <= arrays[0].ndim <= 3:
            continue
        if arrays[0].shape[-1] == _BOX_FIELDS:
            detector = _beside_its_scores(name, references, heads[name])
        else:
            detector = next(_with_its_scores(name, references, heads[name]), None)
        if detector is not None:
            return replace(detector, count=_count_output(detector, references))
    return None


def _rows(arrays: Sequence[Array], like: Sequence[Array]) -> Array:
    """The rows of all the samples in one table. `like` are the tensors that hold the boxes."""
    tables = []
    for array, boxes in zip(arrays, like, strict=True):
        table = as_table(array, boxes.shape[:-1])
        tables.append(table.reshape(table.shape[0] * table.shape[1], table.shape[2]).astype(np.float32))
    return np.concatenate(tables)


def _have_corners(boxes: Array) -> bool:
    return bool((boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() >= _NEARLY_ALL)


def _are_boxes(boxes: Array) -> bool:
    if not len(boxes) or _are_whole(boxes):
        return False
    return _have_corners(boxes) or bool((boxes[:, 2:] >= 0).all(axis=1).mean() >= _NEARLY_ALL)


def _are_whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def _are_probabilities(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _companions(name: str, references: References) -> Iterator[tuple[str, Array]]:
    """The other outputs that hold something for each of this one's rows, as tables."""
    boxes = references[name]
    for other, arrays in references.items():
        if other == name or family(arrays[0].dtype) not in ("float", "integer"):
            continue
        if len({array.shape[boxes[0].ndim - 1 :] for array in arrays}) > 1 or arrays[0].ndim > boxes[0].ndim:
            continue
        pairs = zip(arrays, boxes, strict=True)
        if all(array.shape[: own.ndim - 1] == own.shape[:-1] for array, own in pairs):
            yield other, _rows(arrays, boxes)


def _labels_beside(name: str, references: References) -> Columns | None:
    for other, table in _companions(name, references):
        if table.shape[1] == 1 and _are_whole(table):
            return Columns(other, (0,))
    return None


def _beside_its_scores(name: str, references: References, head: Head) -> Detector | None:
    boxes = _rows(references[name], references[name])
    if not _are_boxes(boxes):
        return None
    has_corners = _have_corners(boxes)
    if not (has_corners or head.picker or head.activation == "sigmoid" or _BOX_NAME.search(name)):
        return None
    box_columns = Columns(name, tuple(range(_BOX_FIELDS)))
    tables = dict(_companions(name, references))
    for other, table in tables.items():
        if table.shape[1] == 1 and _are_probabilities(table) and not _are_whole(table):
            return Detector(
                box_columns, Columns(other, (0,)), _labels_beside(name, references), has_corners=has_corners
            )
    # With one box to an image, the model is a classifier that also locates.
    if references[name][0].ndim < 3:
        return None
    for other, table in tables.items():
        if not _are_whole(table):
            detector = Detector(box_columns, Columns(other, tuple(range(table.shape[1]))), has_corners=has_corners)
            return _with_form_of_scores(detector, table)
    return None


def _with_form_of_scores(detector: Detector, scores: Array) -> Detector:
    """Most rows hold no object. Under a softmax, the first or the last class says so by being the largest."""
    if _are_probabilities(scores):
        if not np.allclose(scores.sum(axis=1), 1, atol=0.01):
            return detector
        detector = replace(detector, form="probabilities")
    else:
        detector = replace(detector, form="logits")
    best = scores.argmax(axis=1)
    # Sigmoid logits say so by all being negative.
    is_softmax = scores.shape[1] > 1 and np.median(scores.max(axis=1)) > 0
    for background in (scores.shape[1] - 1, 0):
        if is_softmax and np.mean(best == background) > 0.5:
            return replace(detector, background=background)
    return detector


def _with_its_scores(name: str, references: References, head: Head) -> Iterator[Detector]:
    """Each way to read one tensor as boxes with their scores."""
    for fields_first in (False, True):
        arrays = list(references[name])
        if fields_first:
            arrays = [array.swapaxes(-1, -2) for array in arrays]
        fields = arrays[0].shape[-1]
        if fields <= _BOX_FIELDS or any(array.shape[-1] != fields for array in arrays):
            continue
        cuts = _cuts(head, arrays[0].ndim - 1 - fields_first)
        table = _rows(arrays, arrays)
        detector = None
        if fields <= _MAX_PICKED_FIELDS and not fields_first:
            detector = _picked_rows(name, table, _labels_beside(name, references))
        if detector is None:
            detector = _scores_for_each_class(name, table, cuts)
        if detector is None:
            continue
        boxes = table[:, list(detector.boxes.fields)]
        # Without one of these signs, any tensor of probabilities would pass for boxes and scores.
        if boxes.max() > _PIXELS or _BOX_FIELDS in cuts or (head.picker and detector.labels):
            yield replace(detector, fields_first=fields_first, has_corners=_have_corners(boxes))


def _cuts(head: Head, axis: int) -> list[int]:
    """Where the graph joined parts along the axis."""
    for split in head.joins:
        if split.axis == axis:
            return [int(place) + 1 for place in np.flatnonzero(np.diff(split.part_of))]
    return []


def _picked_rows(name: str, table: Array, labels: Columns | None) -> Detector | None:
    """A box, one score and a class in each row, in whichever order."""
    fields = range(table.shape[1])
    for start in range(table.shape[1] - _BOX_FIELDS + 1):
        box_fields = fields[start : start + _BOX_FIELDS]
        others = [field for field in fields if field not in box_fields]
        whole = [field for field in others if _are_whole(table[:, field])]
        scores = [field for field in others if field not in whole]
        if len(scores) != 1 or not _are_probabilities(table[:, scores]) or not (whole or labels):
            continue
        if not _are_boxes(table[:, box_fields]) or not _have_corners(table[:, box_fields]):
            continue
        detector = Detector(Columns(name, tuple(box_fields)), Columns(name, tuple(scores)), labels)
        if whole:
            detector = replace(detector, labels=Columns(name, (whole[-1],)), extras=Columns(name, tuple(whole[:-1])))
        return detector
    return None


def _scores_for_each_class(name: str, table: Array, cuts: list[int]) -> Detector | None:
    """A box, perhaps its objectness, a score for each class, and then anything else."""
    if not _are_boxes(table[:, :_BOX_FIELDS]):
        return None
    is_probability = [_are_probabilities(column) for column in table.T]
    end = _BOX_FIELDS
    while end < table.shape[1] and is_probability[end]:
        end += 1
    if not table[:, _BOX_FIELDS:end].any():
        return None
    detector = Detector(
        Columns(name, tuple(range(_BOX_FIELDS))),
        Columns(name, tuple(range(_BOX_FIELDS, end))),
        extras=Columns(name, tuple(range(end, table.shape[1]))),
    )
    if not _has_objectness(table[:, _BOX_FIELDS:end], cuts):
        return detector
    classes = Columns(name, tuple(range(_BOX_FIELDS + 1, end)))
    return replace(detector, objectness=Columns(name, (_BOX_FIELDS,)), scores=classes)


def _has_objectness(scores: Array, cuts: list[int]) -> bool:
    """Classes that are conditional on an object sum to about 1 even in the many rows that hold none."""
    if scores.shape[1] < 2:
        return False
    if _BOX_FIELDS + 1 in cuts or (scores[:, 0] == 1).all():
        return True
    is_laid_out_as_yolov5 = cuts == [2, _BOX_FIELDS]
    return is_laid_out_as_yolov5 and bool(np.median(scores[:, 1:].sum(axis=1)) > 0.5)


def _count_output(detector: Detector, references: References) -> str | None:
    """TensorRT's NMS plugins pad their rows, and say in one integer for each image how many are filled."""
    boxes = references[detector.boxes.output]
    if detector.labels is None or boxes[0].ndim < 3:
        return None
    for name, arrays in references.items():
        is_one_for_each = all(array.size == len(own) for array, own in zip(arrays, boxes, strict=True))
        is_named = re.search("num|count|valid", name, re.IGNORECASE)
        if name not in detector.outputs and is_one_for_each and is_named and _are_whole(arrays[0]):
            return name
    return None
