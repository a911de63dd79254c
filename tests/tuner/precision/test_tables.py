"""Embedding tables, heads that are tied to them, and a head whose top scores are exact."""

import numpy as np
import onnx
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import TRT, listed, parsed
from tuner.backends.reference import reference_runner

ROWS, WIDTH = 4096, 144
"""The width is no multiple of any block."""
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
LOUD = np.where(np.arange(WIDTH) % 30 == 0, 300, 1)
ERRORS = {"int8": 0.03, "int8_fast": 0.03, "int8_token": 0.03, "w8": 0.02, "w4": 0.15, "w4_fast": 0.2}
HEADS = {
    "transposed": ("t = Transpose(table)  logits = MatMul(h, t)", {}),
    "gemm": ("logits = Gemm<transB=1>(h, table)", {}),
    "copied": ("logits = MatMul(h, copy)", {"copy": TABLE.T}),
}


def ids(*shape, seed=0):
    return {"ids": np.random.default_rng(seed).integers(-ROWS, ROWS, shape)}


def errors(model, converted, sample):
    exact, found = (reference_runner(path)(sample) for path in (model, converted))
    return {name: np.linalg.norm(found[name] - value) / np.linalg.norm(value) for name, value in exact.items()}


def lookup(folder, table=TABLE, indices="[b,n]", rows=f"[b,n,{WIDTH}]"):
    return parsed(folder, f"g (int64{indices} ids) => (float{rows} e) {{ e = Gather(table, ids) }}", table=table)


def language_model(folder, head, **weights):
    text = f"""g (int64[n] ids) => (float[n,{WIDTH}] e, float[n,{ROWS}] logits) {{
        e = Gather(table, ids)  s = Tanh(e)  h = Mul(s, loud)  {head} }}"""
    return parsed(folder, text, table=TABLE, loud=LOUD, **weights)


@pytest.mark.parametrize(("value", "share"), [("int8", 0.26), ("w8", 0.32), ("w4", 0.18)])
def test_a_table_shrinks_and_every_row_stays_near(value, share, tmp_path, convert):
    model = lookup(tmp_path)
    assert list(listed(model)) == [f"-precision:table_{ROWS}x{WIDTH}"]
    converted = convert(model, values=(value,), samples=[ids(2, 3)])
    assert converted.stat().st_size < share * model.stat().st_size
    assert errors(model, converted, ids(4, 100, seed=1))["e"] < ERRORS[value]
    assert reference_runner(converted)(ids(2, 0))["e"].shape == (2, 0, WIDTH)


def test_one_index_gives_one_row(tmp_path, convert):
    model = lookup(tmp_path, indices="", rows=f"[{WIDTH}]")
    assert errors(model, convert(model, values=("w4",), samples=[]), {"ids": np.array(7)})["e"] < ERRORS["w4"]


def test_a_table_with_an_infinity_stays_as_it_is(tmp_path, convert):
    table = TABLE.copy()
    table[9, 9] = -np.inf
    model = lookup(tmp_path, table)
    converted = convert(model, samples=[ids(2, 3)])
    assert np.array_equal(reference_runner(converted)({"ids": np.array([[9]])})["e"][0, 0], table[9])
    assert "holds an infinity" in convert.notes


def test_tensorrt_leaves_tables_alone(tmp_path):
    assert not listed(lookup(tmp_path), TRT)


@pytest.mark.parametrize(
    ("head", "value"), [*(("transposed", value) for value in ERRORS), ("gemm", "w8"), ("copied", "int8")]
)
def test_a_tied_head_and_its_table_are_one_region_and_are_stored_once(head, value, tmp_path, convert):
    text, weights = HEADS[head]
    model = language_model(tmp_path, text, **weights)
    assert list(listed(model)) == ["-precision:head"]
    converted = convert(model, values=(value,), samples=[ids(16, seed=seed) for seed in range(4)])
    stored = [tensor for tensor in onnx.load(converted).graph.initializer if np.prod(tensor.dims) >= TABLE.size / 2]
    assert len(stored) == 1 and stored[0].data_type != onnx.TensorProto.FLOAT
    found = errors(model, converted, ids(50, seed=9))
    assert found["e"] < 2 * ERRORS[value] and found["logits"] < ERRORS[value]


def test_a_head_of_the_same_shape_with_other_weights_is_not_tied(tmp_path):
    other = TABLE.T.copy()
    other[-1, -1] += 1
    model = language_model(tmp_path, "logits = MatMul(h, other)", other=other)
    assert list(listed(model)) == ["-precision:head", f"-precision:table_{ROWS}x{WIDTH}"]


def test_the_heads_of_two_branches_share_one_table(tmp_path, convert):
    branch = (
        "{0} () => (float[n,{1}] {0}y) {{ {0}e = Gather(table, ids)  {0}t = Transpose(table)  {0}h = Mul({0}e, loud)"
    )
    branch += "  {0}y = MatMul({0}h, {0}t) }}"
    text = f"""g (int64[n] ids, bool first) => (float[n,{ROWS}] logits) {{
        logits = If(first) <then_branch = {branch.format("a", ROWS)}, else_branch = {branch.format("b", ROWS)}> }}"""
    model = parsed(tmp_path, text, table=TABLE, loud=LOUD)
    converted = convert(model, samples=[ids(64) | {"first": np.array(False)}])
    assert converted.stat().st_size < 0.35 * model.stat().st_size
    for first in (True, False):
        assert errors(model, converted, ids(9, seed=1) | {"first": np.array(first)})["logits"] < ERRORS["int8"]


@pytest.mark.parametrize(
    "head",
    ["logits = MatMul(h, w)", "m = MatMul(h, w)  logits = Add(bias, m)", "logits = Gemm<transB=1>(h, table, bias)"],
)
def test_a_rescored_head_gives_the_best_tokens_their_exact_scores(head, tmp_path, convert):
    bias = np.random.default_rng(1).normal(0, 100, ROWS)
    text = f"g (float[n,{WIDTH}] h) => (float[n,{ROWS}] logits) {{ {head} }}"
    model = parsed(tmp_path, text, w=TABLE.T, table=TABLE, bias=bias)
    sample = {"h": np.random.default_rng(2).standard_normal((40, WIDTH), np.float32)}
    run = reference_runner(convert(model, values=("w4_rescored",), samples=[]))
    exact, found = reference_runner(model)(sample)["logits"], run(sample)["logits"]
    best = np.argsort(-exact, axis=1)[:, :10]
    np.testing.assert_allclose(np.take_along_axis(found, best, 1), np.take_along_axis(exact, best, 1), rtol=1e-4)
    assert np.abs(found - exact).mean() > 0.1, "The other scores come from four bits."
    assert run({"h": sample["h"][:0]})["logits"].shape == (0, ROWS)


def test_a_rescored_head_leaves_its_table_exact_and_copies_nothing(tmp_path, convert):
    model = language_model(tmp_path, HEADS["copied"][0], **HEADS["copied"][1])
    converted = convert(model, values=("w4_rescored",), samples=[])
    assert errors(model, converted, ids(9))["e"] == 0
    assert converted.stat().st_size < 1.25 * TABLE.nbytes


def test_only_a_vocabularys_head_is_rescored(tmp_path):
    model = models.chain(tmp_path / "m.onnx", (16, ROWS, 16, 100))
    assert not any("w4_rescored" in region.formats for region in listed(model).values())
