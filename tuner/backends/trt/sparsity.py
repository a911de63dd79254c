"""Whether a model has weights that TensorRT's 2:4 sparse kernels could take."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

_SAMPLED_ELEMENTS = 1 << 16
# Half of such a tensor is zero. Its first elements may hold fewer, so this errs towards yes.
_MIN_ZERO_SHARE = 0.25


def may_have_sparse_weights(path: Path) -> bool:
    model = ir.load(path, format="protobuf")
    graphs = [*model.graphs(), *model.functions.values()]
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = [attribute for graph in graphs for node in graph for attribute in node.attributes.values()]
    tensors += [each.as_tensor() for each in attributes if each.type == ir.AttributeType.TENSOR and not each.is_ref()]
    return any(_is_sparse(weight) for weight in tensors if weight is not None and len(weight.shape) > 1 and weight.size)


def _is_sparse(weight: ir.TensorProtocol) -> bool:
    sample = weight.numpy().reshape(-1)[:_SAMPLED_ELEMENTS]
    return bool(np.mean(sample == 0) >= _MIN_ZERO_SHARE)
