import threading

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.tuner.backends.ort import models
from tuner.backends.ort import session
from tuner.backends.reference import reference_runner
from tuner.core.errors import EngineError

TYPES = [np.float16, np.float64, np.bool_, np.int64, np.uint8]
TYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def passing(path, **arrays):
    """A model that returns each input, under its name with an underscore."""
    net = models.Net()
    specs = {name: (helper.np_dtype_to_tensor_dtype(array.dtype), None) for name, array in arrays.items()}
    for name in arrays:
        net.node("Identity", name, output=f"{name}_")
    return net.save(path, specs, {f"{name}_": spec for name, spec in specs.items()}, opset=21, ir_version=10)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_and_layout_comes_back_as_it_went_in(dtype, tmp_path):
    table = np.arange(6).reshape(2, 3).astype(dtype)
    run = reference_runner(passing(tmp_path / "m.onnx", x=table))
    for array in (table, table.T, table[:, ::2], table[:0], table[1, 1], np.asarray(table[1, 2])):
        result = run({"x": array})["x_"]
        assert (result.dtype, result.shape, result.tolist()) == (array.dtype, array.shape, array.tolist())
        assert result.flags.writeable and not np.shares_memory(result, array)


def test_big_endian_input(tmp_path):
    run = reference_runner(passing(tmp_path / "m.onnx", x=np.zeros(1, np.float32)))
    assert run({"x": np.array([1.5, 2], ">f4")})["x_"].tolist() == [1.5, 2]


@pytest.mark.parametrize("beside", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("texts", [np.array(["a", "é"]), np.array([b"a", "é".encode()], object)])
def test_strings(texts, beside, tmp_path):
    inputs = {"text": texts, "x": np.ones(2, beside), "step": np.array(3)}
    outputs = reference_runner(passing(tmp_path / "m.onnx", **inputs))(inputs)
    assert {name: array.tolist() for name, array in outputs.items()} == {"text_": ["a", "é"], "x_": [1, 1], "step_": 3}


def test_four_bit_integers_of_an_odd_count(tmp_path):
    net = models.Net()
    net.node("DequantizeLinear", "x", net.constant(2), output="doubled")
    net.node("QuantizeLinear", "doubled", net.constant(1), net.constant(0, ml_dtypes.int4), output="y")
    four_bit = (TensorProto.INT4, [3])
    model = net.save(tmp_path / "m.onnx", {"x": four_bit}, {"y": four_bit, "doubled": [3]}, opset=21, ir_version=10)
    outputs = reference_runner(model)({"x": np.array([-3, 1, 2], ml_dtypes.int4)})
    assert outputs["y"].dtype == ml_dtypes.int4
    assert outputs["y"].tolist() == outputs["doubled"].tolist() == [-6, 2, 4]


def test_outputs_belong_to_the_caller(tmp_path):
    net = models.Net()
    fixed = net.constant([1, 2])
    net.node("Add", "x", fixed, output="y")
    run = reference_runner(net.save(tmp_path / "m.onnx", {"x": [2]}, {"y": [2], fixed: [2]}))
    first = run({"x": np.zeros(2, np.float32)})
    first[fixed][:] = 0
    assert run({"x": np.ones(2, np.float32)})["y"].tolist() == [2, 3]
    assert first["y"].tolist() == [1, 2]


def test_a_failed_run_gives_the_runtimes_reason_and_logs_nothing(tmp_path, capfd):
    net = models.Net()
    net.node("Gather", net.weight(4), "x", output="y")
    run = reference_runner(net.save(tmp_path / "m.onnx", {"x": (TensorProto.INT64, [1])}, {"y": [1]}))
    with pytest.raises(EngineError, match="idx=9"):
        run({"x": np.array([9])})
    with pytest.raises(EngineError, match=r"\['x'\]"):
        run({})
    assert capfd.readouterr() == ("", "")


def test_streams_overlap_and_their_time_is_shared_among_all_requests(tmp_path, monkeypatch):
    model = models.chain(tmp_path / "m.onnx")
    opened, together, clock = session.open_session(model, {}), threading.Barrier(3, timeout=30), [0.0]

    def run(names, feeds):
        if together.wait() == 0:
            clock[0] += 0.006
        together.wait()

    opened.run = run
    monkeypatch.setattr(session, "perf_counter", lambda: clock[0])
    assert session.SessionEngine(opened, model).time_streams(models.samples(model)[0], 4, 3) == pytest.approx(2)
