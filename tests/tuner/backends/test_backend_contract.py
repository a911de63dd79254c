"""What every back end must do: ONNX Runtime, TensorRT and RTX on the stand-in and, with a GPU, the real two."""

import contextlib
import shutil

import numpy as np
import onnx
import pytest

from routes import Knobs
from tests.standins.trt_setup import simulated
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.hardware import require_gpu
from tuner.backends import BACKENDS
from tuner.core.errors import BuildError, EngineError, TunerError
from tuner.graph.model import read_interface
from tuner.settings import Settings

UNSUPPORTED = {
    ("onnxruntime", "bfloat16"): "ONNX Runtime has no bfloat16 Add on the CPU",
    ("tensorrt-rtx", "data-dependent"): "TensorRT-RTX cannot parse NonZero",
}


@pytest.fixture(
    scope="module",
    params=[
        "onnxruntime",
        "tensorrt on the stand-in",
        "tensorrt-rtx on the stand-in",
        pytest.param("tensorrt", marks=pytest.mark.gpu),
        pytest.param("tensorrt-rtx", marks=pytest.mark.gpu),
    ],
)
def name(request):
    name, _, standin = request.param.partition(" ")
    with simulated() if standin else contextlib.nullcontext() as device:
        if name != "onnxruntime" and not standin:
            require_gpu(name)
        yield name
        assert not (device and device.leaks())


@pytest.fixture
def backend(name):
    return BACKENDS[name].open(Settings(no_tf32=name != "onnxruntime"))


@pytest.fixture
def model(tmp_path):
    return models.dense(tmp_path / "source" / "model.onnx")


def build(backend, model, folder, route=None, profiles=()):
    folder.mkdir()
    return backend.build(model, route or {}, profiles, folder)


@pytest.fixture
def engine(backend, model, tmp_path):
    with contextlib.closing(backend.load(build(backend, model, tmp_path / "built").engine)) as engine:
        yield engine


def assert_outputs(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape)
        np.testing.assert_allclose(actual[name].astype(float), array.astype(float), rtol=0, atol=1e-4)


def test_describes_itself_the_same_way_twice(name, backend):
    platform = backend.describe()
    assert platform.backend == name and platform.version and platform.device
    assert backend.describe() == platform


def test_inspection_keeps_names_types_and_symbols(backend, tmp_path):
    model = models.dense(tmp_path / "model.onnx", "batch")
    inspection = backend.inspect(model, read_interface(model))
    assert inspection.interface == read_interface(model)
    assert not inspection.reduced_precision


def test_half_precision_counts_as_reduced(backend, tmp_path):
    model = models.CASES["float16"](tmp_path / "model.onnx").model
    assert backend.inspect(model, read_interface(model)).reduced_precision


def test_an_unknown_operator_is_refused_by_name(backend, model, tmp_path):
    unknown = models.single(tmp_path / "unknown.onnx", "NoSuchOperator")
    with pytest.raises(TunerError, match="NoSuchOperator"):
        backend.inspect(unknown, read_interface(model))
    with pytest.raises(BuildError, match="NoSuchOperator"):
        build(backend, unknown, tmp_path / "built")


def test_searched_knobs_are_bounded_and_survive_json(backend, model):
    listed = backend.knobs([model])
    assert listed.searched and all(
        name in listed.searched_values or not listed.knobs[name].open_ended for name in listed.searched
    )
    assert dict(Knobs.from_json(listed.knobs.to_json())) == dict(listed.knobs)


def test_a_route_that_changes_a_knob_builds_a_right_engine(backend, model, tmp_path):
    listed = backend.knobs([model])
    knob = listed.knobs[listed.searched[0]]
    route = {knob.name: next(value for value in knob.values if value != knob.default)}
    built = build(backend, model, tmp_path / "built", route)
    assert built.engine.parent == tmp_path / "built" and built.engine.suffix == backend.engine_suffix
    assert built.identity and not [note for note in built.notes if "route" in note]
    inputs, expected = models.dense_sample()
    with contextlib.closing(backend.load(built.engine)) as engine:
        assert_outputs(engine.run(inputs), expected)


def test_different_models_have_different_identities(backend, model, tmp_path):
    other = models.single(tmp_path / "other.onnx", "Relu")
    assert build(backend, model, tmp_path / "a").identity != build(backend, other, tmp_path / "b").identity


