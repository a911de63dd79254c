"""An execution context and the memory of its inputs and outputs."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tuner.backends.trt import releases
from tuner.backends.trt.datatypes import dtype_name
from tuner.backends.trt.gpu import Gpu, Memory
from tuner.backends.trt.layouts import LAYOUTS
from tuner.backends.trt.library import one_line
from tuner.backends.trt.loading import LoadedPlan, failure
from tuner.core.errors import EngineError
from tuner.core.tensors import Shape, Tensors

_NAN_BYTE = 0xFF


class _Tensor:
    """One input or output, with its host and device memory."""

    def __init__(self, trt: Any, gpu: Gpu, engine: Any, name: str, is_managed: bool) -> None:
        self.name = name
        type_name = dtype_name(name, engine.get_tensor_dtype(name))
        self.dtype = np.dtype(getattr(ml_dtypes, type_name, type_name))
        self.is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        self.on_device = engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
        self.is_shape = self.is_input and engine.is_shape_inference_io(name)
        self.alias: str | None = None
        """The input that this output is written into, as a KV cache is."""
        if not self.is_input and releases.has(trt, releases.ALIASED_OUTPUTS):
            self.alias = engine.get_aliased_input_tensor(name) or None
        self.shape: Shape = tuple(engine.get_tensor_shape(name))
        self.host, self.device = Memory(gpu, on_host=True), Memory(gpu, on_host=False, is_managed=is_managed)
        self.device_address = 0
        profiles = range(engine.num_optimization_profiles)
        self.limits = [self._limits(engine, index) for index in profiles]
        self.layouts = [LAYOUTS.get(engine.get_tensor_format(name, index).name) for index in profiles]
        self.layout = self.layouts[0]

    def _limits(self, engine: Any, profile: int) -> tuple[Shape, Shape]:
        """The least and greatest shape of an input or, for a shape input, its values."""
        if self.is_shape:
            # The profile comes first here, whatever the binding's own documentation says.
            bounds = engine.get_tensor_profile_values(profile, self.name)
        elif self.is_input and -1 in self.shape:
            bounds = engine.get_tensor_profile_shape(self.name, profile)
        else:
            bounds = [self.shape]
        return tuple(bounds[0]), tuple(bounds[-1])

    def extent(self, array: NDArray[Any]) -> Shape:
        return tuple(array.ravel().tolist()) if self.is_shape else array.shape

    def fits(self, array: NDArray[Any], profile: int) -> bool:
        extent, (least, most) = self.extent(array), self.limits[profile]
        return len(extent) == len(least) and all(a <= b <= c for a, b, c in zip(least, extent, most, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self._stored_shape) * self.dtype.itemsize

    def write(self, array: NDArray[Any]) -> None:
        self.shape = array.shape
        self._host_view()[...] = self.layout.pack(array) if self.layout else array

    def read(self) -> NDArray[Any]:
        return (self.layout.unpack(self._host_view(), self.shape) if self.layout else self._host_view()).copy()

    @property
    def _stored_shape(self) -> Shape:
        return self.layout.stored_shape(self.shape) if self.layout else self.shape

    def _host_view(self) -> NDArray[Any]:
        memory = (ctypes.c_char * self.nbytes).from_address(self.host.reserve(self.nbytes))
        return np.frombuffer(memoryview(memory), self.dtype).reshape(self._stored_shape)


class Bindings:
    """The tensors of one execution context."""

    def __init__(self, plan: LoadedPlan, gpu: Gpu, stream: Any) -> None:
        library, settings, preferred = plan.library, plan.settings, plan.settings.use_profile
        self._library, self._gpu, self._stream = library, gpu, stream
        self._profiles = sorted(range(plan.engine.num_optimization_profiles), key=lambda index: index != preferred)
        names = [plan.engine.get_tensor_name(index) for index in range(plan.engine.num_io_tensors)]
        tensors = [_Tensor(library.trt, gpu, plan.engine, name, settings.use_managed_memory) for name in names]
        self._activations = Memory(gpu, on_host=False) if settings.allocation_strategy == "runtime" else None
        persisting = int(ratio * gpu.persisting_cache_bytes) if (ratio := settings.persistent_cache_ratio) else 0
        self.context = plan.new_context()
        if persisting:
            self.context.persistent_cache_limit = persisting
        self._inputs = {tensor.name: tensor for tensor in tensors if tensor.is_input}
        self._outputs = {tensor.name: tensor for tensor in tensors if not tensor.is_input}
        self._allocation_errors: list[EngineError] = []
        self._allocator = _output_allocator(library.trt, self._outputs, self._allocation_errors)

    def bind(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        """Sets the profile, shapes and addresses, and puts the inputs in host memory. The stream must be idle."""
        arrays = self._checked(inputs)
        profile = self._profile_for(arrays)
        with self._library.logging() as log:
            try:
                accepted = self._bind_inputs(arrays, profile) and not self.context.infer_shapes()
            except RuntimeError as error:
                log.add(one_line(error), is_error=True)
                accepted = False
            if not accepted or not all(map(self._bind_output, self._outputs.values())):
                raise failure("The engine refuses these inputs", log)
        if self._activations:
            size = self.context.update_device_memory_size_for_shapes()
            self.context.set_device_memory(self._activations.reserve(size), size)

    def _checked(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        if inputs.keys() != self._inputs.keys():
            given = ", ".join(map(str, inputs)) or "none"
            raise EngineError(f"The engine takes the inputs {', '.join(self._inputs)}, and was given {given}.")
        arrays = {name: np.asarray(array) for name, array in inputs.items()}
        for name, array in arrays.items():
            wanted = self._inputs[name].dtype
            # TensorRT itself narrows a model's float64 inputs.
            if array.dtype.name != wanted.name and (array.dtype.name, wanted.name) != ("float64", "float32"):
                raise EngineError(f"The input {name!r} must be {wanted.name}, not {array.dtype.name}.")
        return arrays

    def _profile_for(self, arrays: Tensors) -> int:
        for profile in self._profiles:
            if all(tensor.fits(arrays[name], profile) for name, tensor in self._inputs.items()):
                return profile
        profile = self._profiles[0]
        tensor = next(tensor for name, tensor in self._inputs.items() if not tensor.fits(arrays[name], profile))
        allowed = " to ".join(str(list(limit)) for limit in dict.fromkeys(tensor.limits[profile]))
        raise EngineError(
            f"The input {tensor.name!r} has the {'values' if tensor.is_shape else 'shape'} "
            f"{list(tensor.extent(arrays[tensor.name]))}, and the engine takes {allowed}"
            f"{f' in profile {profile}; no other profile fits' if len(self._profiles) > 1 else ''}."
        )

    def _bind_inputs(self, arrays: Tensors, profile: int) -> bool:
        if profile != self.context.active_optimization_profile:
            self.context.set_optimization_profile_async(profile, int(self._stream))
        for tensor in (*self._inputs.values(), *self._outputs.values()):
            tensor.layout = tensor.layouts[profile]
        for name, tensor in self._inputs.items():
            tensor.write(arrays[name])
            if not self.context.set_input_shape(name, tensor.shape) or not self._set_address(tensor):
                return False
        return True

    def _bind_output(self, tensor: _Tensor) -> bool:
        tensor.shape = tuple(self.context.get_tensor_shape(tensor.name))
        if tensor.alias:
            tensor.device_address = self._inputs[tensor.alias].device_address
            return bool(self.context.set_tensor_address(tensor.name, tensor.device_address))
        if -1 not in tensor.shape:
            return self._set_address(tensor)
        # The shape depends on the data, so TensorRT asks for memory while it runs.
        tensor.device_address = 0
        return bool(self.context.set_output_allocator(tensor.name, self._allocator))

    def _set_address(self, tensor: _Tensor) -> bool:
        address = (tensor.device if tensor.on_device else tensor.host).reserve(tensor.nbytes)
        tensor.device_address = address if tensor.on_device else 0
        return bool(self.context.set_tensor_address(tensor.name, address))

    def upload(self) -> None:
        for tensor in self._on_device(self._inputs):
            self._copy(tensor.device_address, tensor.host.address, tensor.nbytes, "cudaMemcpyHostToDevice")

    def spoil_outputs(self) -> None:
        """Fresh device memory can still hold another engine's right answer."""
        for tensor in self._on_device(self._outputs):
            if not tensor.alias:
                self._gpu.call("cudaMemsetAsync", tensor.device_address, _NAN_BYTE, tensor.nbytes, self._stream)

    def enqueue(self) -> bool:
        return bool(self.context.execute_async_v3(int(self._stream)))

    def run(self) -> None:
        """Enqueues, or raises with the reason."""
        self._allocation_errors.clear()
        with self._library.logging() as log:
            if not self.enqueue():
                raise self._allocation_errors.pop() if self._allocation_errors else failure("The engine fails", log)

    def download(self) -> None:
        for tensor in self._on_device(self._outputs):
            host = tensor.host.reserve(tensor.nbytes)
            self._copy(host, tensor.device_address, tensor.nbytes, "cudaMemcpyDeviceToHost")

    def fetch_outputs(self) -> Tensors:
        """Copies of the outputs, once all that is queued has run."""
        self.download()
        self._gpu.call("cudaStreamSynchronize", self._stream)
        for name, tensor in self._outputs.items():
            if -1 in tensor.shape:
                raise EngineError(f"The engine did not report the shape of its output {name!r}.")
        return {name: tensor.read() for name, tensor in self._outputs.items()}

    @staticmethod
    def _on_device(tensors: Mapping[str, _Tensor]) -> list[_Tensor]:
        return [tensor for tensor in tensors.values() if tensor.device_address and min(tensor.shape, default=1) > 0]

    def _copy(self, target: int, source: int, size: int, direction: str) -> None:
        kind = getattr(self._gpu.cuda.cudaMemcpyKind, direction)
        self._gpu.call("cudaMemcpyAsync", target, source, size, kind, self._stream)

    def close(self) -> None:
        self.context = None
        if self._activations:
            self._activations.close()
        for tensor in (*self._inputs.values(), *self._outputs.values()):
            tensor.host.close()
            tensor.device.close()


def _output_allocator(trt: Any, outputs: Mapping[str, _Tensor], errors: list[EngineError]) -> Any:
    class OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
        """Gives memory to outputs whose shape depends on the data."""

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            tensor = outputs[name]
            try:
                start = tensor.device.reserve(size + alignment)
            except EngineError as error:
                # An exception cannot cross TensorRT's C++, but a null address makes the run fail.
                errors.append(error)
                return 0
            tensor.device_address = start + -start % max(alignment, 1)
            return tensor.device_address

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            outputs[name].shape = tuple(shape)

    return OutputAllocator()
