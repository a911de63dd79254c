"""One request must not change another's answer unseen."""

from dataclasses import replace

import numpy as np
import pytest

from tests.tuner.data.samples.cases import parse_model, prepare, save_samples
from tuner.backends.reference import reference_runner

RULE = {"backend": "onnxruntime", "loadInputs": "in", "accuracyAlgorithm": "cos", "accuracyThreshold": 1e-3}


def requests(folder, batch="batch", lengths=(3, 3, 3, 3), operator="Neg"):
    """The last is far louder than the others."""
    draw = np.random.default_rng(0)
    samples = [draw.standard_normal((1, length, 32), "f") for length in lengths]
    samples[-1] *= 100
    save_samples(folder / "in", samples)
    return parse_model(folder, f"g (float[{batch},seq,32] x) => (float[{batch},seq,32] y) {{ y = {operator}(x) }}")


def why_one_scale_fails(prepared):
    """The engine rounds its whole input to 8 bits with one scale."""
    run = reference_runner(prepared.model)

    def engine(inputs):
        step = np.abs(inputs["x"]).max() / 127
        return run({"x": (inputs["x"] / step).round() * step})

    prepared.plan = replace(prepared.plan, checks_batches=True)
    return prepared.gate().why(prepared.check(engine).overall)


@pytest.mark.parametrize("lengths", [(3, 3, 3, 3), (2, 3, 4, 5)])
def test_a_loud_request_fails_a_route_that_shares_its_scale(tmp_path, lengths):
    prepared = prepare(requests(tmp_path, lengths=lengths), **RULE)
    assert why_one_scale_fails(prepared).startswith("in a batch of several samples")


def test_references_from_another_runtime_do_not_stop_the_check(tmp_path):
    model = requests(tmp_path)
    references = [-1.01 * np.load(tmp_path / f"in/sample{index}.npz")["x"] for index in range(4)]
    save_samples(tmp_path / "out", references, name="y")
    assert why_one_scale_fails(prepare(model, **RULE, loadRefOutputs="out")).startswith("in a batch")


@pytest.mark.parametrize(
    ("model", "flags"),
    [({"batch": "1"}, {}), ({}, {"maxShapes": "x:1x3x32"}), ({"operator": "Softmax<axis=0>"}, {})],
    ids=["a fixed batch", "a batch of at most one", "a model that mixes its batch"],
)
def test_no_batch_is_made_where_requests_cannot_share_one(tmp_path, model, flags):
    assert prepare(requests(tmp_path, **model), **RULE, **flags).plan.batches.batches == ()


def test_a_dynamic_int8_route_is_checked_in_batches_and_weights_alone_are_not(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    requests(tmp_path)
    weights = np.random.default_rng(1).standard_normal((32, 64), "f")
    parse_model(tmp_path, "g (float[batch,3,32] x) => (float[batch,3,64] y) { y = MatMul(x, w) }", w=weights)
    flags = ["--model=model.onnx", "--iterations=1", "--duration=0", "--warmUp=0"]
    flags += [f"--{name}={value}" for name, value in RULE.items()]
    shared = cli("run", *flags, "--setBuildRoute=-precision:.*=int8")
    assert shared.code == 1 and "share an int8 scale" in shared.out
    assert cli("run", *flags, "--setBuildRoute=-precision:.*=w8").code == 0
