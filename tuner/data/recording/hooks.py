"""Watching ONNX Runtime's Python classes. Whatever goes wrong here, the program's own call goes on as it would."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .layout import FOLDER_VARIABLE
from .recorder import Inputs, Recorder
from .writer import Writer

_MODEL, _BOUND_INPUTS, _BOUND_OUTPUTS = "_tuner_model", "_tuner_inputs", "_tuner_outputs"
"""The attributes that sessions and bindings are given."""
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_ONNX_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip
_FOLDER = os.environ.get(FOLDER_VARIABLE)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _recorder_of(process: int) -> Recorder:
    return Recorder(Writer(Path(str(_FOLDER))))


def _recorder() -> Recorder:
    """A forked child starts afresh."""
    return _recorder_of(os.getpid())


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Keep a failure to record from the program, and leave its reason for `tuner record` to tell."""
    try:
        yield
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error)[:200]
        with contextlib.suppress(Exception):
            _recorder().add_problem(f"{type(error).__name__}: {reason}")


class _Call:
    """One run of a session."""

    def __init__(self, session: Any, read_inputs: Callable[[], Mapping[str, Any]]) -> None:
        self._session = session
        self._inputs: Inputs | None = None
        with _unnoticed():
            arrays = {name: _to_array(session, name, value) for name, value in read_inputs().items()}
            self._inputs = _recorder().take_inputs(arrays)
        self._started = time.perf_counter()

    def end(self, names: Any, read_outputs: Callable[[], Any]) -> None:
        milliseconds = 1000 * (time.perf_counter() - self._started)
        if self._inputs is None:
            return
        with _unnoticed():
            names = names or [output.name for output in self._session.get_outputs()]
            outputs = dict(zip(names, map(_output_array, read_outputs())))  # noqa: B905
            _recorder().add_call(getattr(self._session, _MODEL), self._inputs, outputs, milliseconds)


def watch(runtime: Any) -> None:
    """`runtime` is the module that defines the sessions. An older one lacks some of these methods."""
    if not _FOLDER:
        return
    _wrap(runtime.InferenceSession, "__init__", _open)
    for name in ("run", "run_with_ort_values"):
        _wrap(runtime.Session, name, _run)
    _wrap(runtime.Session, "run_async", _run_async)
    _wrap(runtime.Session, "run_with_iobinding", _run_with_binding)
    _wrap(runtime.Session, "run_with_ortvaluevector", _run_with_vectors)
    for name in ("bind_cpu_input", "bind_ortvalue_input"):
        _wrap(runtime.IOBinding, name, _bind_value)
    _wrap(runtime.IOBinding, "bind_input", _bind_pointer)
    for name in ("bind_output", "bind_ortvalue_output"):
        _wrap(runtime.IOBinding, name, _bind_output)
    _wrap(runtime.IOBinding, "clear_binding_inputs", functools.partial(_clear, _BOUND_INPUTS))
    _wrap(runtime.IOBinding, "clear_binding_outputs", functools.partial(_clear, _BOUND_OUTPUTS))


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """The hook is given the call to make, and then its arguments by position."""
    method = getattr(owner, name, None)
    if method is None:
        return
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            given = args
        else:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:
                return method(*args, **kwargs)
            given, kwargs = bound.args, bound.kwargs
        if len(given) < _required_arguments(hook):
            return method(*given, **kwargs)
        return hook(functools.partial(method, **kwargs), *given)

    setattr(owner, name, wrapper)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _required_arguments(hook: Callable[..., Any]) -> int:
    """With fewer, the call is the program's mistake, which the runtime must report in its own words."""
    return len(inspect.signature(hook).parameters) - 2


def _open(method: Any, session: Any, model: Any, *rest: Any) -> None:
    method(session, model, *rest)
    with _unnoticed():
        if isinstance(model, bytes):
            setattr(session, _MODEL, _recorder().add_model_bytes(model))
        else:
            setattr(session, _MODEL, _recorder().add_model_file(os.fspath(model)))


def _run(method: Any, session: Any, names: Any, feeds: Any, *rest: Any) -> Any:
    call = _Call(session, lambda: feeds)
    outputs = method(session, names, feeds, *rest)
    call.end(names, lambda: outputs)
    return outputs


