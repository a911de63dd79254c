import numpy as np
import onnx
import pytest

from tests.tuner.data.recording.programs import save
from tuner.backends.ort.tied_weights import read_untransposed
from tuner.backends.reference import reference_runner
from tuner.graph.onnx_files import all_nodes

TABLE = np.random.default_rng(0).standard_normal((600, 8), np.float32)
HEAD = "flipped = Transpose<perm=[1,0]>(table)  {} = MatMul(x, flipped)"
BRANCH = "b () => (float[1,2,600] inner) { " + HEAD.format("inner") + " }"


@pytest.mark.parametrize(
    ("nodes", "is_rewritten"),
    [
        (HEAD.format("y"), True),
        (f"y = If<then_branch={BRANCH}, else_branch={BRANCH}>(go)", True),
        (
            HEAD.format("scores") + "  zero = Sub(flipped, flipped)  none = MatMul(x, zero)  y = Add(scores, none)",
            False,
        ),
    ],
)
def test_the_reference_reads_a_tied_table_as_it_is_stored(nodes, is_rewritten, tmp_path):
    graph = f"g (float[1,2,8] x, bool go) => (float[1,2,600] y) {{ {nodes} }}"
    model = save(tmp_path / "m.onnx", graph, table=TABLE)
    parsed = onnx.load(model)
    assert read_untransposed(parsed) == is_rewritten
    assert any(node.op_type == "Transpose" for node in all_nodes(parsed.graph.node)) != is_rewritten
    x = TABLE[None, :2]
    np.testing.assert_allclose(reference_runner(model)({"x": x, "go": np.array(True)})["y"], x @ TABLE.T, atol=1e-5)
