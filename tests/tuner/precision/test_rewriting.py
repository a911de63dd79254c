import shutil

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from tests.tuner.backends.ort import models
from tests.tuner.precision.traits import ORT, TRT
from tuner import precision
from tuner.backends.reference import reference_runner
from tuner.core.errors import BuildError, TunerError
from tuner.graph import onnx_files

BOTH_BACK_ENDS = pytest.mark.parametrize("traits", [ORT, TRT], ids=["onnxruntime", "tensorrt"])


def error(model, converted, run=None):
    """The worst relative error of any output on a sample that was calibrated on."""
    sample = models.samples(model)[0]
    expected, found = reference_runner(model)(sample), (run or reference_runner(converted))(sample)
    return max(np.linalg.norm(found[name] - value) / np.linalg.norm(value) for name, value in expected.items())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("make", [models.transformer, models.residual])
@pytest.mark.parametrize("values", [("int8",), ("int8", "keep"), ("keep", "int8")])
def test_int8_is_close_but_not_exact(make, values, convert, backend, build, tmp_path):
    model = make(tmp_path / "m.onnx")
    converted = convert(model, values=values)
    assert 1e-4 < error(model, converted) < 0.05
    assert 1e-4 < error(model, converted, backend.load(build(converted).engine).run) < 0.05


def test_dynamic_regions_compute_what_the_runtimes_own_quantiser_does(convert, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    quantize_dynamic(model, tmp_path / "theirs.onnx", ["MatMul"], per_channel=True, reduce_range=True)
    assert error(tmp_path / "theirs.onnx", convert(model)) < 1e-6


def test_the_runtime_fuses_what_is_converted(convert, build, tmp_path):
    found = models.operators(build(convert(models.residual(tmp_path / "m.onnx"))).engine)
    counts = {
        kind: found.count(kind) for kind in ("QLinearConv", "QLinearAdd", "QuantizeLinear", "DynamicQuantizeMatMul")
    }
    assert counts == {"QLinearConv": 13, "QLinearAdd": 5, "QuantizeLinear": 1, "DynamicQuantizeMatMul": 1}


def test_weights_cannot_saturate_a_cpu_without_vnni(convert, tmp_path):
    graph = onnx.load(convert(models.residual(tmp_path / "m.onnx"))).graph
    weights = [numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.data_type == TensorProto.INT8]
    assert 0 < 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) <= np.iinfo(np.int16).max


def test_the_bias_takes_up_the_mean_error_of_rounded_weights(convert, tmp_path):
    net = models.Net()
    weight = np.full((2, 64, 1, 1), 1.4 / 64)
    weight[:, 0] = 1
    net.node("Conv", "x", net.constant(weight), output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [1, 64, 8, 8]}, {"y": [1, 2, 8, 8]})
    sample = {"x": net.random.uniform(size=(1, 64, 8, 8)).astype(np.float32)}
    expected, found = (reference_runner(path)(sample)["y"] for path in (model, convert(model, samples=[sample])))
    # Each small weight rounds from 1.4 steps to 1, which alone would lower the mean by 0.2.
    assert abs(found.mean() - expected.mean()) < 0.01


def test_dead_channels_keep_their_bias(convert, tmp_path):
    net = models.Net()
    weight = net.random.normal(size=(3, 2, 1, 1)) * np.reshape([1, 1e-20, 0], (3, 1, 1, 1))
    net.node("Conv", "x", net.constant(weight), net.constant([0, 5, -4]), output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [1, 2, 4, 4]}, {"y": [1, 3, 4, 4]})
    assert error(model, convert(model)) < 0.02


@BOTH_BACK_ENDS
@pytest.mark.parametrize("attributes", [{}, {"transB": 1}, {"alpha": 0.5, "beta": 3.0}, {"beta": 0.0}])
def test_gemm(traits, attributes, convert, tmp_path):
    net = models.Net()
    weight = net.weight(6, 40) if attributes.get("transB") else net.weight(40, 6)
    net.node("Gemm", "x", weight, net.weight(1, 6), output="y", **attributes)
    model = net.save(tmp_path / "m.onnx", {"x": [3, 40]}, {"y": [3, 6]})
    assert 0 < error(model, convert(model, traits)) < 0.03


