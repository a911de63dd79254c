from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from tests.tuner.backends.ort import models
from tuner.backends.ort import fusions, optimised_graph
from tuner.backends.ort.options import OPTIMISED
from tuner.backends.reference import reference_runner
from tuner.core.errors import BuildError

ON = {"-ort:fusions": "on"}


def int8(model, names):
    quantize_dynamic(model, model, op_types_to_quantize=["MatMul"], nodes_to_quantize=names)


def four_bits(model, names):
    """Each of these products gets random weights of 4 bits, in blocks of 32."""
    parsed, random = onnx.load(model), np.random.default_rng(0)
    shapes = {tensor.name: tensor.dims for tensor in parsed.graph.initializer}
    for node in (node for node in parsed.graph.node if node.name in names):
        rows, columns = shapes[node.input[1]]
        stored = {
            f"{node.name}/bits": random.integers(0, 256, (columns, rows // 32, 16), np.uint8),
            f"{node.name}/scales": np.full(columns * rows // 32, 0.04, np.float32),
        }
        parsed.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in stored.items())
        sizes = {"K": rows, "N": columns, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
        node.CopyFrom(helper.make_node("MatMulNBits", [node.input[0], *stored], node.output, node.name, **sizes))
    parsed.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(parsed, model)


@pytest.mark.parametrize("options", [{}, models.EXTERNAL | {"size_threshold": 1024}])
def test_a_fused_engine_opens_plainly_and_takes_any_padding(options, build, tmp_path, capfd):
    model = models.encoder(tmp_path / "m.onnx", **options)
    engine = build(model, ON).engine
    assert capfd.readouterr() == ("", "")
    assert [path.name for path in engine.parent.iterdir()] == [engine.name]
    kinds = Counter(models.operators(engine))
    assert (kinds["Attention"], kinds["SkipLayerNormalization"], kinds["Softmax"]) == (2, 4, 0)
    (output,) = ort.InferenceSession(engine).run(None, models.tokens())
    np.testing.assert_allclose(output, reference_runner(model)(models.tokens())["y"], atol=1e-4)


@pytest.mark.parametrize("quantise", [int8, four_bits])
@pytest.mark.parametrize(
    ("roles", "attention"),
    [
        ("query key value output up down", "MultiHeadAttention"),
        ("key", "MultiHeadAttention"),
        ("output down", "Attention"),
    ],
)
def test_attention_fuses_around_quantised_products(quantise, roles, attention, backend, build, tmp_path):
    model = models.encoder(tmp_path / "m.onnx")
    names = [f"/layer.{layer}/{role}/MatMul" for layer in (0, 1) for role in roles.split()]
    quantise(model, names)
    engine = build(model, ON).engine
    optimised_graph.save(engine, OPTIMISED, tmp_path / "as_run.onnx")
    kinds = Counter(models.operators(tmp_path / "as_run.onnx"))
    assert b"placeholder/" not in engine.read_bytes()
    assert (kinds[attention], kinds["Softmax"]) == (2, 0)
    quantised = ("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")
    assert sum(kinds[kind] for kind in quantised) == len(names)
    expected = reference_runner(model)(models.tokens())["y"]
    # The least difference can round an activation the other way.
    np.testing.assert_allclose(backend.load(engine).run(models.tokens())["y"], expected, atol=0.05)


def test_the_knob_is_offered_only_where_it_changes_the_graph(backend, build, tmp_path):
    knobs = backend.knobs([models.encoder(tmp_path / "m.onnx")])
    assert "-ort:fusions" in knobs.searched and "-ort:fusions" in knobs.slowdowns
    assert "-ort:fusions" in backend.knobs([models.encoder(tmp_path / "deep.onnx", layers=16)]).searched
    assert "-ort:fusions" in backend.knobs([]).knobs
    pooling = models.parsed(tmp_path / "pool.onnx", "g (float[2,4] x) => (float[1,1] y) { y = ReduceMean(x) }")
    for model in (pooling, models.residual(tmp_path / "cnn.onnx")):
        assert "-ort:fusions" not in backend.knobs([model]).knobs
        assert build(model, ON).identity == build(model).identity


def test_a_graph_too_large_to_fuse_is_refused(backend, build, tmp_path, monkeypatch):
    monkeypatch.setattr(fusions, "MAX_NODES", 10)
    model = models.encoder(tmp_path / "m.onnx")
    assert "-ort:fusions" not in backend.knobs([model]).knobs
    with pytest.raises(BuildError, match="up to 10 nodes"):
        build(model, ON)
