"""The `detection` loss: the confident boxes that have no partner of the same place, class and score."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tuner.core.tensors import Tensors
from tuner.data.accuracy.layout import Columns, Detector
from tuner.data.accuracy.result import Answers
from tuner.data.elements import Array

MIN_OVERLAP = 0.75
"""Intersection over union, as in COCO's strict metric."""
_SMALL_BOX_MARGIN = 0.02
"""Of the image's side. A few pixels are much of a small box, so it need only overlap its partner as it would overlap
itself grown by this much. ImageNet's detection challenge allows 10 pixels in the same way."""
MAX_SCORE_CHANGE = 0.1
"""A partner need not be confident itself, so a score that moves from 0.26 to 0.24 loses no box."""
CONFIDENT = 0.25
"""The threshold at which YOLO reports a box."""
CONFIDENT_BESIDE_BACKGROUND = 0.5
"""Where one class means no object, a box counts once it is more likely than not."""
_MAX_EXTRAS_CHANGE = 0.1
"""The relL2 of a box's other fields, as loose as its score is."""
_MAX_CONFIDENT, _MAX_CANDIDATES = 1000, 3000
"""In one image, the highest scores first. Detectors keep at most 300 in the end."""


class _Boxes(NamedTuple):
    """The boxes of one image, the highest score first. A box comes once for each class that it may be."""

    corners: Array
    classes: Array
    scores: Array
    extras: Array
    side: float
    """About the image's, in the boxes' units: as far as the centre of any box reaches."""

    def take(self, chosen: Array | slice) -> "_Boxes":
        return _Boxes(self.corners[chosen], self.classes[chosen], self.scores[chosen], self.extras[chosen], self.side)


def confident_score(detector: Detector) -> float:
    if detector.background is None:
        return CONFIDENT
    return CONFIDENT_BESIDE_BACKGROUND


def match_boxes(outputs: Tensors, references: Tensors, detector: Detector) -> Answers:
    """Counts the confident boxes of both sides, so that a box which appears costs as much as one which is lost."""
    threshold = confident_score(detector)
    count = unmatched = 0
    for ours, theirs in zip(_images(outputs, detector), _images(references, detector), strict=True):
        for boxes, partners in ((ours, theirs), (theirs, ours)):
            confident = boxes.take(boxes.scores >= threshold).take(slice(_MAX_CONFIDENT))
            count += len(confident.scores)
            unmatched += _count_unmatched(confident, partners)
    return Answers(count, unmatched)


def _read(tensors: Tensors, detector: Detector, columns: Columns) -> Array:
    """As images, boxes and fields."""
    array = tensors[columns.output]
    array = array[..., None] if columns.axis is None else np.moveaxis(array, columns.axis, -1)
    images = len(tensors[detector.boxes.output]) if detector.is_batched else 1
    boxes = math.prod(array.shape[:-1]) // max(1, images)
    return array.reshape(images, boxes, array.shape[-1])[..., list(columns.fields)].astype(np.float32)


def _images(tensors: Tensors, detector: Detector) -> list[_Boxes]:
    corners = _read(tensors, detector, detector.boxes)
    if not detector.has_corners:
        centres, sizes = corners[..., :2], corners[..., 2:]
        corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)
    scores = _probabilities(tensors, detector)
    extras = _read(tensors, detector, detector.extras or replace(detector.boxes, fields=()))
    images = []
    for image in range(len(corners)):
        rows, classes = np.nonzero(scores[image] >= confident_score(detector) - MAX_SCORE_CHANGE)
        own_scores = scores[image, rows, classes]
        if detector.labels:
            classes = _read(tensors, detector, detector.labels)[image, rows, 0].round()
        centres = (corners[image, :, :2] + corners[image, :, 2:]) / 2
        side = float(centres.max(initial=0, where=np.isfinite(centres)))
        boxes = _Boxes(corners[image, rows], classes, own_scores, extras[image, rows], side)
        images.append(boxes.take(np.argsort(-own_scores, kind="stable")[:_MAX_CANDIDATES]))
    return images


def _probabilities(tensors: Tensors, detector: Detector) -> Array:
    scores = _read(tensors, detector, detector.scores)
    if detector.form == "logits" and detector.background is None:
        scores = (1 + np.tanh(scores / 2)) / 2
    elif detector.form == "logits":
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    if detector.background is not None:
        scores[..., detector.background] = 0
    if detector.objectness:
        scores *= _read(tensors, detector, detector.objectness)
    if detector.count:
        filled = tensors[detector.count].reshape(-1, 1)
        scores[np.arange(scores.shape[1]) >= filled] = 0
    return scores


def _count_unmatched(boxes: _Boxes, partners: _Boxes) -> int:
    # Imported here, since SciPy is slow to load and few models are detectors.
    from scipy.optimize import linear_sum_assignment

    matched = 0
    for label in np.unique(boxes.classes):
        is_same = _are_same(boxes.take(boxes.classes == label), partners.take(partners.classes == label))
        rows, columns = linear_sum_assignment(is_same, maximize=True)
        matched += int(is_same[rows, columns].sum())
    return len(boxes.scores) - matched


def _are_same(boxes: _Boxes, partners: _Boxes) -> Array:
    """For each pair of a box and a partner."""
    ours, theirs = boxes.corners[:, None], partners.corners[None]
    shared = _area(np.maximum(ours[..., :2], theirs[..., :2]), np.minimum(ours[..., 2:], theirs[..., 2:]))
    union = _area(ours[..., :2], ours[..., 2:]) + _area(theirs[..., :2], theirs[..., 2:]) - shared
    # The smaller side, so that a stray box of the engine's cannot loosen the rule.
    margin = _SMALL_BOX_MARGIN * min(boxes.side, partners.side)
    is_same: Array = shared >= _overlap_needed(ours, margin) * union
    is_same &= np.abs(boxes.scores[:, None] - partners.scores) <= MAX_SCORE_CHANGE
    rows, columns = np.nonzero(is_same)
    change = np.linalg.norm(boxes.extras[rows] - partners.extras[columns], axis=-1)
    is_same[rows, columns] = change <= _MAX_EXTRAS_CHANGE * np.linalg.norm(boxes.extras[rows], axis=-1)
    return is_same


def _overlap_needed(corners: Array, margin: float) -> Array:
    low, high = corners[..., :2], corners[..., 2:]
    own, grown = _area(low, high), _area(low, high + margin)
    share = np.divide(own, grown, out=np.ones_like(own), where=own > 0)
    needed: Array = np.minimum(MIN_OVERLAP, share)
    return needed


def _area(low: Array, high: Array) -> Array:
    sides = np.maximum(high - low, 0)
    area: Array = sides[..., 0] * sides[..., 1]
    return area