@BOTH_BACK_ENDS
def test_shared_weights_from_constant_nodes(traits, convert, tmp_path):
    net = models.Net()
    shared = net.node("Constant", value=numpy_helper.from_array(net.random.normal(size=(40, 40)).astype(np.float32)))
    x = net.node("MatMul", net.node("MatMul", "x", shared), net.node("Identity", shared))
    net.node("MatMul", net.node("Gemm", x, shared, transB=1), net.node("Transpose", shared), output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [3, 40]}, {"y": [3, 40]})
    assert len(precision.knobs(model, traits)) == 4
    assert 0 < error(model, convert(model, traits, ("int8", "keep"))) < 0.05
    everything = convert(model, traits)
    assert 0 < error(model, everything) < 0.05
    assert "Constant" not in models.operators(everything)


@BOTH_BACK_ENDS
def test_branches_that_read_outer_weights_and_results(traits, convert, tmp_path):
    net = models.Net()
    outer, features = net.weight(8, 8), net.conv("x", 2, 2)
    branches = {}
    for name in ("then_branch", "else_branch"):
        inner = models.Net("inner")
        inner.node("MatMul", inner.node("MatMul", features, outer), inner.weight(8, 8), output="result")
        branches[name] = inner.graph({}, {"result": [1, 2, 8, 8]})
    net.node("If", net.constant(False, bool), output="y", **branches)
    shape = [1, 2, 8, 8]
    model = net.save(tmp_path / "m.onnx", {"x": shape}, {"y": shape, features: shape})
    converted = convert(model, traits)
    assert 0 < error(model, converted) < 0.05
    inside = [node.op_type for graph in onnx_files.all_graphs(onnx.load(converted).graph) for node in graph.node]
    assert inside.count("MatMulInteger") == (4 if traits == ORT else 0)


def test_functions_and_nodes_out_of_order(convert, tmp_path):
    net = models.Net()
    net.node("Dense", net.node("Dense", "x", net.weight(8, 8), domain="my"), net.weight(8, 8), domain="my", output="y")
    net.nodes.reverse()
    model = onnx.load(net.save(tmp_path / "m.onnx", {"x": [2, 8]}, {"y": [2, 8]}))
    body = [helper.make_node("MatMul", ["a", "b"], ["c"])]
    model.functions.append(helper.make_function("my", "Dense", ["a", "b"], ["c"], body, list(model.opset_import)))
    model.opset_import.append(helper.make_opsetid("my", 1))
    onnx.save(model, tmp_path / "m.onnx")
    converted = convert(tmp_path / "m.onnx")
    assert models.operators(converted).count("MatMulInteger") == 2
    assert error(tmp_path / "m.onnx", converted) < 0.05


@BOTH_BACK_ENDS
@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (9, 3), (11, 6), (21, 10)])
def test_old_and_new_opsets(traits, opset, ir_version, convert, tmp_path):
    model = models.residual(tmp_path / "m.onnx", blocks=1, opset=opset, ir_version=ir_version)
    converted = convert(model, traits)
    assert 0 < error(model, converted) < 0.05
    assert onnx.load(converted).opset_import[0].version == max(opset, 13)


def test_an_opset_that_cannot_be_upgraded(new_folder, tmp_path):
    net = models.Net()
    net.node("ImageScaler", net.conv("x", 2, 2), output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [1, 2, 4, 4]}, {"y": [1, 2, 4, 4]}, opset=8)
    with pytest.raises(TunerError, match="Export it with opset 13"):
        precision.prepare(model, ORT, [], new_folder())


