"""An engine gives the same outputs on any CPU, however it is opened."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import quantization

import tuner
from tests.tuner.backends.ort import models, other_cpu
from tests.tuner.backends.ort.test_profiling import in_int8
from tuner.backends import BACKENDS
from tuner.backends.ort import layout, optimised_graph, saturation
from tuner.backends.ort.backend import OnnxRuntimeBackend
from tuner.backends.ort.metadata import is_for_one_cpu
from tuner.backends.ort.options import OPTIMISED
from tuner.backends.ort.usage import snippet
from tuner.backends.reference import reference_runner
from tuner.core.errors import BuildError, EngineError
from tuner.core.files import sha256
from tuner.settings import Settings

RELEASED = Path(__file__).parents[3] / "fixtures" / "v1r1"
GELU = {"-ort:gelu_approximation": "on"}
STOCK = ["dynamic", "dynamic_lstm", "qdq", "qdq_signed", "qdq_trained", "operators", "operators_signed"]
"""Models from the runtime's own quantiser, whose weights use all eight bits."""


def depthwise(path):
    """Depthwise and pointwise convolutions, with a GELU."""
    net = models.Net()
    x = net.conv(net.node("Relu", net.conv("x", 3, 32)), 32, 32, group=32)
    gate = net.node("Add", net.node("Erf", net.node("Div", x, net.constant(np.sqrt(2)))), net.constant(1))
    x = net.node("Mul", net.node("Mul", x, gate), net.constant(0.5))
    net.node("Neg", net.conv(x, 32, 32, side=1), output="y")
    return net.save(path, {"x": [1, 3, 8, 8]}, {"y": [1, 32, 8, 8]})


def lstm(path):
    net = models.Net()
    net.node("LSTM", "x", net.weight(1, 64, 32), net.weight(1, 64, 16), hidden_size=16, output="y")
    return net.save(path, {"x": [4, 1, 32]}, {"y": [4, 1, 1, 16]})


class Reader(quantization.CalibrationDataReader):
    def __init__(self, model):
        self.samples = iter(models.samples(model))

    def get_next(self):
        return next(self.samples, None)


def stock_int8(kind, folder):
    path = folder / f"{kind}.onnx"
    if kind.startswith("dynamic"):
        make = lstm if kind.endswith("lstm") else models.chain
        quantization.quantize_dynamic(make(folder / "float.onnx"), path, per_channel=True)
        return path
    model = models.residual(folder / "float.onnx", blocks=1, channels=32)
    quantization.quantize_static(
        model,
        path,
        Reader(model),
        quant_format=quantization.QuantFormat.QDQ if kind.startswith("qdq") else quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QInt8 if kind.endswith("signed") else quantization.QuantType.QUInt8,
        per_channel=True,
        extra_options={"AddQDQPairToWeight": kind.endswith("trained")},
    )
    return path


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """A folder for `other_cpu`, with default and tuned engines."""
    folder, backend = tmp_path_factory.mktemp("engines"), OnnxRuntimeBackend(Settings())

    def add(name, model, route):
        engine = shutil.copy(
            backend.build(model, route, [], tmp_path_factory.mktemp(name)).engine, folder / f"{name}.onnx"
        )
        np.savez(folder / f"{name}.npz", **models.samples(model, 1)[0])
        (folder / f"{name}.py").write_text(snippet(str(engine), route))

    for make in (models.residual, models.transformer, depthwise):
        work = tmp_path_factory.mktemp("work")
        model = make(work / "m.onnx")
        int8 = in_int8(model, models.samples(model, 1)[0], work)
        add(make.__name__, model, {})
        add(f"{make.__name__}_gelu", model, GELU)
        add(f"{make.__name__}_int8", int8, {})
        add(f"{make.__name__}_int8_gelu", int8, GELU)
    for kind in STOCK:
        model = stock_int8(kind, tmp_path_factory.mktemp("work"))
        add(f"stock_{kind}", model, {})
        add(f"stock_{kind}_gelu", model, GELU)
    return folder


def outputs_here(folder):
    return {path.stem: other_cpu.plain(path, dict(np.load(path.with_suffix(".npz")))) for path in folder.glob("*.onnx")}


