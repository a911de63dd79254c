from collections import Counter

import numpy as np
import onnx
import pytest

import tuner
from tests.tuner.backends.ort import models
from tuner.backends.ort import optimised_graph
from tuner.backends.ort.options import graph_options
from tuner.backends.ort.profiler import _Event, _own_times
from tuner.graph.onnx_files import name_nodes

X = {"x": np.ones((2, 2), np.float32)}


def kinds_by_name(model):
    parsed = onnx.load(model, load_external_data=False)
    name_nodes(parsed)
    return {node.name: node.op_type for node in parsed.graph.node}


def in_int8(model, sample, folder):
    np.savez(folder / "sample.npz", **sample)
    tuner.tune(
        model,
        backend="onnxruntime",
        load_inputs=folder / "sample.npz",
        set_build_route="-precision:.*=int8",
        accuracy_algorithm="cos",
        accuracy_threshold=0.5,
        skip_inference=True,
        save_model=folder / "int8.onnx",
    )
    return folder / "int8.onnx"


@pytest.mark.parametrize("level", ["all", "basic", "none"])
@pytest.mark.parametrize("make", [models.chain, models.transformer, models.residual])
def test_every_node_belongs_to_one_layer(make, level, backend, build, tmp_path):
    model = make(tmp_path / "m.onnx", **models.EXTERNAL)
    engine = build(model, {"-ort:level": level}).engine
    layers = backend.profile(engine, model, models.samples(model, 1)[0], 3)
    optimised_graph.save(model, graph_options({"-ort:level": level}), tmp_path / "as_run.onnx")
    assert sorted(layer.kind for layer in layers) == sorted(models.operators(tmp_path / "as_run.onnx"))
    assert Counter(name for layer in layers for name in layer.nodes) == Counter(list(kinds_by_name(model)))
    assert sum(layer.time_ms for layer in layers) > 0


def test_a_blocked_convolution_stands_for_its_norm_sum_and_activation(backend, build, tmp_path):
    # A group must fill whole blocks, which have 8 channels on AVX2 and 16 on AVX-512.
    model = models.residual(tmp_path / "m.onnx", blocks=2, channels=32)
    layers = backend.profile(build(model).engine, model, models.samples(model, 1)[0], 1)
    if layers[0].tactic != "NCHWc":
        pytest.skip("this CPU has no blocked layout")
    assert [layer.nodes for layer in layers if layer.kind == "Conv"] == [
        ("Conv_0", "BatchNormalization_1", "Relu_2"),
        ("Conv_4", "Relu_5"),
        ("Conv_6", "Add_7", "Relu_8"),
        ("Conv_9", "Relu_10"),
        ("Conv_11", "Add_12", "Relu_13"),
    ]
    assert [layer.nodes for layer in layers if layer.kind == "ReorderOutput"] == [()]


def test_a_chain_of_blocked_convolutions_has_one_in_each_layer(backend, build, tmp_path):
    net, x = models.Net(), "x"
    for _ in range(3):
        x = net.node("Relu", net.conv(x, 16, 16))
    net.node("Neg", x, output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [2, 16, 8, 8]}, {"y": [2, 16, 8, 8]})
    layers = backend.profile(build(model).engine, model, models.samples(model, 1)[0], 1)
    assert [layer.nodes for layer in layers if "Conv" in layer.kind] == [
        (f"Conv_{at}", f"Relu_{at + 1}") for at in (0, 2, 4)
    ]


def test_what_a_rewrite_adds_stands_for_the_product_and_not_for_a_neighbour(backend, build, tmp_path):
    net = models.Net()
    hidden = net.node("MatMul", "x", net.weight(64, 64), name="first")
    hidden = net.node("Mul", hidden, net.node("Sigmoid", hidden, name="gate"), name="gated")
    net.node("MatMul", hidden, net.weight(64, 64), name="second", output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [8, 64]}, {"y": [8, 64]})
    (sample,) = models.samples(model, 1)
    route = {"-ort:optimizer:MatMulIntegerToFloatFusion": "off", "-ort:optimizer:DynamicQuantizeMatMulFusion": "off"}
    layers = backend.profile(build(in_int8(model, sample, tmp_path), route).engine, model, sample, 1)
    assert [layer.nodes for layer in layers if layer.kind == "MatMulInteger"] == [("first",), ("second",)]
    assert [layer.nodes for layer in layers if "gated" in layer.nodes] == [("gate", "gated")]