def _run_async(method: Any, session: Any, names: Any, feeds: Any, callback: Any, *rest: Any) -> Any:
    call = _Call(session, lambda: feeds)

    def record_then_call_back(outputs: Any, user_data: Any, error: Any) -> Any:
        if not error:
            call.end(names, lambda: outputs)
        return callback(outputs, user_data, error)

    return method(session, names, feeds, record_then_call_back, *rest)


def _run_with_binding(method: Any, session: Any, binding: Any, *rest: Any) -> Any:
    call = _Call(session, lambda: _bound(binding, _BOUND_INPUTS))
    result = method(session, binding, *rest)
    call.end(list(_bound(binding, _BOUND_OUTPUTS)), functools.partial(_bound_outputs, binding))
    return result


def _run_with_vectors(
    method: Any, session: Any, options: Any, feed_names: Any, feeds: Any, names: Any, fetches: Any, *rest: Any
) -> Any:
    call = _Call(session, lambda: {name: feeds[index] for index, name in enumerate(feed_names)})
    result = method(session, options, feed_names, feeds, names, fetches, *rest)
    call.end(names, lambda: [fetches[index] for index in range(len(fetches))])
    return result


def _bind_value(method: Any, binding: Any, name: str, value: Any, *rest: Any) -> None:
    method(binding, name, value, *rest)
    _bound(binding, _BOUND_INPUTS)[name] = value


def _bind_pointer(method: Any, binding: Any, name: str, *place: Any) -> None:
    method(binding, name, *place)
    with _unnoticed():
        _bound(binding, _BOUND_INPUTS)[name] = Pointer(*place)


def _bind_output(method: Any, binding: Any, name: str, *rest: Any) -> None:
    method(binding, name, *rest)
    _bound(binding, _BOUND_OUTPUTS)[name] = None


def _clear(attribute: str, method: Any, binding: Any, *rest: Any) -> None:
    method(binding, *rest)
    _bound(binding, attribute).clear()


def _bound(binding: Any, attribute: str) -> dict[str, Any]:
    names: dict[str, Any] = vars(binding).setdefault(attribute, {})
    return names


def _bound_outputs(binding: Any) -> Any:
    binding.synchronize_outputs()
    values = binding.get_outputs()
    if all(value.device_name() == "cpu" for value in values):
        return values
    return binding.copy_outputs_to_cpu()


class Pointer:
    """A tensor that was bound by its address, as PyTorch's are."""

    def __init__(self, device: str, device_id: int, element_type: Any, shape: Any, address: int) -> None:
        self._device = device
        self._device_id = device_id
        self._element_type = element_type
        self._shape = tuple(shape)
        self._address = address

    def read(self, session: Any) -> Any:
        dtype = np.dtype(_ONNX_TYPES.get(self._element_type, self._element_type))
        size = int(np.prod(self._shape)) * dtype.itemsize
        if size == 0:
            return np.empty(self._shape, dtype)
        if self._device.lower() != "cpu":
            return self.copy_from_device(session)
        memory = memoryview((ctypes.c_char * size).from_address(self._address))
        return np.frombuffer(memory, dtype).reshape(self._shape)

    def copy_from_device(self, session: Any) -> Any:
        """The runtime copies bound outputs from any provider's device, so this is bound as one, and never run."""
        names = [output.name for output in session.get_outputs() if output.type.startswith("tensor")]
        binding = session.io_binding()
        binding.bind_output(names[0], self._device, self._device_id, self._element_type, self._shape, self._address)
        return binding.copy_outputs_to_cpu()[0]


def _to_array(session: Any, name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Pointer):
        return value.read(session)
    if hasattr(value, "is_tensor"):
        return value.numpy()
    declared = {each.name: each.type for each in session.get_inputs()}.get(name, "")
    if not declared.startswith("tensor("):
        raise TypeError(f"The input {name!r} is a {declared or 'value'}, and only tensors are recorded.")
    element = declared[len("tensor(") : -1]
    return np.asarray(value, _NUMPY_NAMES.get(element, element))


def _output_array(value: Any) -> Any:
    """An output is read only to be linked, so one that NumPy cannot hold is left as it is."""
    if hasattr(value, "is_tensor") and value.is_tensor():
        with contextlib.suppress(Exception):
            return value.numpy()
    return value
