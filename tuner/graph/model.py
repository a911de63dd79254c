"""Opening a user's ONNX file: its inputs, its outputs and its weight files, or why it cannot be used."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from tuner.core.errors import EngineError, TunerError
from tuner.core.tensors import Interface, TensorSpec
from tuner.graph.onnx_files import all_tensors, hide_maps
from tuner.graph.outline import read_outline
from tuner.graph.uses import integer_uses

LFS_POINTER = b"version https://git-lfs"
_MAX_KEPT_BYTES = 1 << 14
_PROTOBUF_LIMIT = 2**31
_OTHER_FORMATS = (
    (LFS_POINTER, "is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`."),
    ((b"ftrt", b"ptrt", b"vtrt"), "is a TensorRT plan. Give the ONNX file that it was built from."),
    (b"PK\x03\x04", "is a zip archive, such as a PyTorch checkpoint. Unpack it or export it to ONNX."),
    (b"\x1f\x8b", "is compressed with gzip. Unpack it."),
    ((b"<!DOCTYPE", b"<!doctype", b"<html"), "is a web page. Download the raw file."),
)


@dataclass(frozen=True)
class Container:
    """An input or output that is a map, a sequence or optional. Outside the engine it is one plain tensor.

    A map is its values along the last axis, and a sequence is its items along the first. As an output, either has a
    second tensor: a text that gives its keys or its items' shapes.
    """

    name: str
    tensor: TypeProto.Tensor
    is_sequence: bool
    key_type: int
    """Of a map, else 0."""
    vocabulary: tuple[str | int, ...]

    @property
    def layout_name(self) -> str | None:
        return f"{self.name}.keys" if self.key_type else f"{self.name}.shapes" if self.is_sequence else None

    def keys(self, count: int) -> Sequence[str | int]:
        """Of a map input. Where the model lists none, they count from 0."""
        return self.vocabulary or [str(key) if self.key_type == TensorProto.STRING else key for key in range(count)]


def model_files(model: Path) -> list[Path]:
    """The model, then its external weight files, which are checked but not read."""
    return [model, *_weight_files(model, read_model(model))]


def read_interface(model: Path) -> Interface:
    """As plain tensors. `Container` says how they stand for other types."""
    proto = read_in_place(model)
    _weight_files(model, proto)
    graph = proto.graph
    weights = _weight_names(graph)
    given = [value for value in graph.input if value.name not in weights]
    inputs = [spec for value in given for spec in _describe(model, graph, value, "input")]
    outputs = {spec.name: spec for value in _typed_outputs(proto) for spec in _describe(model, graph, value, "output")}
    # `onnx_ir` makes cycles, which would keep the weights in memory long after this.
    uses = integer_uses(read_without_weights(model).graph, inputs)
    shape_inputs = {name for name, use in uses.items() if use.is_shape}
    return Interface(
        tuple(replace(spec, is_shape=spec.name in shape_inputs) for spec in inputs), tuple(outputs.values())
    )


def read_model(model: Path) -> ModelProto:
    """The model for analysis: without its large weights, and with its maps hidden so that `onnx_ir` takes it."""
    proto = read_in_place(model)
    hide_maps(proto.graph)
    return proto


def read_without_weights(model: Path) -> ModelProto:
    """As `read_model`, for a file that has been found sound. Only small tensors keep their values."""
    proto = read_outline(model, _MAX_KEPT_BYTES)
    hide_maps(proto.graph)
    return proto


def read_as_written(model: Path) -> ModelProto:
    """The model without its external weights."""
    return _read_checked(model, lambda: ModelProto.FromString(model.read_bytes()))


def read_in_place(model: Path) -> ModelProto:
    """As `read_as_written`, with each large weight as an external tensor that points into this same file."""
    return _read_checked(model, lambda: read_outline(model, _MAX_KEPT_BYTES))


def _read_checked(model: Path, parse: Callable[[], ModelProto]) -> ModelProto:
    if model.exists() and not model.is_file():
        raise TunerError(f"The model {model} is not a regular file. Give the path of the .onnx file itself.")
    try:
        with model.open("rb") as file:
            _check_start(model, file.read(64), os.fstat(file.fileno()).st_size)
        proto = parse()
    except OSError as error:
        raise TunerError(f"Cannot read the model {model}: {error.strerror}. Check the path.") from None
    except (DecodeError, EngineError):
        raise _corrupt(model, "it does not parse") from None
    if not proto.HasField("graph") or not proto.graph.output:
        raise _corrupt(model, "it has no graph with outputs")
    if not proto.opset_import:
        raise _corrupt(model, "it names no operator set")
    _check_connected(model, proto.graph)
    return proto


def _corrupt(model: Path, reason: str) -> TunerError:
    return TunerError(f"The model {model} is cut short, corrupt or not ONNX: {reason}. Download or export it again.")


def _check_start(model: Path, start: bytes, size: int) -> None:
    if not start:
        raise TunerError(f"The model {model} is empty. Download or export it again.")
    for marks, message in _OTHER_FORMATS:
        if start.startswith(marks):
            raise TunerError(f"The model {model} {message}")
    if size > _PROTOBUF_LIMIT:
        raise TunerError(f"The model {model} is over ONNX's limit of 2 GiB for one file. Save it with external data.")


def _weight_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}


def _check_connected(model: Path, graph: GraphProto) -> None:
    made = {"", *_weight_names(graph), *(value.name for value in graph.input)}
    made.update(name for node in graph.node for name in node.output)
    # Protobuf hands back bytes for a name that is not UTF-8.
    if not all(isinstance(name, str) for name in made):
        raise _corrupt(model, "a tensor's name is not text")
    for name in (*(name for node in graph.node for name in node.input), *(value.name for value in graph.output)):
        if name not in made:
            raise _corrupt(model, f"nothing produces the tensor {name!r}")


def _typed_outputs(proto: ModelProto) -> list[ValueInfoProto]:
    """Graph editors often leave outputs untyped. What cannot be inferred, such as a plugin's, is taken as float32."""

    def is_untyped(value: ValueInfoProto) -> bool:
        return value.type.WhichOneof("value") in (None, "tensor_type") and not value.type.tensor_type.elem_type

    if any(map(is_untyped, proto.graph.output)):
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            proto = onnx.shape_inference.infer_shapes(proto)
    for value in filter(is_untyped, proto.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    return list(proto.graph.output)


def containers(graph: GraphProto, values: Iterable[ValueInfoProto]) -> dict[str, Container]:
    """Those of a graph's inputs or outputs that hold tensors but are none, by name."""
    found = {}
    for value in values:
        held = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
        is_sequence = held.HasField("sequence_type")
        held = held.sequence_type.elem_type if is_sequence else held
        key_type = held.map_type.key_type
        held = held.map_type.value_type if key_type else held
        if held.HasField("tensor_type") and not value.type.HasField("tensor_type"):
            vocabulary = _vocabulary(graph, value.name) if key_type else ()
            found[value.name] = Container(value.name, held.tensor_type, is_sequence, key_type, vocabulary)
    return found


def _vocabulary(graph: GraphProto, name: str) -> tuple[str | int, ...]:
    """The keys that a map input is searched for, each once."""
    readers = (node for node in graph.node if node.op_type == "DictVectorizer" and name in node.input)
    lists = ((*given.strings, *given.ints) for node in readers for given in node.attribute)
    keys = (key.decode(errors="replace") if isinstance(key, bytes) else key for each in lists for key in each)
    return tuple(dict.fromkeys(keys))


def _describe(model: Path, graph: GraphProto, value: ValueInfoProto, role: str) -> list[TensorSpec]:
    container = containers(graph, [value]).get(value.name)
    kind = value.type.WhichOneof("value")
    if container is None and kind not in (None, "tensor_type"):
        raise TunerError(
            f"The {role} {value.name!r} of {model} has a {kind.removesuffix('_type')} type that cannot be tuned. "
            "Export it as a tensor, a map, a sequence of either, or an optional one of those."
        )
    tensor = container.tensor if container else value.type.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        raise _corrupt(model, f"the {role} {value.name!r} has no known element type")
    dims = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    spec = TensorSpec(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, dims)
    if container is None:
        return [spec]
    if role == "output":
        return [
            replace(spec, dims=None),
            *([TensorSpec(name, "object", ())] if (name := container.layout_name) else []),
        ]
    dims = (len(container.vocabulary) or None,) if container.key_type else dims
    return [replace(spec, dims=(None, *dims) if container.is_sequence and dims is not None else dims)]


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    # Exporters use these for any unknown size, so two of them need not be equal.
    is_symbol = isinstance(dim.dim_param, str) and dim.dim_param not in ("", "?", "*", "-1", "None")
    return dim.dim_param if is_symbol else None


def _weight_files(model: Path, proto: ModelProto) -> list[Path]:
    ends: dict[Path, int] = {}
    for tensor in all_tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            path, end = _extent_in_file(model, tensor)
            if path != model:
                ends[path] = max(end, ends.get(path, 0))
    for path, end in ends.items():
        try:
            with path.open("rb") as file:
                start, size = file.read(len(LFS_POINTER)), os.fstat(file.fileno()).st_size
        except OSError as error:
            raise TunerError(
                f"Cannot read the model's weight file {path}: {error.strerror}. Put it beside the model."
            ) from None
        if start == LFS_POINTER:
            raise TunerError(f"The weight file {path} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
        if size < end:
            raise TunerError(f"The weight file {path} has {size:,} bytes, but the model needs {end:,}. Copy it again.")
    return sorted(ends)


def _extent_in_file(model: Path, tensor: TensorProto) -> tuple[Path, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location")
    try:
        end = int(entries.get("offset") or 0) + int(entries.get("length") or _least_bytes(tensor))
    except (ValueError, KeyError):
        location = None
    if not location or not isinstance(location, str) or "\0" in location:
        raise _corrupt(model, f"the weight {tensor.name!r} has no valid place in a file")
    # Only the name is checked, since a download cache links each file to a blob in another folder.
    relative = Path(os.path.normpath(location))
    if relative.is_absolute() or ".." in relative.parts:
        raise TunerError(
            f"The model {model} keeps weights outside its own folder, in {location}. Save them beside the model."
        )
    return model.parent / relative, end


def _least_bytes(tensor: TensorProto) -> int:
    size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    # One-byte types include those packed four to a byte.
    return math.prod(tensor.dims) * size // (4 if size == 1 else 1)
