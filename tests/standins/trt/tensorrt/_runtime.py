"""Loading and running plans."""

import functools
import json
import math
import weakref

from simulated_gpu import DEVICE, Fault, Stream

from tensorrt import _enums as enums
from tensorrt._base import Bound, IOutputAllocator, IPluginRegistry, IProfiler, check_address, start
from tensorrt._builder import MAGIC
from tensorrt._inspector import EngineInspector, layers_of

_ALIGNMENT = 512
_LAZY = enums.DynamicShapesKernelSpecializationStrategy.LAZY


class _HoldsMemory(Bound):
    _held = 0

    def _hold(self):
        if not DEVICE.has_room(DEVICE.scenario.engine_bytes // 2):
            return self._error(DEVICE.scenario.no_room)
        self._held, self._scenario = DEVICE.scenario.engine_bytes // 2, DEVICE.scenario
        DEVICE.engine_memory += self._held
        return self

    def __del__(self):
        if self._held and self._scenario is DEVICE.scenario:
            DEVICE.engine_memory -= self._held


class Runtime(Bound):
    engine_host_code_allowed = False
    tempfile_control_flags = 3
    temporary_directory = ""
    _is_lean = False

    def __init__(self, logger):
        self._logger, self._registry = start(logger), IPluginRegistry(logger)

    def get_plugin_registry(self):
        return self._registry

    def load_runtime(self, path):
        if self._registry.load_library(path) is None:
            return None
        lean = Runtime(self._logger)
        lean._is_lean = True
        return lean

    def deserialize_cuda_engine(self, serialized_engine):
        magic, header, model = [*bytes(serialized_engine).split(b"\n", 2), b"", b""][:3]
        if magic != MAGIC or not model or len(model) != (header := json.loads(header))["size"]:
            return self._error("Serialization assertion header.magicTag == kEXPECTED_MAGIC_TAG failed")
        if ("VERSION_COMPATIBLE" in header["flags"] or header["stored_plugins"]) and not self.engine_host_code_allowed:
            return self._error("Cannot deserialize engine with lean runtime since getEngineHostCodeAllowed() is false")
        if missing := set(header["plugins"]) - {*self._registry._operators(), *header["stored_plugins"]}:
            return self._error(f"Cannot find plugin: {min(missing)}, version: 1")
        engine = ICudaEngine(self._logger, header, model)
        engine._loaded_with = self._settings() | {"is_lean": self._is_lean}
        return engine._hold()


class IRuntimeConfig(Bound):
    _allocation = enums.ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy


class RtxRuntimeConfig(IRuntimeConfig):
    dynamic_shapes_kernel_specialization_strategy = _LAZY


class ICudaEngine(_HoldsMemory):
    device_memory_size_v2 = property(lambda self: 4096)
    num_aux_streams = property(lambda self: 0)
    refittable = property(lambda self: bool({"REFIT", "STRIP_PLAN"} & {*self._header["flags"]}))
    streamable_weights_size = property(lambda self: 1000 * ("WEIGHT_STREAMING" in self._header["flags"]))
    weight_streaming_budget_v2 = -1
    num_io_tensors = property(lambda self: len(self._tensors))
    num_optimization_profiles = property(lambda self: max(1, len(self._header["profiles"])))

    def __init__(self, logger, header, model):
        self._logger, self._header, self._model = logger, header, model
        self._tensors = {tensor["name"]: tensor for tensor in header["inputs"] + header["outputs"]}
        self._device, self._lacks_weights = DEVICE.current, "STRIP_PLAN" in header["flags"]

    @functools.cached_property
    def _kernel(self):
        from tensorrt._kernel import Kernel

        return Kernel(self._header, self._model)

    def create_engine_inspector(self):
        return EngineInspector(self)

    def get_aliased_input_tensor(self, name):
        return self._header["aliases"].get(name) if DEVICE.scenario.reports_aliases else None

    def get_engine_stat(self, stat):
        return 1000 if "STRIP_PLAN" in self._header["flags"] else -1

    def get_weight_streaming_automatic_budget(self):
        return 700

    def get_tensor_format(self, name, profile_index):
        """The last of those allowed."""
        return enums.TensorFormat(self._tensors[name]["formats"].bit_length() - 1)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return enums.DataType[self._tensors[name]["dtype"]]

    def get_tensor_shape(self, name):
        return tuple(self._tensors[name]["shape"])

    def get_tensor_mode(self, name):
        return enums.TensorIOMode.INPUT if self._tensors[name] in self._header["inputs"] else enums.TensorIOMode.OUTPUT

    def is_shape_inference_io(self, name):
        return self._tensors[name]["is_shape"]

    def get_tensor_location(self, name):
        return enums.TensorLocation.HOST if self.is_shape_inference_io(name) else enums.TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, profile_index):
        if self.is_shape_inference_io(name) or -1 not in self.get_tensor_shape(name):
            return [self.get_tensor_shape(name)] * 3
        return [tuple(bound) for bound in self._header["profiles"][profile_index][name]]

    def get_tensor_profile_values(self, name, profile_index):
        # The real binding's arguments are named the wrong way round too.
        profile_index, name = name, profile_index
        if not self.is_shape_inference_io(name):
            raise RuntimeError("Binding index does not correspond to an input shape tensor.")
        return self._header["profiles"][profile_index][name]

    def create_runtime_config(self):
        return self._new_runtime_config()

    def _new_runtime_config(self):
        return RtxRuntimeConfig() if self._header["compiles_late"] else IRuntimeConfig()

    def create_execution_context(self, strategy=enums.ExecutionContextAllocationStrategy.STATIC):
        """Its other overload takes a runtime config."""
        config = strategy if isinstance(strategy, IRuntimeConfig) else self._new_runtime_config()
        allocation = config._allocation if config is strategy else strategy
        if self._header["compiles_late"]:
            is_generic = config.dynamic_shapes_kernel_specialization_strategy == _LAZY
            return RtxExecutionContext(self, allocation, is_generic)._hold()
        return IExecutionContext(self, allocation)._hold()


