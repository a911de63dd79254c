import numpy as np
import onnxruntime as ort
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.data.recording.programs import save
from tuner.backends.ort import fusions
from tuner.backends.reference import reference_runner

GRAPH = """g (float[batch,n,32] x, float[{keys},m,32] heard) => (float[batch,n,32] y) {{
    q3 = Mul(x, half)  q4 = Reshape(q3, split)  q = Transpose<perm=[0,2,1,3]>(q4)
    k4 = Reshape(heard, split)  k = Transpose<perm=[0,2,3,1]>(k4)  scaled = Mul(k, half)
    v3 = Tanh(heard)  v4 = Reshape(v3, split)  v = Transpose<perm=[0,2,1,3]>(v4)
    product = MatMul(q, scaled)  scores = {scores}  weights = Softmax<axis=-1>(scores)
    mixed = MatMul(weights, v)  back = Transpose<perm=[0,2,1,3]>(mixed)  y = Reshape(back, joined)
}}"""


@pytest.mark.parametrize(
    ("keys", "scores", "is_fused"),
    [("batch", "Div(product, half)", True), ("batch", "Add(product, half)", False), (1, "Div(product, half)", False)],
)
def test_attention_is_fused_where_nothing_masks_it_or_is_broadcast(keys, scores, is_fused, build, tmp_path):
    constants = {"half": np.float32(0.5), "split": np.array([0, 0, 4, 8]), "joined": np.array([0, 0, 32])}
    model = save(tmp_path / "m.onnx", GRAPH.format(keys=keys, scores=scores), **constants)
    engine = build(model, {"-ort:fusions": "on"}).engine
    assert ("MultiHeadAttention" in models.operators(engine)) == is_fused == fusions.would_change(model)
    draw = np.random.default_rng(0).standard_normal
    inputs = {"x": draw((2, 5, 32), np.float32), "heard": draw((1 if keys == 1 else 2, 7, 32), np.float32)}
    [output] = ort.InferenceSession(engine).run(None, inputs)
    np.testing.assert_allclose(output, reference_runner(model)(inputs)["y"], atol=1e-5)
