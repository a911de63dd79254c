"""A tensor is measured wherever it is read: in either branch, in a body, and in any of those inside another."""

import numpy as np
import onnx
import pytest

from tests.tuner.precision.steps import ORT, TRT, evaluated, parsed, prepare
from tuner.backends.reference import reference_runner
from tuner.graph.onnx_files import model_nodes

TYPE = "float[1,16,4,4]"


def branches(data, result, order):
    """Both read `data`. The samples take the one with the weight w."""
    parts = [
        f"then_branch = t () => ({TYPE} r) {{ r = Conv({data}, w) }}",
        f"else_branch = e () => ({TYPE} r) {{ r = Conv({data}, v) }}",
    ]
    return f"{result} = If(go) <{', '.join(parts[::order])}>"


def loop(inner, start="x", result="y"):
    body = f"b (int64 i, bool c, {TYPE} s) => (bool d, {TYPE} n) {{ d = Identity(c)  {inner} }}"
    return f"{result} = Loop(once, yes, {start}) <body = {body}>"


def scan(inner):
    body = f"b ({TYPE} piece) => ({TYPE} out) {{ {inner} }}"
    return f"u = Unsqueeze(x, first)  all = Scan(u) <num_scan_inputs=1, body = {body}>  y = Squeeze(all, first)"


def outer_branches(order):
    parts = [
        f"then_branch = a () => ({TYPE} p) {{ {branches('x', 'p', order)} }}",
        f"else_branch = b () => ({TYPE} p) {{ {branches('x', 'p', order).replace(', w)', ', v)')} }}",
    ]
    return f"y = If(go) <{', '.join(parts[::order])}>"


NESTINGS = {
    "If": lambda order: branches("x", "y", order),
    "If in If": outer_branches,
    "If in Loop, on an input": lambda order: loop(branches("x", "n", order), start="zeros"),
    "If in Loop, on the state": lambda order: loop(branches("s", "n", order)),
    "If in Scan": lambda order: scan(branches("piece", "out", order)),
    "If in Loop in Scan": lambda order: scan(loop(branches("s", "n", order), "piece", "out")),
}
EACH_NESTING = pytest.mark.parametrize("nesting", NESTINGS)
EITHER_ORDER = pytest.mark.parametrize("order", [1, -1], ids=["taken first", "taken last"])


def nested_model(folder, nesting, order, gain=1.0):
    text = f"""g ({TYPE} x, bool go) => ({TYPE} y) <int64 once = {{1}}, bool yes = {{1}}, int64[1] first = {{0}}>
        {{ {NESTINGS[nesting](order)} }}"""
    weight = gain * np.eye(16)[..., None, None]
    return parsed(folder, text, w=weight, v=weight, zeros=np.zeros((1, 16, 4, 4)))


def sample(size=1.0, go=True):
    return {"x": size * np.random.default_rng(0).standard_normal((1, 16, 4, 4), np.float32), "go": np.array(go)}


def float_weights(model):
    return {node.input[1] for node in model_nodes(onnx.load(model)) if node.op_type == "Conv"} & {"w", "v"}


@EACH_NESTING
@EITHER_ORDER
@pytest.mark.parametrize(("traits", "value"), [(ORT, "int8"), (TRT, "fp16")], ids=["int8", "fp16"])
def test_the_branch_that_the_samples_take_is_converted_and_no_other(traits, value, order, nesting, convert, tmp_path):
    model = nested_model(tmp_path, nesting, order)
    converted = convert(model, traits, (value,), [sample()])
    assert float_weights(converted) == {"v"}
    assert "no sample reaches them" in convert.notes and "all zero" not in convert.notes
    np.testing.assert_allclose(reference_runner(converted)(sample())["y"], sample()["x"], atol=0.05)


@EACH_NESTING
@EITHER_ORDER
def test_an_input_too_large_for_fp16_is_seen_in_whichever_branch_reads_it(order, nesting, convert, tmp_path):
    model = nested_model(tmp_path, nesting, order, gain=1e-3)
    converted = convert(model, TRT, ("fp16",), [sample(1, go=False), sample(1e5)])
    assert "w" in float_weights(converted) and "may not fit in float16" in convert.notes
    run = reference_runner(converted) if "Scan" in nesting else evaluated(converted)
    np.testing.assert_allclose(run(sample(1e5))["y"], sample(100)["x"], rtol=1e-3)


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "scan_input_axes=[1], scan_output_axes=[1],",
        "scan_input_directions=[1], scan_output_axes=[-1],",
        "scan_input_axes=[-1], scan_output_directions=[1],",
    ],
)
def test_a_scan_around_a_branch_gives_the_same_results_while_it_is_measured(layout, new_folder, tmp_path):
    text = f"""g (float[8,8] x, bool go) => (float[8,8] y, float[8] z) {{
        last, all = Scan(start, x) <num_scan_inputs=1, {layout} body = b (float[8] s, float[8] piece)
            => (float[8] n, float[8] out) {{
            sum = Add(s, piece)  out = Identity(sum)
            n = If(go) <then_branch = t () => (float[8] r) {{ inner = Abs(sum)  r = MatMul(inner, w) }},
                        else_branch = e () => (float[8] q) {{ q = Identity(s) }}> }}>
        marked = Mul(all, marks)  y = MatMul(marked, w)  z = MatMul(last, w) }}"""
    model = parsed(tmp_path, text, w=np.eye(8), start=np.zeros(8), marks=np.arange(64).reshape(8, 8) ** 2)
    given = {"x": np.random.default_rng(0).standard_normal((8, 8), np.float32), "go": np.array(True)}
    measured, exact = prepare(model, ORT, [given], new_folder()).plan.measured, reference_runner(model)(given)
    assert (measured["marked"].high, measured["last"].high) == (exact["y"].max(), exact["z"].max())
    assert measured["inner"].high >= exact["z"].max()