def difference(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_no_engine_holds_a_layout_of_one_cpu(engines):
    for path in engines.glob("*.onnx"):
        for node in onnx.load(path).graph.node:
            assert node.domain in ("", "com.microsoft"), path.name
            assert not any(each.name == "channels_last" and each.i for each in node.attribute), path.name


def test_a_plain_session_and_the_snippet_give_the_bits_that_were_checked(engines):
    for name, plain in outputs_here(engines).items():
        inputs = dict(np.load(engines / f"{name}.npz"))
        checked = tuner.load_engine(engines / f"{name}.onnx")(inputs)["y"]
        np.testing.assert_array_equal(plain, checked, name)
        np.testing.assert_array_equal(other_cpu.snippet(engines / f"{name}.onnx", inputs), checked, name)


def test_the_gelu_approximation_is_in_the_file_and_our_own_int8_is_guarded_only_with_vnni(engines):
    assert "FastGelu" in models.operators(engines / "depthwise_gelu.onnx")
    for path in engines.glob("*.onnx"):
        has_eighth_bit = "int8" in path.name and not saturation.this_cpu_saturates()
        assert path.name.startswith("stock") or ("If" in models.operators(path)) == has_eighth_bit


def test_engines_are_right_or_refused_on_an_avx2_cpu(engines, tmp_path):
    if not shutil.which("valgrind") or layout.block_size() != 16:
        pytest.skip("this needs a CPU with AVX-512, and valgrind, which presents one with AVX2")
    expected = outputs_here(engines)
    folder = shutil.copytree(engines, tmp_path / "copy")
    # These two show that the other CPU does differ.
    shutil.copy(RELEASED / "cnn-blocked.onnx", folder / "blocked.onnx")
    shutil.copy(min((RELEASED / "cnn-samples").glob("*.npz")), folder / "blocked.npz")
    (folder / "blocked.py").write_text(snippet(str(folder / "blocked.onnx"), {}))
    shutil.copy(stock_int8("dynamic", tmp_path), folder / "unguarded.onnx")
    shutil.copy(folder / "stock_dynamic.npz", folder / "unguarded.npz")

    command = ["valgrind", "--tool=none", "-q", sys.executable, other_cpu.__file__, folder]
    errors = json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout)

    outputs = np.load(folder / "outputs.npz")
    assert "would give wrong results" in errors.pop("blocked snippet")
    assert not errors
    assert difference(outputs["unguarded plain"], expected["stock_dynamic"]) > 0.02
    wrong = {}
    for name, output in expected.items():
        # A rounding error in float can move a quantised value by a whole step.
        limit = 5e-3 if "int8" in name or "stock" in name else 1e-5
        for way in ("plain", "snippet"):
            if not difference(outputs[f"{name} {way}"], output) < limit:
                wrong[name, way] = difference(outputs[f"{name} {way}"], output)
    assert not wrong


@pytest.mark.parametrize("kind", STOCK)
def test_the_guard_costs_nothing_on_a_cpu_that_does_not_saturate(kind, build, tmp_path):
    if saturation.this_cpu_saturates():
        pytest.skip("this CPU has no VNNI")
    model = stock_int8(kind, tmp_path)
    built = build(model)
    optimised_graph.save(model, OPTIMISED, tmp_path / "unguarded.onnx")
    optimised_graph.save(built.engine, OPTIMISED, tmp_path / "guarded.onnx")
    assert sorted(models.operators(tmp_path / "guarded.onnx")) == sorted(models.operators(tmp_path / "unguarded.onnx"))
    assert models.operators(build(built.engine).engine) == models.operators(built.engine)


@pytest.mark.parametrize("move", ["Identity", "Transpose"])
def test_a_weight_is_guarded_behind_a_node_that_only_moves_it(move, build, tmp_path):
    graph = f"g (uint8[8,8] x) => (int32[8,8] y) {{ v = {move}(w)  y = MatMulInteger(x, v) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((8, 8), 127, np.int8), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    engine = build(tmp_path / "m.onnx").engine
    assert "If" in models.operators(engine)
    assert (other_cpu.plain(engine, {"x": np.full((8, 8), 255, np.uint8)}) == 8 * 255 * 127).all()


