"""Operators that only a plugin knows. To the stand-in, any shared library libNAME.so provides NAME."""

import contextlib

import numpy as np
import onnx
import pytest

from tests.tuner.backends.trt import models
from tests.tuner.precision.steps import parsed
from tuner.core.errors import EngineError, TunerError
from tuner.graph.model import read_interface

X = np.arange(4, dtype=np.float32)


def doubles(backend, path):
    with contextlib.closing(backend.load(path)) as engine:
        return engine.run({"x": X})["y"].tolist() == (2 * X).tolist()


def test_standard_plugins_are_initialised(backend, build, tmp_path):
    case = models.Case(models.single(tmp_path / "plugin.onnx", "Standard_TRT"), [])
    assert doubles(backend(), build(case=case).engine)


@pytest.mark.parametrize("flag", ["staticPlugins", "dynamicPlugins", "setPluginsToSerialize"])
def test_a_users_plugin_is_loaded_to_inspect_build_and_run(backend, build, flag, tmp_path):
    library, case = models.plugin(tmp_path, f"From_{flag}")
    interface = read_interface(case.model)
    with pytest.raises(TunerError, match=f"From_{flag} node 'only'.* --staticPlugins or --dynamicPlugins"):
        backend().inspect(case.model, interface)
    assert backend(**{flag: library}).inspect(case.model, interface).interface == interface
    assert doubles(backend(**{flag: library}), build(case=case, **{flag: library}).engine)


def test_only_a_serialised_plugin_travels_with_the_engine(backend, build, tmp_path):
    library, case = models.plugin(tmp_path, "Travelling")
    with pytest.raises(EngineError, match=r"Cannot find plugin: Travelling.*dynamic_plugins"):
        backend().load(build(case=case, dynamicPlugins=library).engine)
    stored = build(case=case, dynamicPlugins=library, setPluginsToSerialize=library)
    assert doubles(backend(versionCompatible=True), stored.engine)


@pytest.mark.parametrize("flag", ["staticPlugins", "dynamicPlugins", "setPluginsToSerialize"])
def test_a_file_that_is_no_library_is_refused_before_any_build(backend, flag, tmp_path):
    (tmp_path / "notes.so").write_text("hello")
    with pytest.raises(TunerError, match=r"Cannot (open|register) .*notes\.so"):
        backend(**{flag: "notes.so"}).describe()


def test_a_model_with_a_plugin_is_calibrated_by_the_back_end(simulate, tune, tmp_path):
    simulate()
    text = "g (float[4,32] x) => (float[4,32] y) { a = Standard_TRT(x)  y = MatMul(a, w) }"
    model = parsed(tmp_path, text, w=(32, 32))
    np.save(tmp_path / "x.npy", np.linspace(-3, 3, 128, dtype=np.float32).reshape(4, 32))
    tune(f"--onnx={model}", "--loadInputs=x:x.npy", "--setBuildRoute=-precision:.*=int8", "--saveModel=int8.onnx")
    graph = onnx.load(tmp_path / "int8.onnx").graph
    (quantiser,) = [node for node in graph.node if node.op_type == "QuantizeLinear"]
    (scale,) = [tensor for tensor in graph.initializer if tensor.name == quantiser.input[1]]
    # The plugin doubles its input, which only the back end could find out.
    assert onnx.numpy_helper.to_array(scale) == pytest.approx(6 / 127, rel=1e-3)
