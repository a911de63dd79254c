import shutil

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import ORT, TRT, as_run, error, evaluated, listed, parsed, prepare
from tuner.backends.reference import reference_runner
from tuner.core.errors import BuildError
from tuner.graph import onnx_files
from tuner.precision.conversion import write_model

BOTH_BACK_ENDS = pytest.mark.parametrize("traits", [ORT, TRT], ids=["onnxruntime", "tensorrt"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("make", [models.transformer, models.residual])
@pytest.mark.parametrize("values", [("int8",), ("int8", "keep"), ("keep", "int8")])
def test_int8_is_close_but_not_exact(make, values, convert, backend, build, tmp_path):
    model = make(tmp_path / "m.onnx")
    converted = convert(model, values=values)
    assert 1e-4 < error(model, converted) < 0.05
    assert 1e-4 < error(model, converted, backend.load(build(converted).engine).run) < 0.05


def test_dynamic_regions_lose_less_than_the_runtimes_own_quantiser(convert, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    quantize_dynamic(model, tmp_path / "theirs.onnx", ["MatMul"], per_channel=True, reduce_range=True)
    assert error(model, convert(model)) < error(model, tmp_path / "theirs.onnx")


@pytest.mark.parametrize("rows", [1, 2, 7, 64])
def test_a_product_does_not_saturate_on_the_largest_inputs(rows, convert, backend, build, tmp_path):
    converted = convert(models.chain(tmp_path / "m.onnx", (131, 96)))
    (weight,) = (numpy_helper.to_array(each) for each in onnx.load(converted).graph.initializer if len(each.dims) == 2)
    assert 64 < np.abs(weight.astype(int)).max() <= np.abs(weight[1:].astype(int) + weight[:-1]).max() <= 128
    sample = {"x": np.ones((rows, 131), np.float32)}
    exact = onnx.reference.ReferenceEvaluator(str(converted)).run(None, sample)[0]
    np.testing.assert_allclose(backend.load(build(converted).engine).run(sample)["y"], exact, atol=1e-5)


def test_the_runtime_fuses_what_is_converted(convert, build, tmp_path):
    found = list(as_run(build(convert(models.residual(tmp_path / "m.onnx"))).engine).elements())
    counts = {
        kind: found.count(kind) for kind in ("QLinearConv", "QLinearAdd", "QuantizeLinear", "DynamicQuantizeMatMul")
    }
    assert counts == {"QLinearConv": 13, "QLinearAdd": 5, "QuantizeLinear": 1, "DynamicQuantizeMatMul": 1}


def test_convolution_weights_cannot_saturate_a_cpu_without_vnni(convert, tmp_path):
    graph = onnx.load(convert(models.residual(tmp_path / "m.onnx"))).graph
    weights = [numpy_helper.to_array(tensor) for tensor in graph.initializer if len(tensor.dims) == 4]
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
    assert len(listed(model, traits)) == 4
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
    assert onnx.load(converted).opset_import[0].version == max(opset, 13 if traits is ORT else 19)


def test_an_opset_that_cannot_be_upgraded(new_folder, tmp_path):
    net = models.Net()
    net.node("BatchNormalization", net.conv("x", 2, 2), *[net.weight(2, 4, 4)] * 4, spatial=0, output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [1, 2, 4, 4]}, {"y": [1, 2, 4, 4]}, opset=8)
    assert "Export it with opset 13" in prepare(model, ORT, [], new_folder()).plan.refusals["int8"]


@BOTH_BACK_ENDS
@pytest.mark.parametrize("limit", [onnx_files.ONE_FILE_LIMIT, 1000])
def test_external_weights_and_a_prepared_folder_that_travels(traits, limit, new_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "ONE_FILE_LIMIT", limit)
    model = models.residual(new_folder() / "m.onnx", opset=11, **models.EXTERNAL)
    route = dict.fromkeys(list(listed(model, traits))[::2], "int8")
    prepared, results = [new_folder(), new_folder()], [new_folder(), new_folder()]
    for folder, result in zip(prepared, results, strict=True):
        prepare(model, traits, models.samples(model), folder)
        assert not any(str(tmp_path).encode() in data for data in contents(folder).values())
        moved = folder.rename(tmp_path / "moved")
        converted = write_model(model, moved, traits, route, result)
        shutil.rmtree(moved)
    assert contents(results[0]) == contents(results[1])
    assert len(contents(results[0])) == (2 if limit == 1000 else 1)
    # ONNX Runtime 1.23 loses ten times as much as it should on a graph with Q/DQ in float16.
    assert 0 < error(model, converted, evaluated(converted) if traits is TRT else None) < 0.05


def test_keep_gives_the_model_itself_and_an_unknown_region_does_not_build(new_folder, tmp_path):
    model, prepared = models.chain(tmp_path / "m.onnx"), new_folder()
    prepare(model, ORT, [], prepared)
    route = dict.fromkeys(listed(model, ORT), "keep") | {"-ort:threads": "1"}
    assert write_model(model, prepared, ORT, route, new_folder()) == model
    for wrong in ({"-precision:other": "int8"}, {next(iter(route)): "fp16"}):
        with pytest.raises(BuildError, match="tuner knobs"):
            write_model(model, prepared, ORT, wrong, new_folder())


@pytest.mark.parametrize("value", [None, 0.0, np.inf, np.nan])
def test_no_samples_or_degenerate_ones_still_give_a_model_that_runs(value, convert, tmp_path):
    model = models.residual(tmp_path / "m.onnx", blocks=1)
    samples = [] if value is None else [{"x": np.full((1, 3, 16, 16), value, np.float32)}]
    assert np.isfinite(error(model, convert(model, samples=samples)))


def test_a_sample_that_does_not_run_rules_out_only_the_formats_that_clip(new_folder, tmp_path):
    model = models.residual(tmp_path / "m.onnx", blocks=1)
    prepared = prepare(model, ORT, [{"x": np.ones(3, np.float32)}], new_folder(), ("int8", "w8"))
    assert list(prepared.plan.refusals) == ["int8"] and "needs calibration" in prepared.plan.refusals["int8"]


@pytest.mark.parametrize(
    ("value", "least", "most"), [("w8", 1e-4, 0.02), ("w4", 0.02, 0.15), ("int8_token", 1e-3, 0.03)]
)
@pytest.mark.parametrize("widths", [(64, 96, 32), (50, 41, 25)])
def test_the_runtime_runs_narrow_weights_and_scales_by_token(
    value, least, most, widths, convert, backend, build, tmp_path
):
    model = models.chain(tmp_path / "m.onnx", widths)
    assert least < error(model, None, backend.load(build(convert(model, values=(value,))).engine).run) < most


def test_a_scale_for_each_token_keeps_small_tokens_beside_a_large_one(convert, tmp_path):
    model = models.chain(tmp_path / "m.onnx", (64, 64))
    sample = {"x": models.samples(model)[0]["x"] * np.float32([[1000], [1]])}
    exact, shared, own = (
        reference_runner(path)(sample)["y"][1]
        for path in (model, convert(model), convert(model, values=("int8_token",)))
    )
    assert np.abs(own - exact).max() < 0.1 < 1 < np.abs(shared - exact).max()


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ([16], {"strides": [8], "pads": [4, 4]}),
        ([5], {"strides": [3], "pads": [0, 1], "output_padding": [2]}),
        ([2], {"strides": [3], "output_padding": [2]}),
        ([3, 4], {"strides": [2, 1], "pads": [1, 0, 1, 2], "output_padding": [1, 0], "group": 2}),
        ([3, 3], {}),
    ],
)
def test_a_transposed_convolution_runs_as_an_int8_convolution(kernel, attributes, convert, build, tmp_path):
    net = models.Net()
    net.node(
        "ConvTranspose",
        "x",
        net.weight(8, 6 // attributes.get("group", 1), *kernel),
        net.weight(6),
        output="y",
        **attributes,
    )
    model = net.save(tmp_path / "m.onnx", {"x": [2, 8, *[7] * len(kernel)]}, {"y": [2, 6, *[None] * len(kernel)]})
    converted = convert(model)
    assert 0 < error(model, converted) < 0.03
    assert "QLinearConv" in as_run(build(converted).engine)


BATCH = "b = Shape<end=1>(x)  r = Constant<value_ints=[1,1]>()  s = Concat<axis=0>(b, r)"
WEIGHTS = {
    "float16": ("[4,32]", "[4,16]", "half = Cast<to=10>(w)  v = Cast<to=1>(half)  y = MatMul(x, v)", (32, 16)),
    "scaled": ("[4,32]", "[4,16]", "n = ReduceL2<axes=[0]>(w)  v = Div(w, n)  y = MatMul(x, v)", (32, 16)),
    "split": ("[4,32]", "[4,16]", "u, v = Split<axis=1>(w)  y = MatMul(x, v)", (32, 32)),
    "on the left": ("[2,32,4]", "[2,16,4]", "y = MatMul(w, x)", (16, 32)),
    "on the left of a Gemm": ("[32,4]", "[16,4]", "y = Gemm<transA=1, alpha=2.0>(w, x)", (32, 16)),
    "of a transposed input": ("[32,4]", "[4,16]", "y = Gemm<transA=1, transB=1>(x, w)", (16, 32)),
    "stacked": ("[2,4,32]", "[2,4,16]", "y = MatMul(x, w)", (2, 32, 16)),
    "a vector": ("[2,4,32]", "[2,4]", "y = MatMul(x, w)", (32,)),
    "into heads": ("[2,4,32]", "[2,3,4,8]", 'y = Einsum<equation="bsd,dhk->bhsk">(x, w)', (32, 3, 8)),
    "out of heads": ("[2,4,8]", "[2,16]", 'y = Einsum<equation="hkd,...hk->...d">(w, x)', (4, 8, 16)),
    "experts": ("[4,2,32]", "[4,2,16]", 'y = Einsum<equation="bed,efd->bef">(x, w)', (2, 16, 32)),
    "in a float16 model": (
        "[4,32]",
        "[4,16]",
        "a = Cast<to=10>(x)  v = Cast<to=10>(w)  b = MatMul(a, v)  y = Cast<to=1>(b)",
        (32, 16),
    ),
    "cast like the input": ("[4,32]", "[4,16]", "v = CastLike(w, x)  y = MatMul(x, v)", (32, 16)),
    "through a dropout": ("[4,32]", "[4,16]", "v = Dropout(w)  y = MatMul(x, v)", (32, 16)),
    "expanded": ("[n,32,4]", "[n,16,4]", f"{BATCH}  v = Expand(w, s)  y = MatMul(v, x)", (16, 32)),
    "tiled": ("[n,4,32]", "[n,4,16]", f"{BATCH}  v = Tile(w, s)  y = MatMul(x, v)", (1, 32, 16)),
    "carried by a scan": (
        "[3,4,32]",
        "[3,4,32]",
        "u, y = Scan(w, x) <num_scan_inputs = 1, scan_output_axes = [0], body = b (float[32,32] m, float[4,32] r) "
        "=> (float[32,32] k, float[4,32] t) { k = Identity(m)  t = MatMul(r, m) }>",
        (32, 32),
    ),
    "carried by a loop": (
        "[4,32]",
        "[4,32]",
        "n = Constant<value_int=2>()  go = Cast<to=9>(n)  u, y = Loop(n, go, w, x) <body = b "
        "(int64 i, bool c, float[32,32] m, float[4,32] s) => (bool d, float[32,32] k, float[4,32] t) "
        "{ d = Identity(c)  k = Identity(m)  t = MatMul(s, m) }>",
        (32, 32),
    ),
}


@BOTH_BACK_ENDS
@pytest.mark.parametrize("kind", WEIGHTS)
def test_any_product_with_fixed_weights_converts(kind, traits, convert, tmp_path):
    given, result, body, shape = WEIGHTS[kind]
    model = parsed(tmp_path, f"g (float{given} x) => (float{result} y) {{ {body} }}", w=shape)
    assert len(listed(model, traits)) == 1
    is_narrow = (kind, traits) == ("a vector", TRT)
    assert (0 if is_narrow else 2e-3) < error(model, convert(model, traits)) < 0.05


@pytest.mark.parametrize(
    ("opset", "step"),
    [
        (11, "v = Unsqueeze<axes=[0]>(w)"),
        (9, "u = Clip<min=-0.1, max=0.1>(w)  v = Unsqueeze<axes=[0]>(u)"),
        (13, "s = Constant<value_float=0.01>()  q = QuantizeLinear(w, s)  v = DequantizeLinear(q, s)"),
    ],
)
def test_weights_are_computed_as_the_models_own_opset_means(opset, step, convert, tmp_path):
    text = f"g (float[1,4,32] x) => (float[1,4,16] y) {{ {step}  y = MatMul(x, v) }}"
    model = parsed(tmp_path, text, opset, w=(32, 16))
    assert 2e-3 < error(model, convert(model)) < 0.05


def test_a_float16_model_that_widens_its_scores_converts(convert, tmp_path):
    text = """g (float[2,8,32] x) => (float[2,8,8] y) { a = Cast<to=10>(x)  v = Cast<to=10>(w)  b = MatMul(a, v)
        c = Cast<to=1>(b)  t = Transpose<perm=[0,2,1]>(c)  y = MatMul(c, t) }"""
    model = parsed(tmp_path, text, w=(32, 32))
    assert 2e-3 < error(model, convert(model, TRT)) < 0.05


def test_sparse_weights_convert(convert, tmp_path):
    model = onnx.load(parsed(tmp_path, "g (float[4,32] x) => (float[4,16] y) { y = MatMul(x, w) }"))
    values, places = np.linspace(-1, 1, 100, dtype=np.float32), np.arange(100) * 5
    parts = numpy_helper.from_array(values, "w"), numpy_helper.from_array(places)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [32, 16]))
    onnx.save(model, tmp_path / "m.onnx")
    route = dict.fromkeys(listed(tmp_path / "m.onnx"), "int8")
    prepare(tmp_path / "m.onnx", ORT, [], tmp_path)
    assert 0 < error(tmp_path / "m.onnx", write_model(tmp_path / "m.onnx", tmp_path, ORT, route, tmp_path)) < 0.03


def test_an_old_resize_samples_at_the_same_points_after_the_upgrade(convert, tmp_path):
    text = """g (float[1,8,8,8] x) => (float[1,8,12,12] y) <float[4] scales = {1, 1, 2, 2}> {
        a = Conv(x, w)  y = Resize<mode="linear">(a, scales) }"""
    model = parsed(tmp_path, text, opset=10, w=(8, 8, 3, 3))
    assert error(model, convert(model)) < 0.03


def test_an_upgrade_that_changes_the_outputs_is_refused(new_folder, monkeypatch, tmp_path):
    real = onnx.version_converter.convert_version

    def careless(model, version):
        result = real(model, version)
        next(node for node in result.graph.node if node.op_type == "Relu").op_type = "Abs"
        return result

    monkeypatch.setattr(onnx.version_converter, "convert_version", careless)
    model = models.chain(tmp_path / "m.onnx")
    refusals = prepare(model, TRT, models.samples(model), new_folder(), ("fp16", "w4")).plan.refusals
    assert list(refusals) == ["w4"] and "changes the output 'y'" in refusals["w4"]
