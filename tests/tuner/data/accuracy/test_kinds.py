"""No part of an output hides behind another, and a loss that cannot see an output is refused."""

import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax

from tests.tuner.data.samples.cases import parse_model, prepare, refusal, save_samples
from tuner.data.accuracy.defaults import with_default_losses
from tuner.data.accuracy.rules import check_settings


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "f")


def model(folder, nodes, shape=(8, 32), outputs="float[] y", scale=1, **weights):
    """`nodes` make the outputs from `h`, a layer of 100 outputs, or straight from `x`."""
    save_samples(folder / "in", [normal(*shape, seed=seed) * scale for seed in range(4)])
    weights = {"w": normal(shape[-1], 100) / 3} | weights
    graph = f"g (float[{','.join(map(str, shape))}] x) => ({outputs}) {{ h = MatMul(x, w)  {nodes} }}"
    return parse_model(folder, graph, **{name: np.asarray(array) for name, array in weights.items()})


def rule(algorithm, epsilon):
    return {"loadInputs": "in", "accuracyAlgorithm": algorithm, "accuracyThreshold": epsilon}


def loss_with(prepared, change, name="y"):
    """`change` gives the output from its reference."""

    def changed(outputs, number):
        outputs[name] = change(outputs[name]).astype("f")

    return prepared.gate().loss(prepared.check_with(changed).overall)[name]


def blurred(size):
    return lambda y: y + size * normal(*y.shape, seed=9)


@pytest.mark.parametrize(
    "offset",
    [
        np.full(100, -70, "f"),
        np.full(100, 5000, "f"),
        np.linspace(-200, 200, 8, dtype="f")[:, None],
        np.repeat(np.array([0, -70], "f"), 50),
        np.repeat(np.array([0, -1e4], "f"), [95, 5]),
    ],
    ids=["shared", "huge", "of each row", "of half the classes", "banned classes"],
)
@pytest.mark.parametrize(("algorithm", "plain"), [("cos", 0.03), ("relL2", 0.25)])
@pytest.mark.parametrize("name", ["y", "logits"])
def test_an_offset_does_not_count(tmp_path, offset, algorithm, plain, name):
    """`plain` is about the loss with no offset."""
    path = model(tmp_path, f"{name} = Add(h, offset)", outputs=f"float[] {name}", offset=offset)
    assert plain < loss_with(prepare(path, **rule(algorithm, 1e-3)), blurred(0.5), name) < 3 * plain


def test_the_offset_of_one_quantity_does_not_hide_its_errors(tmp_path):
    weather = np.array([290, 1013, 180], "f")
    prepared = prepare(model(tmp_path, "y = Add(h, usual)", w=normal(32, 3) / 6, usual=weather), **rule("relL2", 0.01))
    assert loss_with(prepared, blurred(0.5)) > 0.3


@pytest.mark.parametrize("shape", [(32, 32), (1, 32, 32), (32, 1, 32)])
def test_one_large_row_does_not_hide_the_others(tmp_path, shape):
    sizes = np.where(np.arange(32) == 5, 60, 1).astype("f").reshape(*shape[:-1], 1)
    prepared = prepare(model(tmp_path, "y = Identity(h)", shape, scale=sizes), **rule("cos", 0.01))
    assert loss_with(prepared, blurred(0.5)) > 0.025


@pytest.mark.parametrize("nodes", ["y = Mul(h, sizes)", "big = Mul(x, loud)  y = Concat<axis=1>(big, h)"])
def test_large_columns_do_not_hide_the_others(tmp_path, nodes):
    sizes = np.where(np.arange(100) < 4, 600, 1).astype("f")
    prepared = prepare(model(tmp_path, nodes, sizes=sizes, loud=np.float32(600)), **rule("cos", 0.01))
    assert loss_with(prepared, blurred(0.5)) > 0.025


def test_one_wrong_entry_of_a_batch_fails(tmp_path):
    prepared = prepare(model(tmp_path, "y = Tanh(h)", (64, 32)), **rule("cos", 0.05))
    assert loss_with(prepared, lambda y: np.concatenate([y[:1], y[:1], y[2:]])) > 0.5


