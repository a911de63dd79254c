"""The ONNX Runtime back end."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime as ort

from tuner.backends.options import BackendOptions
from tuner.backends.ort import cpu, engine_file, layout, metadata, optimised_graph, profiler, usage
from tuner.backends.ort.knobs import list_knobs
from tuner.backends.ort.options import LIBRARIES, POOL_VARIABLES, UNOPTIMISED, Options
from tuner.backends.ort.precision import precision_traits
from tuner.backends.ort.session import (
    IDLE_BETWEEN_RUNS,
    NEVER_RUN,
    SILENT,
    WARNINGS,
    SessionEngine,
    open_in_place,
    open_session,
    session_options,
)
from tuner.backends.protocol import Built, Engine, Inspection, KnobList, Layer, Platform
from tuner.backends.reference import use_custom_ops
from tuner.core.errors import BuildError, EngineError, TunerError
from tuner.core.tensors import Interface, Profile, Tensors
from tuner.graph.model import read_interface
from tuner.graph.onnx_files import all_graphs, model_nodes
from tuner.graph.outline import read_outline

_UNKNOWN_OPERATOR = "is not a registered function/op"
_SHORT_FLOATS = {number for name, number in onnx.TensorProto.DataType.items() if "FLOAT" in name and name != "FLOAT"}
# These round activations. Weights that are only stored in fewer bits give every route the same numbers.
_QUANTISING = ("Quantize", "DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits", "QGemm")


class OnnxRuntimeBackend:
    """ONNX Runtime's CPU provider. An engine is an ONNX model, which the runtime optimises on opening."""

    engine_suffix = ".onnx"

    def __init__(self, settings: BackendOptions) -> None:
        self.precision = precision_traits(settings)
        self._common = {"log_severity_level": WARNINGS if settings.verbose else SILENT, LIBRARIES: settings.custom_ops}
        use_custom_ops(settings.custom_ops)

    def describe(self) -> Platform:
        self._check_libraries()
        environment = {name: os.environ[name] for name in POOL_VARIABLES.values() if name in os.environ}
        return Platform("onnxruntime", ort.__version__, cpu.description(), environment=environment)

    def inspect(self, model: Path, interface: Interface) -> Inspection:
        try:
            SessionEngine(open_in_place(model, self._common | UNOPTIMISED | NEVER_RUN), model).close()
        except EngineError as error:
            fix = f"Fix or export {model.name} again"
            if _UNKNOWN_OPERATOR in str(error):
                fix = "Give the operator's library with --customOps"
            raise TunerError(f"{error} {fix}, or choose another --backend.") from None
        layout.refuse_blocked_model(model)
        return Inspection(interface, _computes_in_less_than_float32(model))

    def knobs(self, models: Sequence[Path]) -> KnobList:
        self._check_libraries()
        return list_knobs(models, self._common)

    def build(self, model: Path, route: Mapping[str, str], profiles: Sequence[Profile], folder: Path) -> Built:
        try:
            layout.refuse_blocked_model(model)
            return engine_file.write(model, route, folder, self._common)
        except (TunerError, OSError) as error:
            raise BuildError(str(error)) from None

    def load(self, engine: Path, *, quickly: bool = False) -> Engine:
        opener = open_in_place if quickly else open_session
        try:
            return SessionEngine(opener(engine, self._run_options(engine)), engine)
        except EngineError as error:
            if _UNKNOWN_OPERATOR not in str(error):
                raise
            needed = ", ".join(map(repr, usage.libraries(metadata.read(engine)))) or "the operator's library"
            raise EngineError(f"{error} Give {needed} as custom_ops to load_engine, or with --customOps.") from None

    def declared(self, engine: Path) -> tuple[Interface, tuple[Profile, ...]]:
        return read_interface(engine), ()

    def profile(self, engine: Path, model: Path | None, inputs: Tensors, runs: int) -> list[Layer]:
        options = self._run_options(engine)
        if UNOPTIMISED.items() <= options.items():
            return profiler.layers(engine, model or engine, options, inputs, runs)
        with tempfile.TemporaryDirectory() as folder:
            as_run = Path(folder) / "as_run.onnx"
            optimised_graph.save_with_links(engine, options, as_run)
            return profiler.layers(as_run, model or engine, options | UNOPTIMISED, inputs, runs)

    def device_state(self) -> None:
        return None

    def _run_options(self, engine: Path) -> Options:
        return self._common | engine_file.stored_options(engine) | IDLE_BETWEEN_RUNS

    def _check_libraries(self) -> None:
        try:
            session_options(self._common)
        except EngineError as error:
            raise TunerError(f"--customOps: {error}") from None


def _computes_in_less_than_float32(model: Path) -> bool:
    parsed = read_outline(model)
    types: set[int] = set()
    for graph in all_graphs(parsed.graph):
        types.update(value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
        types.update(tensor.data_type for tensor in graph.initializer)
    for node in model_nodes(parsed):
        if node.op_type.startswith(_QUANTISING):
            return True
        types.update(given.i for given in node.attribute if node.op_type == "Cast" and given.name == "to")
    return bool(types & _SHORT_FLOATS)
