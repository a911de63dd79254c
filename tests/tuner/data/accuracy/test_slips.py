"""Ordinary slips, under which a wrong engine would pass. Each is refused before any build, or read rightly."""

import numpy as np
import pytest

from tests.tuner.data.accuracy.test_kinds import model, normal, rule
from tests.tuner.data.samples.cases import parse_model, prepare, refusal
from tuner.core.errors import TunerError
from tuner.data.accuracy.rules import check_settings
from tuner.settings.forms import read_settings

SEARCH = {"tunePrecision": True, "accuracyConfidence": 0}


@pytest.mark.parametrize(
    ("algorithm", "epsilon", "offer"),
    [
        ("top1", 2, "give 0.02"),
        ("top1", 1, "give 0.01"),
        ("top1", 0.99, "give 0.01"),
        ("top1", 98, "give 0.02"),
        ("cos", 0.999, "give 0.001"),
        ("cos", 99.9, "give 0.001"),
        ("detection", 5, "give 0.05"),
        ("relL2", 1, "give 0.01"),
    ],
)
def test_an_epsilon_that_cannot_bind_is_refused_with_what_was_meant(tmp_path, algorithm, epsilon, offer):
    limit = {"accuracyAlgorithm": algorithm, "accuracyThreshold": epsilon}
    for flags in (limit, {"outputs": {"y": limit}}):
        with pytest.raises(TunerError, match=offer):
            check_settings(read_settings(flags, tmp_path))
    check_settings(read_settings(limit | {"accuracyThreshold": "inf"}, tmp_path))


@pytest.mark.parametrize(("algorithm", "loose", "tight"), [("lInf", 1, 0.01), ("l1", 0.1, 0.001), ("kl", 0.01, 1e-6)])
def test_an_epsilon_that_zeros_would_pass_is_refused(tmp_path, algorithm, loose, tight):
    path = model(tmp_path, "y = Tanh(h)", scale=0.02)
    assert "only zeros would pass" in refusal(path, **rule(algorithm, loose))
    prepare(path, **rule(algorithm, tight))


def test_top1_is_refused_where_the_background_alone_would_pass(tmp_path):
    weights = {"kernel": normal(2, 3, 1, 1), "bias": np.array([6, 0], "f")}
    path = model(tmp_path, "logits = Conv(x, kernel, bias)", (1, 3, 40, 40), "float[] logits", **weights)
    assert "never gave another would pass top1 ≤ 0.02" in refusal(path, **rule("top1", 0.02))
    prepare(path, **rule("top1", 1e-4))


def test_top1_is_refused_for_rows_that_always_rise(tmp_path):
    path = model(
        tmp_path, "p = Sigmoid(h)  c = CumSum(p, last)  y = Div(c, many)", (20, 32), last=1, many=np.float32(1e-4)
    )
    assert "relL2" in refusal(path, **rule("top1", 0.02))


@pytest.mark.parametrize("classes", [2, 100])
@pytest.mark.parametrize("slip", [np.flip, np.sort, lambda labels: np.roll(labels, 1), lambda labels: labels ^ 1])
def test_labels_that_the_model_gets_about_chance_on_are_refused(tmp_path, classes, slip):
    weights = normal(32, classes)
    path = model(tmp_path, "y = Identity(h)", (50, 32), w=weights)
    labels = np.concatenate([normal(50, 32, seed=seed) @ weights for seed in range(4)]).argmax(1)
    flags = {"loadInputs": "in", "loadLabels": "labels.txt", "accuracyThreshold": 0.02}
    np.savetxt(tmp_path / "labels.txt", slip(labels), "%d")
    assert "about chance" in refusal(path, **flags)
    labels[::4] ^= 1
    np.savetxt(tmp_path / "labels.txt", labels, "%d")
    assert prepare(path, **flags).plan.labelled == ("y",)


@pytest.mark.parametrize("stray", ["50.npy", "50.bin", "test_data_set_0/input_0.pb"])
def test_a_folder_of_mixed_sample_files_is_refused(tmp_path, stray):
    path = model(tmp_path, "y = Identity(h)")
    (tmp_path / "in/README.txt").write_text("Four samples.")
    (tmp_path / "in/about.json").write_text("{}")
    assert len(prepare(path, loadInputs="in").plan.samples) == 4
    (tmp_path / "in" / stray).parent.mkdir(exist_ok=True)
    (tmp_path / "in" / stray).touch()
    assert "mixes" in refusal(path, loadInputs="in")


@pytest.mark.parametrize(
    ("name", "shape", "kept", "padding"),
    [
        ("mask", (1, 12), 0, -1e4),
        ("mask", (1, 12), 0, -np.inf),
        ("mask", (1, 1, 1, 12), 0, np.finfo("f").min),
        ("mask", (1, 1, 12, 12), 0, -1e9),
        ("attention_mask", (1, 12), 1, 0),
        ("key_padding_mask", (1, 12), 0, 1),
    ],
)
@pytest.mark.parametrize("is_named", [True, False])
def test_a_mask_is_read_whichever_way_round_it_is(tmp_path, name, shape, kept, padding, is_named):
    graph = f"g (float[1,12,16] x, float[{','.join(map(str, shape))}] {name}) => (float[1,12,16] y) {{ y = Neg(x) }}"
    mask = np.broadcast_to(np.where(np.arange(12) < 8, kept, padding), shape).astype("f")
    np.savez(tmp_path / "in.npz", x=normal(1, 12, 16), **{name: mask})
    flags = {"loadInputs": "in.npz", "accuracyAlgorithm": "cos", "accuracyThreshold": 1e-6}
    # With a row for each query it may be no padding at all, so it applies only when it is named.
    if is_named or shape[-2] == 12:
        flags["accuracyMask"] = name
    prepared = prepare(parse_model(tmp_path, graph), **flags)

    def passes_with_zeros_at(position):
        checked = prepared.check_with(lambda outputs, number: outputs["y"][:, position].fill(0))
        return prepared.gate().passes(checked.overall)

    assert [passes_with_zeros_at(position) for position in (0, 7, 8, 11)] == [False, False, True, True]


def test_precision_is_not_searched_on_a_sample_that_gives_only_nan(tmp_path):
    path = model(tmp_path, "y = Identity(h)")
    np.savez(tmp_path / "in/sample2.npz", x=np.full((8, 32), np.nan, "f"))
    assert "On sample 2, the unchanged model gives only NaN" in refusal(path, **rule("cos", 0.01), **SEARCH)


def test_a_cache_that_varies_does_not_excuse_constant_logits(tmp_path):
    nodes = "logits = Mul(h, zero)  present = Neg(x)"
    path = model(tmp_path, nodes, outputs="float[] logits, float[] present", zero=np.float32(0))
    assert "'logits' is empty, constant or not a number" in refusal(path, **rule("cos", 0.01), **SEARCH)
