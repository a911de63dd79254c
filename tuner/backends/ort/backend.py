"""The ONNX Runtime back end."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime as ort

from tuner.backends.options import BackendOptions
from tuner.backends.ort import cpu, engine_file
from tuner.backends.ort.knobs import list_knobs
from tuner.backends.ort.options import UNOPTIMISED
from tuner.backends.ort.precision import precision_traits
from tuner.backends.ort.session import IDLE_BETWEEN_RUNS, NEVER_RUN, SILENT, WARNINGS, SessionEngine, open_session
from tuner.backends.protocol import Built, Engine, Inspection, KnobList, Platform
from tuner.core.errors import BuildError, EngineError, TunerError
from tuner.core.tensors import Interface, Profile
from tuner.graph.onnx_files import all_graphs, model_nodes

_ENVIRONMENT = ("ORT_INTRA_OP_NUM_THREADS", "ORT_INTER_OP_NUM_THREADS")
_SHORT_FLOATS = {number for name, number in onnx.TensorProto.DataType.items() if "FLOAT" in name and name != "FLOAT"}
# These round activations. Weights that are only stored in fewer bits give every route the same numbers.
_QUANTISING = ("Quantize", "DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits", "QGemm")


class OnnxRuntimeBackend:
    """ONNX Runtime's CPU provider. An engine is the graph as the runtime optimised it."""

    engine_suffix = ".onnx"

    def __init__(self, settings: BackendOptions) -> None:
        self.precision = precision_traits(settings)
        self._log_level = WARNINGS if settings.verbose else SILENT

    def describe(self) -> Platform:
        environment = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
        return Platform("onnxruntime", ort.__version__, cpu.description(), environment=environment)

    def inspect(self, model: Path, interface: Interface) -> Inspection:
        try:
            SessionEngine(open_session(model, UNOPTIMISED | NEVER_RUN, self._log_level)).close()
        except EngineError as error:
            raise TunerError(f"{error} Fix or export {model.name} again, or choose another --backend.") from None
        return Inspection(interface, _computes_in_less_than_float32(model))

    def knobs(self, models: Sequence[Path]) -> KnobList:
        return list_knobs(models)

    def build(self, model: Path, route: Mapping[str, str], profiles: Sequence[Profile], folder: Path) -> Built:
        try:
            return engine_file.write(model, route, folder, self._log_level)
        except (EngineError, OSError) as error:
            raise BuildError(str(error)) from None

    def load(self, engine: Path) -> Engine:
        options = engine_file.stored_options(engine) | IDLE_BETWEEN_RUNS
        return SessionEngine(open_session(engine, options, self._log_level))


def _computes_in_less_than_float32(model: Path) -> bool:
    parsed = onnx.load(model, format="protobuf", load_external_data=False)
    types: set[int] = set()
    for graph in all_graphs(parsed.graph):
        types.update(value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
        types.update(tensor.data_type for tensor in graph.initializer)
    for node in model_nodes(parsed):
        if node.op_type.startswith(_QUANTISING):
            return True
        types.update(given.i for given in node.attribute if node.op_type == "Cast" and given.name == "to")
    return bool(types & _SHORT_FLOATS)