def test_unnamed_nodes_between_blocked_convolutions_are_found(backend, build, tmp_path):
    net = models.Net()
    left, right = net.conv("x", 16, 16), net.conv("x", 16, 16, side=1)
    joined = net.node("Concat", net.node("Mul", left, net.node("Tanh", left)), net.node("Relu", right), axis=1)
    net.node("Relu", net.conv(joined, 32, 16), output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [2, 16, 8, 8]}, {"y": [2, 16, 8, 8]})
    layers = backend.profile(build(model).engine, model, models.samples(model, 1)[0], 1)
    assert {layer.nodes for layer in layers} - {()} == {
        *[("Conv_0",), ("Conv_1", "Relu_4"), ("Tanh_2",), ("Mul_3",), ("Concat_5",), ("Conv_6", "Relu_7")]
    }


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("make", [models.residual, models.transformer])
def test_quantised_layers_stand_for_the_original_models_nodes(make, backend, build, tmp_path):
    model = make(tmp_path / "m.onnx")
    (sample,) = models.samples(model, 1)
    int8, kinds = in_int8(model, sample, tmp_path), kinds_by_name(model)
    heavy = [name for name, kind in kinds.items() if kind in ("Conv", "MatMul", "Gemm")]
    # Left unoptimised, a guard against saturation keeps both forms of each layer.
    levels = ["all"] if "If" in models.operators(int8) else ["all", "none"]
    for level in levels:
        layers = backend.profile(build(int8, {"-ort:level": level}).engine, model, sample, 1)
        working = [layer for layer in layers if any(word in layer.kind for word in ("Conv", "MatMul", "Gemm"))]
        assert any("QLinear" in layer.kind or "Quantize" in layer.kind for layer in layers)
        assert sorted([name for name in layer.nodes if name in heavy] for layer in working) == sorted(
            [name] for name in heavy
        )


def test_fused_attention_stands_for_all_that_it_replaced(backend, build, tmp_path):
    model = models.encoder(tmp_path / "m.onnx")
    layers = backend.profile(build(model, {"-ort:fusions": "on"}).engine, model, models.tokens(), 1)
    _, second = (layer for layer in layers if layer.kind == "Attention")
    assert {name for name in second.nodes if name.startswith("/")} == {
        f"/layer.1/{part}" for part in ("query/MatMul", "key/MatMul", "value/MatMul", "scores")
    }


def test_only_the_branch_that_runs_takes_time(backend, build, tmp_path):
    text = """g (float[300,300] x, bool c) => (float[300,300] y) {
        y = If(c) <then_branch = a () => (float[300,300] t) { t = MatMul(x, x) },
                   else_branch = b () => (float[300,300] t) { t = Gemm(x, x) }> }"""
    model = models.parsed(tmp_path / "m.onnx", text)
    inputs = {"x": np.ones((300, 300), np.float32), "c": np.array(True)}
    layers = {layer.kind: layer for layer in backend.profile(build(model).engine, model, inputs, 3)}
    assert {kind: layer.nodes for kind, layer in layers.items()} == {
        "If": ("If_0",),
        "MatMul": ("MatMul_1",),
        "Gemm": ("Gemm_2",),
    }
    assert layers["MatMul"].time_ms > layers["Gemm"].time_ms == 0


def test_a_loops_body_adds_up_and_is_not_counted_twice():
    spans = [("before", 0, 5), ("body", 12, 10), ("body", 24, 20), ("loop", 10, 37)]
    events = [_Event(f"{name}_kernel_time", start, length) for name, start, length in spans]
    (run,) = _own_times([*events, _Event("model_run", 0, 50), events[0]], {"loop"})
    assert run == {"before": 5, "body": 30, "loop": 7}


def test_any_name_and_a_plain_model_can_be_profiled(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, name = models.Net(), 'say "é"\\\n'
    net.node("Tanh", "x", output="y", name=name)
    model = net.save(tmp_path / "m.onnx", {"x": [2, 2]}, {"y": [2, 2]})
    assert [layer.nodes for layer in backend.profile(model, None, X, 1)] == [(name,)]
    assert list(tmp_path.iterdir()) == [model]
