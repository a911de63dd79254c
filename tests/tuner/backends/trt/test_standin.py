"""The stand-ins offer nothing that the real modules lack, and are strict enough to catch a careless caller."""

import contextlib
import enum
import functools
import importlib
import inspect

import pytest

from tests.standins.trt_setup import simulated
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.real_bindings import differences, public
from tuner.backends.trt.backend import TensorRtBackend
from tuner.backends.trt.gpu import Gpu
from tuner.core.errors import EngineError
from tuner.settings import Settings


@pytest.mark.parametrize(
    ("ours", "real"),
    [
        ("pynvml", "pynvml"),
        ("tensorrt_rtx", "tensorrt_rtx"),
        ("cuda.bindings.runtime", "cuda.bindings.runtime"),
    ],
)
def test_every_name_value_and_parameter_is_real(ours, real):
    real = pytest.importorskip(real)
    with simulated():
        standin = importlib.import_module(ours)
    assert standin is not real and len(public(standin)) > 5
    assert differences(standin, real, ours) == []


def test_the_comparison_notices_an_invention():
    class Runtime:
        def load_engine(self): ...
        def deserialize_cuda_engine(self, path): ...

    assert len(differences(Runtime, pytest.importorskip("tensorrt_rtx").Runtime, "Runtime")) == 2


def test_the_real_cuda_bindings_take_the_arguments_of_every_call_that_we_make(monkeypatch, tmp_path):
    real = pytest.importorskip("cuda.bindings.runtime")
    if real.cudaDriverGetVersion()[1]:
        pytest.skip("needs a machine with no NVIDIA driver, where simulated pointers can do no harm")
    handles = {"Stream": "cudaStream_t", "_Event": "cudaEvent_t", "_Graph": "cudaGraph_t"}
    handles["_Executable"] = "cudaGraphExec_t"
    called = set()

    def as_real(argument):
        if isinstance(argument, enum.Enum):
            return getattr(getattr(real, type(argument).__name__), argument.name)
        if isinstance(argument, int):
            return argument
        return getattr(real, handles[type(device.handles[int(argument)]).__name__])(int(argument))

    def both(name, ours, *arguments):
        answer = getattr(real, name)(*map(as_real, arguments))
        called.add(name)
        result = ours(*arguments)
        assert len(result) == len(answer), name
        return result

    with simulated() as device:
        cuda = importlib.import_module("cuda.bindings.runtime")
        functions = [name for name in public(cuda) if inspect.isfunction(getattr(cuda, name))]
        for name in functions:
            monkeypatch.setattr(cuda, name, functools.partial(both, name, getattr(cuda, name)))
        backend, inputs = TensorRtBackend(Settings()), models.dense_sample()[0]
        backend.describe()
        plan = backend.build(models.dense(tmp_path / "model.onnx"), {}, [], tmp_path).engine
        with contextlib.closing(backend.load(plan)) as engine:
            engine.run(inputs)
            engine.time(inputs, 2)
        assert backend.device_state()
        with contextlib.closing(TensorRtBackend(Settings(use_managed_memory=True)).load(plan)) as engine:
            engine.run(inputs)
        with pytest.raises(EngineError, match="cudaSetDevice failed"):
            Gpu(0).call("cudaSetDevice", 7)
    assert called == set(functions)


def test_copies_wait_for_a_synchronisation_and_check_their_bounds(device):
    from cuda.bindings import runtime as cuda

    (_, stream), (_, block), (_, host) = cuda.cudaStreamCreate(), cuda.cudaMalloc(4), cuda.cudaMallocHost(8)
    down = cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
    assert cuda.cudaMemcpyAsync(host, block, 8, down, stream) == (cuda.cudaError_t.cudaErrorInvalidValue,)
    assert cuda.cudaMemcpyAsync(block, host, 4, down, stream) == (cuda.cudaError_t.cudaErrorInvalidValue,)
    cuda.cudaMemsetAsync(block, 7, 4, stream)
    cuda.cudaMemcpyAsync(host, block, 4, down, stream)
    assert device.view(host, 1, on_host=True)[0] != 7
    cuda.cudaStreamSynchronize(stream)
    assert device.view(host, 1, on_host=True)[0] == 7
    assert device.leaks() == {"device blocks": 1, "host blocks": 1, "handles": 1}


def test_a_bad_value_builds_and_only_raw_output_says_so(build, monkeypatch, capfd):
    monkeypatch.setattr("tuner.backends.trt.route_proof.check_values", lambda route, knobs: None)
    monkeypatch.setattr("tuner.backends.trt.route_proof.judge", lambda log: (log.errors, log.echoed_route))
    assert build("-copy_ppg=maybe").notes == ([], True)
    assert "-copy_ppg=maybe invalid compilation option, ignored" in capfd.readouterr().err