@pytest.mark.parametrize(
    ("nodes", "function"),
    [
        ("y = Identity(h)", lambda logits: logits),
        ("y = Softmax(h)", lambda logits: softmax(logits, -1)),
        ("y = LogSoftmax(h)", lambda logits: log_softmax(logits, -1)),
        ("p = Softmax(h)  y = Log(p)", lambda logits: log_softmax(logits, -1)),
        ("p = Softmax(h)  y = Mul(p, percent)", lambda logits: 100 * softmax(logits, -1)),
        ("e = Exp(h)  s = ReduceSum(e, last)  y = Div(e, s)", lambda logits: softmax(logits, -1)),
    ],
)
def test_kl_is_the_same_before_and_after_a_softmax(tmp_path, nodes, function):
    prepared = prepare(model(tmp_path, nodes, percent=np.float32(100), last=[1]), **rule("kl", 0.01))
    logits = [prepared.inputs(index)["x"] @ (normal(32, 100) / 3) for index in range(4)]
    ours = [blurred(0.5)(each) for each in logits]
    accuracy = prepared.check_with(lambda outputs, number: outputs.update(y=function(ours[number]))).overall
    expected = rel_entr(softmax(logits, -1), softmax(ours, -1)).sum(-1).mean()
    assert prepared.gate().loss(accuracy)["y"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sigmoid(h)",
        "p = Sigmoid(h)  y = Clip(p, least)",
        "n = Neg(h)  e = Exp(n)  s = Add(e, one)  y = Reciprocal(s)",
    ],
)
@pytest.mark.parametrize("algorithm", ["kl", "top1"])
def test_each_label_of_a_sigmoid_counts(tmp_path, nodes, algorithm):
    constants = {"least": np.float32(1e-6), "one": np.float32(1)}
    prepared = prepare(model(tmp_path, nodes, **constants), **rule(algorithm, 0.01))

    def with_the_least_likely_label(y):
        return np.where(y == y.min(-1, keepdims=True), 0.6 * y.max(), y)

    assert loss_with(prepared, with_the_least_likely_label) > 0.5
    assert loss_with(prepared, lambda y: y * (1 - 1e-6)) < 1e-4


@pytest.mark.parametrize(
    "nodes",
    [
        "y, at = TopK(h, k)",
        "y, at = TopK<largest=0>(h, k)",
        "p = Softmax(h)  y, at = TopK(p, k)",
        "top, at = TopK(h, k)  y = Softmax(top)",
        "top, at = TopK<largest=0>(h, k)  y = Sigmoid(top)",
        "top, at = TopK(h, k)  y = GatherElements<axis=1>(h, at)",
    ],
)
def test_top1_is_refused_for_sorted_scores(tmp_path, nodes):
    assert "sorted scores" in refusal(model(tmp_path, nodes, k=[5]), **rule("top1", 0.02))


def test_top1_judges_the_classes_beside_sorted_scores(tmp_path):
    prepared = prepare(
        model(tmp_path, "y, at = TopK(h, k)", outputs="float[] y, int64[] at", k=[5]), **rule("top1", 0.02)
    )
    accuracy = prepared.check_with(lambda outputs, number: outputs.update(at=outputs["at"][:, ::-1])).overall
    assert prepared.gate().loss(accuracy) == {"at": 0.8}


RMS_NORM = """
    square = Mul(h, h)  mean = ReduceMean<axes=[-1]>(square)  root = Sqrt(mean)  inverse = Reciprocal(root)
    n = Mul(h, inverse)  y = Mul(gain, n)
"""
LAYER_NORM = """
    mean = ReduceMean<axes=[-1]>(h)  c = Sub(h, mean)  square = Mul(c, c)  variance = ReduceMean<axes=[-1]>(square)
    deviation = Sqrt(variance)  n = Div(c, deviation)  y = Mul(n, gain)
"""


@pytest.mark.parametrize("nodes", ["y = LayerNormalization(h, gain)", LAYER_NORM, RMS_NORM, "y = LpNormalization(h)"])
@pytest.mark.parametrize("algorithm", ["kl", "top1"])
def test_a_loss_for_classes_is_refused_for_normalised_features(tmp_path, nodes, algorithm):
    message = refusal(model(tmp_path, nodes, gain=np.full(100, 2, "f")), **rule(algorithm, 0.02))
    assert "Use --accuracyAlgorithm cos" in message


