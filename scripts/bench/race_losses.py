"""The losses of the race, written apart from the tuner's own. Each takes one input's outputs from both models."""

import numpy as np
from scipy.special import log_softmax, softmax

CONFIDENT, MIN_OVERLAP, MAX_SCORE_CHANGE = 0.5, 0.75, 0.1


def cos(exact: list[np.ndarray], found: list[np.ndarray]) -> float:
    pairs = ((a.ravel().astype(float), b.ravel().astype(float)) for a, b in zip(exact, found, strict=True))
    return max(1 - (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()) for a, b in pairs)


def top1(exact: list[np.ndarray], found: list[np.ndarray]) -> float:
    return float(np.mean(exact[0].argmax(-1) != found[0].argmax(-1)))


def kl(exact: list[np.ndarray], found: list[np.ndarray]) -> float:
    a, b = (log_softmax(each[0].astype(float), axis=-1) for each in (exact, found))
    return float((np.exp(a) * (a - b)).sum(-1).mean())


def detection(exact: list[np.ndarray], found: list[np.ndarray]) -> float:
    """For DETR's logits and boxes: the share of both sides' confident boxes that the other side lacks."""
    sides = [(softmax(logits[0], axis=-1)[:, :-1], boxes[0]) for logits, boxes in (exact, found)]
    missed = []
    for (scores, boxes), (other_scores, other_boxes) in (sides, sides[::-1]):
        for row, label in zip(*np.nonzero(scores >= CONFIDENT), strict=True):
            is_as_sure = np.abs(other_scores[:, label] - scores[row, label]) <= MAX_SCORE_CHANGE
            missed.append(not (is_as_sure & (_overlaps(boxes[row], other_boxes) >= MIN_OVERLAP)).any())
    return float(np.mean(missed)) if missed else 0.0


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of boxes given as centres and sizes."""
    lows = np.maximum(box[:2] - box[2:] / 2, others[:, :2] - others[:, 2:] / 2)
    highs = np.minimum(box[:2] + box[2:] / 2, others[:, :2] + others[:, 2:] / 2)
    shared = (highs - lows).clip(0).prod(1)
    return shared / (box[2:].prod() + others[:, 2:].prod(1) - shared)


LOSSES = {each.__name__: each for each in (cos, top1, kl, detection)}
BY_MEAN = ("detection", "kl", "top1")
"""The others pass where at most `MAX_BEYOND` of the inputs exceed ε, which is what the tuner promises."""
MAX_BEYOND = 0.05


def passes(algorithm: str, epsilon: float, losses: list[float], count: int) -> bool:
    """Whether `count` inputs may still pass, given the losses of the first of them."""
    if algorithm in BY_MEAN:
        return sum(losses) <= epsilon * count
    return sum(not loss <= epsilon for loss in losses) <= MAX_BEYOND * count