@pytest.mark.parametrize(
    ("imports", "body"),
    [
        ('"" : 17', "p = MatMulInteger(a, b)  c = Cast<to=1>(p)"),
        ('"" : 13', "p = MatMulInteger(a, b)  c = Cast<to=1>(p)"),
        (
            '"" : 17, "com.microsoft" : 1',
            "s = Constant<value = float {1}>()  c = com.microsoft.MatMulIntegerToFloat(a, b, s, s)",
        ),
    ],
    ids=["plain", "another opset", "a domain of its own"],
)
def test_a_weight_is_guarded_inside_a_local_function(imports, body, build, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17, "own" : 1]>
        g (uint8[2,256] x) => (float[2,256] y) {{ p = own.Product(x, w)  q = own.Product(x, w)  y = Add(p, q) }}
        <domain: "own", opset_import: [{imports}]>
        Product (a, b) => (c) {{ {body} }}
    """)
    for node in model.functions[0].node:
        node.name = node.op_type
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((256, 256), 127, np.int8), "w"))
    path = tmp_path / "m.onnx"
    onnx.save(model, path)
    inputs, exact = {"x": np.full((2, 256), 255, np.uint8)}, 2 * 256 * 255 * 127

    engine = build(path).engine

    assert "If" in models.operators(engine) and not saturation.nodes_at_risk(engine)
    assert (other_cpu.plain(engine, inputs) == exact).all()
    assert (reference_runner(path)(inputs)["y"] == exact).all()


def test_references_are_guarded_too_on_a_cpu_that_saturates(backend, build, tmp_path, monkeypatch):
    monkeypatch.setattr(saturation, "this_cpu_saturates", lambda: True)
    model = stock_int8("dynamic", tmp_path)
    (sample,) = models.samples(model, 1)
    assert difference(reference_runner(model)(sample)["y"], backend.load(build(model).engine).run(sample)["y"]) < 1e-5


@pytest.mark.parametrize("block_size", [8, None])
def test_a_released_blocked_engine_is_refused_with_another_block_size(block_size, monkeypatch):
    monkeypatch.setattr(layout, "block_size", lambda: block_size)
    with pytest.raises(EngineError, match="Tune the model again"):
        tuner.load_engine(RELEASED / "cnn-blocked.onnx")


def test_a_model_that_is_already_blocked_gives_no_engine(build):
    with pytest.raises(BuildError, match="laid out for one kind of CPU"):
        build(RELEASED / "cnn-blocked.onnx")


def test_a_route_that_a_plain_session_would_undo_says_so(build, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    route = {"-ort:optimizer:BiasGeluFusion": "off"}
    built, scope = build(model, route), {}
    exec(snippet(str(built.engine), route), scope)
    options = scope["session"].get_session_options()
    assert options.get_session_config_entry("optimization.disable_specified_optimizers") == "BiasGeluFusion"
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert built.notes and not build(model).notes


def test_session_knobs_are_those_that_leave_the_graph_in_the_file_as_it_is(backend, build, tmp_path):
    model = models.encoder(tmp_path / "m.onnx")
    default = onnx.load(build(model).engine).graph
    for name, knob in backend.knobs([model]).knobs.items():
        graph = onnx.load(build(model, {name: knob.values[-1]}).engine).graph
        assert (graph == default) == name.startswith(BACKENDS["onnxruntime"].session_knobs), name


def test_run_and_check_save_engines_for_any_cpu(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = models.residual(tmp_path / "m.onnx", blocks=1)
    flags = [
        "--backend=onnxruntime",
        "--duration=0",
        "--warmUp=0",
        "--setBuildRoute=-ort:threads=auto",
        "--saveRoute=route.yaml",
    ]
    assert cli("run", f"--model={model}", "--saveEngine=swept.onnx", *flags).code == 0
    assert cli("check", "route.yaml", "--saveEngine=checked.onnx").code == 0
    assert onnx.load("swept.onnx").graph == onnx.load("checked.onnx").graph == onnx.load(model).graph


def test_a_sweep_that_goes_on_does_not_deliver_a_blocked_engine_that_it_kept(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--backend=onnxruntime", "--duration=0", "--warmUp=0", "--maxTrials=1"]
    assert cli("run", f"--model={RELEASED / 'cnn.onnx'}", "--tuningCacheFile=c.jsonl", *flags).code == 0
    # Make it the cache that an earlier release would have left.
    cache, kept = Path("c.jsonl"), Path("c.jsonl.engines/iter0/engine.onnx")
    cache.write_text(cache.read_text().replace(sha256(kept), sha256(RELEASED / "cnn-blocked.onnx")))
    shutil.copyfile(RELEASED / "cnn-blocked.onnx", kept)

    ran = cli("run", "--continue", "--tuningCacheFile=c.jsonl", "--saveEngine=best.onnx")

    assert ran.code == 0, ran.err
    assert not is_for_one_cpu(Path("best.onnx"))