@BOTH_BACK_ENDS
@pytest.mark.parametrize("limit", [onnx_files.ONE_FILE_LIMIT, 1000])
def test_external_weights_and_a_prepared_folder_that_travels(traits, limit, new_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "ONE_FILE_LIMIT", limit)
    model = models.residual(new_folder() / "m.onnx", opset=11, **models.EXTERNAL)
    route = dict.fromkeys(list(precision.knobs(model, traits))[::2], "int8")
    prepared, results = [new_folder(), new_folder()], [new_folder(), new_folder()]
    for folder, result in zip(prepared, results, strict=True):
        precision.prepare(model, traits, models.samples(model), folder)
        assert not any(str(tmp_path).encode() in data for data in contents(folder).values())
        moved = folder.rename(tmp_path / "moved")
        converted = precision.rewrite(model, moved, traits, route, result)
        shutil.rmtree(moved)
    assert contents(results[0]) == contents(results[1])
    assert len(contents(results[0])) == (2 if limit == 1000 else 1)
    assert 0 < error(model, converted) < 0.05


def test_keep_gives_the_model_itself_and_an_unknown_region_does_not_build(new_folder, tmp_path):
    model, prepared = models.chain(tmp_path / "m.onnx"), new_folder()
    precision.prepare(model, ORT, [], prepared)
    route = dict.fromkeys(precision.knobs(model, ORT), "keep") | {"-ort:threads": "1"}
    assert precision.rewrite(model, prepared, ORT, route, new_folder()) == model
    for wrong in ({"-precision:other": "int8"}, {next(iter(route)): "fp16"}):
        with pytest.raises(BuildError, match="tuner knobs"):
            precision.rewrite(model, prepared, ORT, wrong, new_folder())


@pytest.mark.parametrize("value", [None, 0.0, np.inf, np.nan])
def test_no_samples_or_degenerate_ones_still_give_a_model_that_runs(value, convert, tmp_path):
    model = models.residual(tmp_path / "m.onnx", blocks=1)
    samples = [] if value is None else [{"x": np.full((1, 3, 16, 16), value, np.float32)}]
    assert np.isfinite(error(model, convert(model, samples=samples)))


def test_a_sample_that_does_not_run(new_folder, tmp_path):
    model = models.residual(tmp_path / "m.onnx", blocks=1)
    with pytest.raises(TunerError, match="Cannot calibrate"):
        precision.prepare(model, ORT, [{"x": np.ones(3, np.float32)}], new_folder())


def test_fp16_covers_attention_and_activations_but_not_a_spelled_out_normalisation(convert, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    converted = onnx.shape_inference.infer_shapes(onnx.load(convert(model, TRT, ("fp16",))))
    halves = {v.name for v in converted.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    in_fp32 = {node.op_type for node in converted.graph.node if node.output[0] not in halves}
    assert in_fp32.isdisjoint({"MatMul", "Softmax", "Erf"}) and in_fp32 >= {"ReduceMean", "Pow", "Sqrt"}
    # ONNX Runtime would compute these in float32.
    evaluator = onnx.reference.ReferenceEvaluator(converted)
    assert 1e-5 < error(model, None, lambda sample: {"y": evaluator.run(None, sample)[0]}) < 5e-3


def test_a_model_with_plugins_can_use_fp16_but_not_int8(new_folder, tmp_path):
    net = models.Net()
    net.node("MatMul", net.node("MyPlugin", "x"), net.weight(8, 8), output="y")
    model, prepared = net.save(tmp_path / "m.onnx", {"x": [2, 8]}, {"y": [2, 8]}), new_folder()
    precision.prepare(model, TRT, models.samples(model), prepared)
    (name,) = precision.knobs(model, TRT)
    half = precision.rewrite(model, prepared, TRT, {name: "fp16"}, new_folder())
    assert models.operators(half) == ["MyPlugin", "Cast", "MatMul", "Cast"]
    with pytest.raises(BuildError, match="MyPlugin"):
        precision.rewrite(model, prepared, TRT, {name: "int8"}, new_folder())


@pytest.mark.parametrize("make", [models.transformer, models.residual])
@pytest.mark.parametrize("values", [("fp16",), ("int8",), ("int8", "fp16", "keep")])
def test_tensorrt_rtx_builds_the_converted_model(make, values, convert, tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    model = make(tmp_path / "m.onnx")
    converted = convert(model, TRT, values)
    assert error(model, converted) < 0.05
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config, profile = (
        builder.create_network(0),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(converted)), parser.get_error(0)
    profile.set_shape("x", *[models.samples(model)[0]["x"].shape] * 3)
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None
