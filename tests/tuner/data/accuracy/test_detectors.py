"""Detectors in their usual forms: each is recognised, and judged by the boxes that it finds."""

import numpy as np
import pytest

from tests.tuner.data.samples.cases import parse_model, prepare, refusal
from tuner.backends.reference import reference_runner
from tuner.data.accuracy.detections import match_boxes
from tuner.data.accuracy.layout import Columns, Detector

ROWS, CLASSES, OBJECTS = 60, 12, 10
_INPUTS = f"float[1,{ROWS},4] raw, float[1,{ROWS},{CLASSES}] z"
_CONSTANTS = {
    "pixels": np.float32(640),
    "half": np.float32(0.5),
    "whole": np.float32(1),
    "halves": np.array([2, 2]),
    "last": np.array([2]),
    "zero": np.array([0]),
    "one": np.array([1]),
    "k": np.array([20]),
    "second": np.array(2),
    "first": np.array(1),
    "iou": np.array([0.7], "f"),
    "least": np.array([0.2], "f"),
    "no_object": np.full((1, ROWS, 1), 1, "f"),
    "grid": np.array([1, 4 + CLASSES, 6, 10]),
}
_DECODE = """
    unit = Sigmoid(raw)  centred = Mul(unit, pixels)  xy, wh = Split<axis=2>(centred, halves)  reach = Mul(wh, half)
    low = Sub(xy, reach)  high = Add(xy, reach)  corners = Concat<axis=2>(low, high)  p = Sigmoid(z)
    best = ReduceMax<axes=[2], keepdims=0>(p)  class = ArgMax<axis=2, keepdims=0>(p)
"""
_TOP_K = """
    top, at = TopK(best, k)  rows = Squeeze(at, zero)  top_corners = Gather<axis=1>(corners, rows)
    top_centred = Gather<axis=1>(centred, rows)  top_class = Gather<axis=1>(class, rows)
    top_column = Unsqueeze(top, last)  class_float = Cast<to=1>(top_class)  class_column = Unsqueeze(class_float, last)
"""
_SUPPRESS = """
    by_class = Transpose<perm=[0,2,1]>(p)  kept = NonMaxSuppression(corners, by_class, k, iou, least)
    rows = Gather<axis=1>(kept, second)  kept_class = Gather<axis=1>(kept, first)
    all_corners = Squeeze(corners, zero)  kept_corners = Gather(all_corners, rows)
    all_best = Squeeze(best, zero)  kept_best = Gather(all_best, rows)
"""
FORMS = {
    "YOLOv8": ("a", "both = Concat<axis=2>(centred, p)  a = Transpose<perm=[0,2,1]>(both)"),
    "rows first": ("a", "a = Concat<axis=2>(centred, p)"),
    "corners": ("a", "a = Concat<axis=2>(corners, p)"),
    "shares of the image": ("a", "a = Concat<axis=2>(unit, p)"),
    "scores before boxes": ("a", "a = Concat<axis=2>(p, corners)"),
    "logits beside boxes": ("a", "l = Mul(z, whole)  a = Concat<axis=2>(centred, l)"),
    "on a grid": ("a", "b = Concat<axis=2>(centred, p)  t = Transpose<perm=[0,2,1]>(b)  a = Reshape(t, grid)"),
    "objectness": ("a", "o = Unsqueeze(best, last)  c = Softmax(z)  a = Concat<axis=2>(centred, o, c)"),
    "key points": ("a", "a = Concat<axis=2>(centred, p, corners)"),
    "DETR": ("a, b", "l = Concat<axis=2>(z, no_object)  a = Add(l, half)  b = Identity(unit)"),
    "sigmoid logits": ("a, b", "a = Identity(z)  b = Identity(unit)"),
    "SSD": ("a, b", "l = Concat<axis=2>(no_object, z)  a = Softmax(l)  b = Identity(corners)"),
    "classes before rows": ("a, b", "a = Identity(corners)  b = Transpose<perm=[0,2,1]>(p)"),
    "fields first": ("a, b", "a = Transpose<perm=[0,2,1]>(centred)  b = Transpose<perm=[0,2,1]>(p)"),
    "boxes with a class axis": ("a, b", "a = Unsqueeze(corners, last)  b = Identity(p)"),
    "TopK": ("a, b, int64 c", _TOP_K + "a = Identity(top_corners)  b = Identity(top)  c = Identity(top_class)"),
    "TopK in one": ("a", _TOP_K + "a = Concat<axis=2>(top_corners, top_column, class_column)"),
    "TopK of centres": ("a", _TOP_K + "a = Concat<axis=2>(top_centred, top_column, class_column)"),
    "class first": ("a", _TOP_K + "a = Concat<axis=2>(class_column, top_column, top_corners)"),
    "labels apart": ("a, int64 b", _TOP_K + "a = Concat<axis=2>(top_corners, top_column)  b = Identity(top_class)"),
    "NMS": (
        "a, b, int64 c",
        _SUPPRESS + "a = Identity(kept_corners)  b = Identity(kept_best)  c = Identity(kept_class)",
    ),
}


