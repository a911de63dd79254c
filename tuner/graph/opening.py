"""Opening a model as an `onnx_ir` graph whose large weights stay on disk, upgrading it, and writing it again."""

import math
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
from onnx import ModelProto, TensorProto, numpy_helper

from tuner.core.errors import TunerError
from tuner.graph import onnx_files as files

_WEIGHTS = "weights.bin"
_LARGE = 1024
"""Elements. Smaller tensors stay in the graph, where shape inference can read them."""


def open_graph(path: Path) -> ir.Model:
    """The model with its functions inlined, its nodes in order and each with a name of its own."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        model = _from_proto(onnx.inliner.inline_local_functions(proto) if proto.functions else proto)
        # ONNX demands this order, but runtimes and some exporters do not.
        model.graph.sort()
    # Protobuf, the file system and onnx's C++ each raise their own kind.
    except Exception as error:
        raise TunerError(f"Cannot read the model {path}: {error}. Export it again.") from None
    return model


def _from_proto(proto: ModelProto) -> ir.Model:
    weights = {tensor.name for tensor in proto.graph.initializer}
    files.drop_weights_from_inputs(proto, {value.name for value in proto.graph.input} - weights)
    nodes = [node for graph in files.all_graphs(proto.graph) for node in graph.node]
    given, seen, numbers = {node.name for node in nodes}, {""}, count()
    for node in nodes:
        if node.name in seen:
            node.name = next(name for number in numbers if (name := f"{node.op_type}_{number}") not in given)
        seen.add(node.name)
    return ir.from_proto(proto)


def opset(model: ir.Model) -> int:
    return max(model.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))


def upgraded(model: ir.Model, version: int) -> ir.Model:
    """Raises ValueError with the converter's reason."""
    proto = ir.to_proto(model)
    try:
        result = onnx.version_converter.convert_version(proto, version)
    # The converter's C++ raises several kinds.
    except Exception as error:
        raise ValueError(" ".join(str(error).rpartition(" failed: ")[2].split())[:200].rstrip(".")) from None
    # The converter writes what it inferred into these.
    for field in ("input", "output"):
        result.graph.ClearField(field)
        getattr(result.graph, field).extend(getattr(proto.graph, field))
    least_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    result.ir_version = max(proto.ir_version, least_version)
    return _from_proto(result)


def gather_weights(model: ir.Model, source: Path, folder: Path) -> ir.Model:
    """The model with its large tensors, from itself or from files in `source`, in one file in `folder`."""
    return ir.from_proto(_gathered(model, source, folder))


def save(model: ir.Model, source: Path, path: Path) -> None:
    """Write a model that stands alone. `source` holds its external weights."""
    with TemporaryDirectory(dir=path.parent) as folder:
        files.write_model(_gathered(model, source, Path(folder)), Path(folder), path)


def save_graph(model: ir.Model, path: Path) -> None:
    """Write the graph alone, beside the weights that it names."""
    path.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))


def _gathered(model: ir.Model, source: Path, folder: Path) -> ModelProto:
    proto = ir.to_proto(model)
    for tensor in files.all_tensors(proto):
        large = math.prod(tensor.dims) >= _LARGE
        if files.is_external(tensor) and large:
            files.append_tensor(tensor, files.external_bytes(tensor, source), folder / _WEIGHTS)
        elif files.is_external(tensor):
            files.embed(tensor, source)
        elif large and tensor.HasField("raw_data"):
            files.append_tensor(tensor, tensor.raw_data, folder / _WEIGHTS)
        elif large and tensor.data_type == TensorProto.FLOAT:
            files.append_tensor(tensor, numpy_helper.to_array(tensor).tobytes(), folder / _WEIGHTS)
            tensor.ClearField("float_data")
    return proto