@pytest.mark.parametrize("trait", models.CASES)
def test_a_moved_engine_runs_and_is_timed_on_every_sample(name, backend, trait, tmp_path):
    if reason := UNSUPPORTED.get((name, trait)):
        pytest.skip(reason)
    case = models.CASES[trait](tmp_path / "source" / "model.onnx")
    built = build(backend, case.model, tmp_path / "built", profiles=case.profiles)
    shutil.rmtree(tmp_path / "source")
    moved = (tmp_path / "built").rename(tmp_path / "moved") / built.engine.name
    with contextlib.closing(backend.load(moved)) as engine:
        for inputs, expected in case.samples:
            times = engine.time(inputs, 3)
            assert len(times) == 3 and all(0 < time < 10_000 for time in times)
            assert_outputs(engine.run(inputs), expected)
        assert engine.method


def test_the_caller_owns_the_outputs_and_keeps_its_inputs(engine):
    (first, expected), (second, _) = models.dense_sample(seed=1), models.dense_sample(seed=2)
    outputs = engine.run(first)
    engine.run(second)
    engine.close()
    assert_outputs(outputs, expected)
    assert outputs["y"].flags.writeable
    assert_outputs(first, models.dense_sample(seed=1)[0])


def test_inputs_need_not_be_contiguous(engine):
    inputs, expected = models.dense_sample()
    assert_outputs(engine.run({"x": np.asfortranarray(inputs["x"])}), expected)


@pytest.mark.parametrize("wrong", [{}, {"x": np.zeros((5, 16), np.float32)}, {"x": np.zeros((4, 16), np.int32)}])
def test_wrong_inputs_are_an_error_that_the_engine_survives(engine, wrong):
    with pytest.raises(EngineError):
        engine.run(wrong)
    inputs, expected = models.dense_sample()
    assert_outputs(engine.run(inputs), expected)


def test_two_engines_are_timed_in_turn(backend, engine, model, tmp_path):
    inputs, expected = models.dense_sample()
    with contextlib.closing(backend.load(build(backend, model, tmp_path / "other").engine)) as other:
        assert [len(timed.time(inputs, runs)) for runs in (1, 200) for timed in (engine, other)] == [1, 1, 200, 200]
        assert_outputs(other.run(inputs), expected)


def test_streams_are_timed_and_leave_the_engine_sound(engine):
    inputs, expected = models.dense_sample()
    assert all(0 < engine.time_streams(inputs, 5, streams) < 10_000 for streams in (1, 3, 2))
    with pytest.raises(EngineError):
        engine.time_streams({}, 5, 3)
    assert_outputs(engine.run(inputs), expected)


def test_a_profile_gives_the_models_products_to_timed_layers(backend, model, tmp_path):
    parsed = onnx.load(model)
    for number, node in enumerate(parsed.graph.node):
        node.name = f"/block/{node.op_type}.{number}"
    onnx.save(parsed, model)
    engine, (inputs, _) = build(backend, model, tmp_path / "built").engine, models.dense_sample()
    layers = backend.profile(engine, model, inputs, 3)
    attributed = {name for layer in layers for name in layer.nodes}
    products = {node.name for node in parsed.graph.node if node.op_type in ("MatMul", "Gemm")}
    assert products and products <= attributed <= {node.name for node in parsed.graph.node}
    assert all(layer.kind and layer.time_ms >= 0 for layer in layers)
    assert [layer.kind for layer in backend.profile(engine, None, inputs, 1)] == [layer.kind for layer in layers]
    with pytest.raises(EngineError):
        backend.profile(engine, model, {}, 1)


def test_a_device_gives_its_clock_or_nothing(name, backend):
    state = backend.device_state()
    assert state is None or (state.clock_mhz > 0 and not BACKENDS[name].on_cpu)


@pytest.mark.parametrize("content", [None, b"", b"hello world"])
def test_a_missing_or_damaged_engine_is_an_engine_error(backend, content, tmp_path):
    path = tmp_path / f"engine{backend.engine_suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(EngineError):
        backend.load(path)
    with pytest.raises(EngineError):
        backend.profile(path, None, {}, 1)