def picture(seed, objects=OBJECTS):
    """The head's raw values. The first rows hold objects, and the rest hold none."""
    draw = np.random.default_rng(seed)
    z = draw.normal(-6, 0.7, (1, ROWS, CLASSES))
    z[0, np.arange(objects), draw.integers(0, CLASSES, objects)] = draw.uniform(2, 4, objects)
    raw = draw.normal(0, 0.8, (1, ROWS, 4)) - [0, 0, 1, 1]
    return {"raw": raw.astype("f"), "z": z.astype("f")}


def detector(folder, form, objects=OBJECTS):
    """The names of the outputs say nothing."""
    outputs, nodes = FORMS[form]
    typed = [name.replace(" ", "[] ") if " " in name else f"float[] {name}" for name in outputs.split(", ")]
    (folder / "in").mkdir()
    for seed in range(3):
        np.savez(folder / f"in/{seed}.npz", **picture(seed, objects))
    return parse_model(folder, f"g ({_INPUTS}) => ({', '.join(typed)}) {{ {_DECODE} {nodes} }}", **_CONSTANTS)


def rounded(raw, z):
    """Enough to reorder the rows that TopK keeps."""
    draw = np.random.default_rng(0)
    raw += draw.normal(0, 0.003, raw.shape)
    z += draw.normal(0, 0.1, z.shape)


def lose_objects(raw, z):
    z[0, :3] = -6


def invent_objects(raw, z):
    z[0, -3:, 0] = 3


def change_classes(raw, z):
    z[0, :3] = np.roll(z[0, :3], 1, axis=-1)


def move_boxes(raw, z):
    raw[0, :3, :2] += 0.8


def accuracy_with(prepared, change):
    run = reference_runner(prepared.model)

    def changed(inputs):
        inputs = {name: array.copy() for name, array in inputs.items()}
        change(**inputs)
        return run(inputs)

    return prepared.check(changed).overall


@pytest.mark.parametrize("form", FORMS)
def test_boxes_are_matched_by_place_class_and_score(tmp_path, form):
    prepared = prepare(detector(tmp_path, form), loadInputs="in", accuracyAlgorithm="detection", accuracyThreshold=0.05)
    gate = prepared.gate()
    assert set(prepared.plan.layout.kinds.values()) == {"detections"}
    sound = accuracy_with(prepared, rounded)
    assert (gate.why(sound), sound.answers["a"].count) == (None, 2 * 3 * OBJECTS)
    # Of each picture's ten boxes, three go unmatched on one side or on both.
    expected = {lose_objects: 3 / 17, invent_objects: 3 / 23, change_classes: 6 / 20, move_boxes: 6 / 20}
    for change, loss in expected.items():
        assert gate.loss(accuracy_with(prepared, change))["a"] == pytest.approx(loss), change.__name__


@pytest.mark.parametrize("form", ["YOLOv8", "scores before boxes", "on a grid", "TopK in one", "NMS"])
def test_boxes_in_pixels_do_not_hide_lost_scores_from_cos(tmp_path, form):
    prepared = prepare(detector(tmp_path, form), loadInputs="in", accuracyAlgorithm="cos", accuracyThreshold=0.01)

    def weaken_objects(raw, z):
        z[0, :5] -= 4

    assert "detection would count" in prepared.gate().why(accuracy_with(prepared, weaken_objects))


@pytest.mark.parametrize("form", ["YOLOv8", "DETR", "TopK in one"])
@pytest.mark.parametrize("algorithm", ["top1", "kl"])
def test_a_loss_for_classes_is_refused_for_a_detector(tmp_path, form, algorithm):
    message = refusal(detector(tmp_path, form), loadInputs="in", accuracyAlgorithm=algorithm, accuracyThreshold=0.02)
    assert "Use --accuracyAlgorithm detection" in message


@pytest.mark.parametrize("image", [1, 640])
@pytest.mark.parametrize(
    ("size", "shift", "changed"), [(0.02, 0.004, 0), (0.02, 0.015, 2), (0.2, 0.01, 0), (0.2, 0.04, 2)]
)
def test_a_small_box_may_move_by_more_of_its_size(image, size, shift, changed):
    layout = Detector(Columns("y", (0, 1, 2, 3)), Columns("y", (4,)))

    def found(centre):
        rows = np.array([[[centre, centre, size, size, 0.9], [1, 1, 0.1, 0.1, 0]]])
        return {"y": rows * [image, image, image, image, 1]}

    assert match_boxes(found(0.5 + shift), found(0.5), layout).changed == changed


def test_pictures_with_no_object_are_refused(tmp_path):
    model = detector(tmp_path, "YOLOv8", objects=0)
    assert "finds no box" in refusal(model, loadInputs="in", accuracyAlgorithm="detection", accuracyThreshold=0.05)


def test_scores_of_many_labels_are_no_detector(tmp_path):
    model = parse_model(tmp_path, "g (float[1,60,12] z) => (float[1,60,12] p) { p = Sigmoid(z) }")
    np.savez(tmp_path / "in.npz", z=picture(0)["z"])
    assert prepare(model, loadInputs="in.npz").plan.layout.detector is None
