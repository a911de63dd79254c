"""Carrying tensors in and out of the runtime where its own conversions fail: bfloat16, float8, 4-bit types, bytes."""

import ctypes
import re
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_PLAIN = re.compile(r"\b(float|double|float16|bool|string|u?int(8|16|32|64))\)+$")


def is_plain(kind: str) -> bool:
    """Whether `InferenceSession.run` returns this type, such as seq(tensor(float)), correctly."""
    return "sparse" not in kind and _PLAIN.search(kind) is not None


def to_feed(value: NDArray[Any]) -> Any:
    """`value` in a form that `InferenceSession.run` reads correctly."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        # The runtime would turn bytes into the text "b'...'".
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
        return np.array(texts, dtype=object).reshape(array.shape)
    if array.dtype.type.__module__ == "numpy":
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    tensor = numpy_helper.from_array(array)
    packed = tensor.raw_data
    ort_value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if packed:
        ctypes.memmove(ort_value.data_ptr(), packed, min(len(packed), ort_value.tensor_size_in_bytes()))
    return ort_value


def to_ort_value(feed: Any) -> Any:
    if isinstance(feed, ort.OrtValue):
        return feed
    if feed.dtype != object:
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(feed, order="C"))
    # Only a session can make a value that holds strings.
    node = helper.make_node("Constant", [], ["text"], value=numpy_helper.from_array(feed))
    graph = helper.make_graph([node], "text", [], [helper.make_tensor_value_info("text", TensorProto.STRING, None)])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run_with_ort_values(None, {})[0]


def to_array(value: Any) -> NDArray[Any]:
    if is_plain(value.data_type()):
        return np.array(value.numpy())
    size = value.tensor_size_in_bytes()
    packed = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.array(
        numpy_helper.to_array(TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=packed))
    )