@pytest.mark.parametrize(
    ("nodes", "axis"),
    [
        ("y = Conv(x, kernel)", 1),
        ("c = Conv(x, kernel)  y = Softmax<axis=1>(c)", 1),
        ("c = Conv(x, kernel)  y = LogSoftmax<axis=1>(c)", 1),
        ("c = Conv(x, kernel)  y = Resize(c, , twice)", 1),
        ("c = Conv(x, kernel)  y = Add(c, c)", 1),
        ("c = Conv(x, kernel)  y = Transpose<perm=[0,2,3,1]>(c)", 3),
        ("c = Conv(x, kernel)  t = Transpose<perm=[0,2,3,1]>(c)  y = Softmax(t)", 3),
        ("c = Conv(x, kernel)  d = Add(c, c)  y = Transpose<perm=[0,2,3,1]>(d)", 3),
        ("c = Conv(x, kernel)  y = Reshape(c, flat)", 1),
    ],
)
@pytest.mark.parametrize("classes", [5, 12])
def test_the_classes_of_a_segmentation_are_found_on_any_axis(tmp_path, nodes, axis, classes):
    weights = {"kernel": normal(classes, 3, 1, 1), "twice": np.array([1, 1, 2, 2], "f"), "flat": [1, classes, -1]}
    prepared = prepare(model(tmp_path, nodes, (1, 3, 12, 12), **weights), **rule("top1", 0.02))
    references = [prepared.references(index)["y"] for index in range(4)]
    changed = [blurred(0.1)(each).argmax(axis) != each.argmax(axis) for each in references]
    assert loss_with(prepared, blurred(0.1)) == pytest.approx(np.mean(changed))


def test_a_mask_of_one_channel_is_judged_pixel_by_pixel(tmp_path):
    nodes = "c = Conv(x, kernel)  y = Sigmoid(c)"
    prepared = prepare(model(tmp_path, nodes, (1, 3, 12, 12), kernel=normal(1, 3, 1, 1)), **rule("top1", 0.02))
    references = np.array([prepared.references(index)["y"] for index in range(4)])
    lost = np.mean((references > 0.5) & (references * 0.9 <= 0.5))
    assert loss_with(prepared, lambda y: y * 0.9) == pytest.approx(lost)


@pytest.mark.parametrize(
    ("nodes", "name", "weights", "expected"),
    [
        ("y = Identity(h)", "logits", normal(32, 100), ("kl", 0.002)),
        ("y = Softmax(h)", "output", normal(32, 100), ("kl", 0.002)),
        ("y = Sigmoid(h)", "output", normal(32, 100), ("kl", 0.002)),
        ("y = Identity(h)", "logits", normal(32, 25_000), ("kl", 0.01)),
        ("y = Identity(h)", "logits", normal(32, 100) / 1000, ("cos", 0.001)),
        ("y = LpNormalization(h)", "logits", normal(32, 100), ("cos", 0.001)),
        ("y = Tanh(h)", "output", normal(32, 100), ("cos", 0.001)),
        ("y = Identity(h)", "price", normal(32, 1), ("relL2", 0.02)),
        ("y = Tanh(h)", "audio", normal(32, 4000), ("spectral", 1)),
    ],
)
def test_each_output_has_a_loss_that_suits_it(tmp_path, nodes, name, weights, expected):
    path = model(tmp_path, nodes.replace("y =", f"{name} ="), (1, 32), f"float[] {name}", w=weights)
    prepared = prepare(path, loadInputs="in", tunePrecision=True)
    chosen = with_default_losses(prepared.settings, prepared.plan.layout.kinds)
    assert (chosen.accuracy_algorithm, chosen.accuracy_threshold) == expected
    assert f"{expected[0]} ≤ {expected[1]:g}" in prepared.notes


@pytest.mark.parametrize(
    ("algorithm", "classes", "epsilon"), [("kl", 100, 0.002), ("kl", 25_000, 0.01), ("cos", 100, 0.001)]
)
def test_a_loss_that_is_given_no_epsilon_takes_its_usual_one(tmp_path, algorithm, classes, epsilon):
    path = model(tmp_path, "logits = Identity(h)", (1, 32), "float[] logits", w=normal(32, classes))
    prepared = prepare(path, loadInputs="in", tunePrecision=True, accuracyAlgorithm=algorithm)
    check_settings(prepared.settings)
    chosen = with_default_losses(prepared.settings, prepared.plan.layout.kinds)
    assert (chosen.accuracy_algorithm, chosen.accuracy_threshold) == (algorithm, epsilon)
    assert f"No ε was given, so routes must keep {algorithm} ≤ {epsilon:g}" in prepared.notes