def _within(extent, bounds):
    least, _, most = bounds
    return len(extent) == len(least) and all(a <= b <= c for a, b, c in zip(least, extent, most, strict=True))


class IExecutionContext(_HoldsMemory):
    persistent_cache_limit = 0
    active_optimization_profile = property(lambda self: self._profile)

    def __init__(self, engine, allocation, is_generic=False):
        self._engine, self._logger, self._is_generic = engine, engine._logger, is_generic
        self._inputs, self._outputs = engine._header["inputs"], engine._header["outputs"]
        self._profile, self._addresses, self._allocators, self._has_run = 0, {}, {}, False
        self._profiler, self._allocation, self._activations = None, allocation, None
        self._forget_shapes()

    @property
    def profiler(self):
        return self._profiler

    def __setattr__(self, name, value):
        if name == "profiler":
            assert isinstance(value, IProfiler)
            name = "_profiler"
        super().__setattr__(name, value)

    def _forget_shapes(self):
        self._shapes = {tensor["name"]: tuple(tensor["shape"]) for tensor in self._inputs}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not DEVICE.find(check_address(stream_handle), Stream) or profile_index >= len(
            self._engine._header["profiles"]
        ):
            raise RuntimeError("Error in set optimization profile async.")
        self._profile = profile_index
        self._forget_shapes()
        return True

    def set_input_shape(self, name, shape):
        if not _within(shape, self._engine.get_tensor_profile_shape(name, self._profile)):
            return self._error(f"Set dimension {list(shape)} for tensor {name} does not satisfy the profile", False)
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, memory):
        if check_address(memory) % 256 and not self._engine.is_shape_inference_io(name):
            return self._error(f"The address of {name} is not aligned", False)
        self._addresses[name] = memory
        return True

    def update_device_memory_size_for_shapes(self):
        return 64 * sum(map(math.prod, self._shapes.values()))

    def set_device_memory(self, memory, size):
        DEVICE.view(check_address(memory), size)
        self._activations = size

    def set_output_allocator(self, name, output_allocator):
        assert isinstance(output_allocator, IOutputAllocator)
        self._allocators[name] = weakref.ref(output_allocator)
        return True

    def infer_shapes(self):
        names = [t["name"] for t in self._inputs if t["is_shape"] and t["name"] not in self._addresses]
        names += [name for name, shape in self._shapes.items() if -1 in shape]
        if not names:
            self._output_shapes()
        return names

    def get_tensor_shape(self, name):
        if name in self._shapes:
            return self._shapes[name]
        tensor = self._engine._tensors[name]
        return tuple(tensor["shape"]) if tensor["from_data"] or self.infer_shapes() else self._output_shapes()[name]

    def _read(self, tensor, address, shape):
        import numpy as np

        from tensorrt._kernel import DTYPES, element_places

        dtype = np.dtype(DTYPES[tensor["dtype"]])
        places, count = element_places(shape, self._engine.get_tensor_format(tensor["name"], 0).name)
        size = count * dtype.itemsize
        data = bytes(size if address is None else DEVICE.view(address, size, on_host=tensor["is_shape"]))
        return np.frombuffer(data, dtype)[places].reshape(shape)

    def _write(self, name, address, array):
        import numpy as np

        from tensorrt._kernel import element_places

        places, count = element_places(array.shape, self._engine.get_tensor_format(name, 0).name)
        stored = np.zeros(count, array.dtype)
        stored[places] = array.ravel()
        DEVICE.view(address, stored.nbytes)[:] = stored.tobytes()

    def _shape_values(self):
        tensors = [tensor for tensor in self._inputs if tensor["is_shape"]]
        return {t["name"]: self._read(t, self._addresses[t["name"]], self._shapes[t["name"]]) for t in tensors}

    def _output_shapes(self):
        values = self._shape_values()
        key = (dict(self._shapes), [array.tolist() for array in values.values()], self._profile)
        if key != getattr(self, "_inferred_for", None):
            zeros = {t["name"]: self._read(t, None, self._shapes[t["name"]]) for t in self._inputs}
            try:
                for name, array in values.items():
                    assert _within(array.ravel(), self._engine.get_tensor_profile_values(self._profile, name))
                outputs = self._engine._kernel.evaluate(zeros | values)
            except Exception as error:
                self._error(f"IExecutionContext::inferShapes: shapes are inconsistent ({error})")
                raise RuntimeError("infer_shapes error code: -1") from None
            self._inferred_for, self._inferred = key, {name: array.shape for name, array in outputs.items()}
        return self._inferred

    def execute_async_v3(self, stream_handle):
        stream = DEVICE.find(check_address(stream_handle), Stream)
        DEVICE.host_ms += DEVICE.scenario.enqueue_ms
        if stream is None or DEVICE.faulted or DEVICE.current != self._engine._device:
            return self._error("IExecutionContext::enqueueV3: Cuda Runtime (invalid resource handle)", False)
        unbound = [name for name in self._engine._tensors if not self._addresses.get(name)]
        if self.infer_shapes() or any(name not in self._allocators for name in unbound):
            return self._error("IExecutionContext::enqueueV3: not all shapes and addresses are set", False)
        if self._allocation.name == "USER_MANAGED" and self._activations != self.update_device_memory_size_for_shapes():
            return self._error("enqueueV3: the context has no device memory for these shapes", False)
        for output, source in self._engine._header["aliases"].items():
            if output in self._addresses and self._addresses[output] != self._addresses.get(source):
                return self._error(f"enqueueV3: {output} must have the address of its aliased input {source}", False)
        has_dynamic_data = any(tensor["from_data"] for tensor in self._outputs)
        if (has_dynamic_data or not self._has_run) and DEVICE.forbid_during_capture():
            return self._error("enqueueV3: operation not permitted when stream is capturing", False)

        # A launch keeps the shapes and addresses that it was given, and reads device memory only when it runs.
        kernel, shapes, addresses = self._engine._kernel, dict(self._shapes), dict(self._addresses)
        values, is_alive, tensors = self._shape_values(), weakref.ref(self), self._inputs

        def compute():
            if is_alive() is None:
                raise Fault("the context was freed with work still queued")
            read = is_alive()._read
            fed = {t["name"]: read(t, addresses[t["name"]], shapes[t["name"]]) for t in tensors if not t["is_shape"]}
            return {} if is_alive()._engine._lacks_weights else kernel.run(fed | values)

        def work():
            for name, array in compute().items():
                is_alive()._write(name, addresses[name], array)

        if has_dynamic_data:
            DEVICE.drain(stream)
            if not self._allocate_outputs(compute(), addresses, stream_handle):
                return self._error("IExecutionContext::enqueueV3: the output allocator returned null", False)
        factor = math.prod(effect.get("time", 1) for effect in self._engine._header["effects"])
        milliseconds = DEVICE.scenario.gpu_ms * factor * (3 if self._is_generic else 1)
        DEVICE.submit(stream, work, milliseconds + (0 if self._has_run else DEVICE.scenario.first_run_ms))
        self._has_run = True
        if self._profiler:
            DEVICE.drain(stream)
            layers = layers_of(self._engine._header, self._profile)
            for index, layer in enumerate(layers):
                # A route's whole effect falls on the first layer.
                share = DEVICE.scenario.gpu_ms / len(layers)
                extra = milliseconds - DEVICE.scenario.gpu_ms if index == 0 else 0
                self._profiler.report_layer_time(layer["Name"], max(share + extra, 0.0))
        return True

    def _allocate_outputs(self, outputs, addresses, stream_handle):
        for name, reference in self._allocators.items():
            allocator, array = reference(), outputs[name]
            address = allocator.reallocate_output_async(name, 0, 2 * array.nbytes, _ALIGNMENT, stream_handle)
            if not address:
                return False
            assert address % _ALIGNMENT == 0
            addresses[name] = address
            allocator.notify_shape(name, array.shape)
        return True


class RtxExecutionContext(IExecutionContext):
    def is_stream_capturable(self, stream):
        return bool(DEVICE.find(check_address(stream), Stream)) and not self._engine._kernel.effect.get("uncapturable")
