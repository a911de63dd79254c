"""Operators whose products lie inside a larger node."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import TRT, error, listed, parsed


def with_runtime_operators(model, dtype=np.float32, **stored):
    """Declare ONNX Runtime's domain, give the weights this type, and add others as they are."""
    proto = onnx.load(model)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in stored.items())
    onnx.save(proto, model)
    return model


def small(*shape):
    return np.random.default_rng(sum(shape)).normal(0, 0.15, shape)


@pytest.mark.parametrize(("word", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize("results", ["y, h, c", '"", h, c'])
def test_an_lstm_in_both_directions(word, dtype, results, convert, tmp_path):
    text = f"""g ({word}[5,3,24] x) => ({word}[2,3,16] h, {word}[2,3,16] c)
        <int32[3] lengths = {{5, 2, 4}}> {{
        {results} = LSTM<hidden_size=16, direction="bidirectional">(x, w, r, b, lengths, start) }}"""
    model = with_runtime_operators(
        parsed(tmp_path, text, w=small(2, 64, 24), r=small(2, 64, 16), b=(2, 128), start=(2, 3, 16)), dtype
    )
    assert list(listed(model)) == ["-precision:lstm"] and not listed(model, TRT)
    converted = convert(model)
    assert "DynamicQuantizeLSTM" in models.operators(converted) and "LSTM" not in models.operators(converted)
    assert 1e-3 < error(model, converted) < 0.03


def test_an_lstm_leaves_the_other_regions_as_they_were(tmp_path):
    """Stored routes know regions by these signatures."""
    found = []
    for layer, gates in (("LSTM", 64), ("GRU", 48)):
        text = f"""g (float[5,1,24] x) => (float[5,1,1,8] y) {{
            [memory] l = {layer}<hidden_size=16>(x, w, r)  [head] y = MatMul(l, o) }}"""
        regions = listed(parsed(tmp_path, text, w=(1, gates, 24), r=(1, gates, 16), o=(16, 8)))
        found.append({name: region.signature for name, region in regions.items()})
    assert len(found[0]) == 2 and found[1].items() < found[0].items()


@pytest.mark.parametrize("causal", [0, 1])
def test_a_fused_attention_keeps_its_mask_and_its_cache(causal, convert, tmp_path):
    text = f"""g (float[2,4,32] x) => (float[2,4,32] y, float[2,2,4,5,8] present)
        <int32[2,5] mask = {{0,1,1,1,1, 1,1,1,0,0}}> {{
        y, present = com.microsoft.Attention<num_heads=4, unidirectional={causal}, scale=0.5>(x, w, b, mask, past) }}"""
    model = with_runtime_operators(parsed(tmp_path, text, w=(32, 96), b=(96,), past=(2, 2, 4, 1, 8)))
    converted = convert(model)
    assert "QAttention" in models.operators(converted)
    assert 1e-3 < error(model, converted) < 0.03


def packed(folder, level):
    text = f"""g (float[1,64] x) => (float[1,32] y) {{
        y = com.microsoft.MatMulNBits<K=64, N=32, bits=4, block_size=32, accuracy_level={level}>(x, w, s) }}"""
    values = np.random.default_rng(0).integers(0, 256, (32, 2, 16), np.uint8)
    return with_runtime_operators(parsed(folder, text, s=np.full(64, 0.01)), w=values)


def test_the_accuracy_level_of_packed_weights_is_a_knob(convert, tmp_path):
    assert not listed(packed(tmp_path, level=4))
    model = packed(tmp_path, level=0)
    (node,) = onnx.load(convert(model)).graph.node
    assert helper.get_node_attr_value(node, "accuracy_level") == 4
    assert 1e-4 < error(model, convert(model)) < 0.02
