"""Opening a model as an `onnx_ir` graph whose large weights stay on disk, upgrading it, and writing it again."""

import math
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx import ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from tuner.core.errors import TunerError
from tuner.graph import onnx_files as files
from tuner.graph.editor import truncate
from tuner.graph.functions import inlined
from tuner.graph.outline import read_outline

_WEIGHTS = "weights.bin"
_UNKNOWN_DOMAIN = "tuner.unknown"
_RESIZE_MODES, _OLD_RESIZE = 11, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_LARGE = 1024
"""Elements. Smaller tensors stay in the graph, where shape inference can read them."""
_MAX_PARSED_BYTES = 1 << 14


def open_graph(path: Path) -> ir.Model:
    """The model with its functions inlined, its nodes in order, and a name of its own on each node and tensor."""
    try:
        proto = read_outline(path, _MAX_PARSED_BYTES)
        _densify(proto, path.parent)
        model = _from_proto(inlined(proto))
        # ONNX demands this order, but runtimes and some exporters do not.
        model.graph.sort()
    # Protobuf, the file system and onnx's C++ each raise their own kind.
    except Exception as error:
        raise TunerError(f"Cannot read the model {path}: {error}. Export it again.") from None
    return model


def _from_proto(proto: ModelProto) -> ir.Model:
    weights = {tensor.name for tensor in proto.graph.initializer}
    files.drop_weights_from_inputs(proto, {value.name for value in proto.graph.input} - weights)
    files.name_nodes(proto)
    files.hide_maps(proto.graph)
    model = ir.from_proto(proto)
    model.opset_imports[""] = max(model.opset_imports.pop(domain, 0) for domain in ("", "ai.onnx")) or 1
    # The two branches of an If may use the same names.
    values = [value for graph in model.graphs() for node in graph for value in node.outputs if value.name]
    values += (value for graph in model.graph.subgraphs() for value in graph.inputs)
    given, seen = {str(value.name) for value in values}, {str(value.name) for value in model.graph.inputs}
    for value in values:
        if value.name in seen:
            value.name = next(name for number in count() if (name := f"{value.name}_{number}") not in given)
            given.add(value.name)
        seen.add(str(value.name))
    return model


def _densify(proto: ModelProto, folder: Path) -> None:
    """onnx_ir has no sparse tensors."""
    for graph in files.all_graphs(proto.graph):
        graph.initializer.extend(_dense(tensor, folder) for tensor in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
    for node in files.model_nodes(proto):
        for given in node.attribute:
            if given.name == "sparse_value":
                given.CopyFrom(helper.make_attribute("value", _dense(given.sparse_tensor, folder)))


def _dense(sparse: SparseTensorProto, folder: Path) -> TensorProto:
    for part in filter(files.is_external, (sparse.values, sparse.indices)):
        files.embed(part, folder)
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
    return numpy_helper.from_array(array, sparse.values.name)


def inferred_types(model: ir.Model) -> dict[str, tuple[int, int | None]]:
    """The element type and rank of each tensor for which ONNX can tell, by its name."""
    graphs = files.all_graphs(onnx.shape_inference.infer_shapes(ir.to_proto(model)).graph)
    values = (value for graph in graphs for value in (*graph.input, *graph.value_info, *graph.output))
    types = {value.name: value.type.tensor_type for value in values}
    return {
        name: (each.elem_type, len(each.shape.dim) if each.HasField("shape") else None) for name, each in types.items()
    }


def opset(model: ir.Model) -> int:
    return model.opset_imports[""]


def upgraded(model: ir.Model, version: int) -> ir.Model:
    """Raises ValueError with the converter's reason."""
    proto, given = ir.to_proto(model), opset(model)
    # The converter refuses a plugin that is in ONNX's own domain, as TensorRT's often are.
    for node in files.model_nodes(proto):
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = _UNKNOWN_DOMAIN
    proto.opset_import.append(helper.make_opsetid(_UNKNOWN_DOMAIN, 1))
    try:
        result = onnx.version_converter.convert_version(proto, version)
    # The converter's C++ raises several kinds.
    except Exception as error:
        raise ValueError(" ".join(str(error).rpartition(" failed: ")[2].split())[:200].rstrip(".")) from None
    files.keep_only(result.opset_import, lambda entry: entry.domain != _UNKNOWN_DOMAIN)
    for node in files.model_nodes(result):
        if node.domain == _UNKNOWN_DOMAIN:
            node.domain = ""
        elif node.op_type == "Resize" and given < _RESIZE_MODES <= version:
            # Some versions of the converter leave the new defaults in force, which sample at other points.
            names = {each.name for each in node.attribute}
            node.attribute.extend(helper.make_attribute(*pair) for pair in _OLD_RESIZE.items() if pair[0] not in names)
    # The converter writes what it inferred into these.
    for field in ("input", "output"):
        result.graph.ClearField(field)
        getattr(result.graph, field).extend(getattr(proto.graph, field))
    least_version = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    result.ir_version = max(proto.ir_version, least_version)
    converted = _from_proto(result)
    _restore_names(model, converted)
    return converted


def _restore_names(model: ir.Model, converted: ir.Model) -> None:
    """Where the converter replaces a node, as it does Upsample, it renames the result. Measurements go by name."""
    before = {node.name: node for node in model.graph.all_nodes()}
    old, new = ({value for node in each.graph.all_nodes() for value in node.outputs} for each in (model, converted))
    old_names, new_names = ({value.name for value in values} for values in (old, new))
    for node in converted.graph.all_nodes():
        given = before[node.name].inputs if node.name in before and before[node.name].op_type == node.op_type else ()
        for was, now in zip(given, node.inputs, strict=False):
            if was and now and was in old and now in new and was.name not in new_names and now.name not in old_names:
                now.name = was.name
                new_names.add(was.name)


def gather_weights(model: ir.Model, source: Path, folder: Path) -> ir.Model:
    """The model with its large tensors, from itself or from files in `source`, in one file in `folder`."""
    return ir.from_proto(_gathered(model, source, folder))


def save(model: ir.Model, source: Path, path: Path) -> None:
    """Write a model that stands alone. `source` holds its external weights."""
    files.write_model(ir.to_proto(model), source, path)


def beginning(path: Path, nodes: int, folder: Path) -> Path:
    """A model of its first so many nodes, written into `folder`, or the same file where it has no more."""
    if len(read_outline(path).graph.node) <= nodes:
        return path
    model = open_graph(path)
    truncate(model.graph, nodes)
    save(model, path.parent, folder / path.name)
    return folder / path.name


def save_graph(model: ir.Model, path: Path) -> None:
    """Write the graph alone, beside the weights that it names."""
    proto = ir.to_proto(model)
    files.restore_maps(proto.graph)
    path.write_bytes(proto.SerializeToString(deterministic=True))


def _gathered(model: ir.Model, source: Path, folder: Path) -> ModelProto:
    proto = ir.to_proto(model)
    for tensor in files.all_tensors(proto):
        large = math.prod(tensor.dims) >= _LARGE
        if files.is_external(tensor) and large:
            files.append_tensor(tensor, files.extent_of(tensor, source), folder / _WEIGHTS)
        elif files.is_external(tensor):
            files.embed(tensor, source)
        elif large and tensor.HasField("raw_data"):
            files.append_tensor(tensor, tensor.raw_data, folder / _WEIGHTS)
        elif large and tensor.data_type == TensorProto.FLOAT:
            files.append_tensor(tensor, numpy_helper.to_array(tensor).tobytes(), folder / _WEIGHTS)
            tensor.ClearField("float_data")
    return proto
