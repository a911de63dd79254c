"""The fusions that the runtime does not apply by itself: those of `onnxruntime.transformers`, or our own."""

import io
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto, helper

from tuner.backends.ort import unmasked_attention
from tuner.backends.ort.decoders import fusion as decoders
from tuner.backends.ort.placeholders import Placeholders
from tuner.core.errors import BuildError, TunerError
from tuner.core.text import shorten
from tuner.graph.model import read_as_written
from tuner.graph.onnx_files import (
    all_graphs,
    all_nodes,
    all_tensors,
    append_tensor,
    embed,
    is_external,
    keep_only,
    name_nodes,
)
from tuner.graph.outline import read_outline

MAX_NODES = 10_000
"""The library's time grows with the square of the graph."""
_PROBED_NODES = 400
_MAX_SMALL_ELEMENTS = 1024
_NORMS = {"LayerNormalization", "SimplifiedLayerNormalization", "ReduceMean"}
# The library also makes LayerNormalization and Gelu, but so does the runtime.
_FUSED = {"Attention", "MultiHeadAttention", "EmbedLayerNormalization", "RotaryEmbedding"}
_FUSED |= {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}


def is_decoder(model: Path) -> bool:
    return decoders.is_decoder(read_outline(model))


def has_own_fusions(model: Path) -> bool:
    """Whether it gets ours, and not the library's."""
    return is_decoder(model) or unmasked_attention.is_in(model)


def would_change(model: Path) -> bool:
    """Judged on the first blocks alone, so that the time does not grow with the graph."""
    try:
        if has_own_fusions(model):
            return True
        parsed = read_outline(model)
        nodes = parsed.graph.node
        first = next((at for at, node in enumerate(nodes) if node.op_type in _NORMS), None)
        if first is None or len(nodes) > MAX_NODES:
            return False
        if len(nodes) > first + _PROBED_NODES:
            _cut(parsed, first, first + _PROBED_NODES)
        return _fuse(parsed, model.parent)
    except (TunerError, OSError):
        return False


def apply(model: Path, folder: Path) -> Path:
    """The fused model, written into `folder`, or the same file where nothing fuses."""
    fused = folder / "fused.onnx"
    if is_decoder(model):
        return fused if decoders.fuse(model, fused) else model
    if unmasked_attention.fuse(model, fused):
        return fused
    parsed = read_as_written(model)
    if len(parsed.graph.node) > MAX_NODES:
        raise BuildError(f"-ort:fusions takes graphs of up to {MAX_NODES:,} nodes. Leave it off.")
    had_weight_files = any(map(is_external, all_tensors(parsed)))
    if not _fuse(parsed, model.parent):
        return model
    _drop_unread_weights(parsed.graph)
    for tensor in all_tensors(parsed) if had_weight_files else ():
        if len(data := tensor.raw_data) > 8 * _MAX_SMALL_ELEMENTS:
            append_tensor(tensor, data, folder / "fused.weights")
    fused.write_bytes(parsed.SerializeToString())
    return fused


def _cut(model: ModelProto, start: int, end: int) -> None:
    """End the graph before a product where there is one, since the library trips over half a GELU or half a norm."""
    graph = model.graph
    last = next((at for at in range(end, start, -1) if re.search("MatMul|Gemm", graph.node[at].op_type)), None)
    graph.ClearField("output")
    graph.output.add(name=graph.node[last].input[0] if last else graph.node[end].output[0])
    del graph.node[last or end + 1 :]
    _drop_unread_weights(graph)


def _drop_unread_weights(graph: GraphProto) -> None:
    read = {name for node in all_nodes(graph.node) for name in node.input}
    for each in all_graphs(graph):
        read.update(value.name for value in (*each.input, *each.output))
    keep_only(graph.initializer, lambda tensor: tensor.name in read)


def _fuse(model: ModelProto, folder: Path) -> bool:
    """Change the model in place, taking its weights in, and say whether that gained any fused operator."""
    for tensor in filter(is_external, list(all_tensors(model))):
        embed(tensor, folder)
    name_nodes(model)
    before = _fused_operators(model)
    try:
        with _silence():
            fuser, options = _library(model)
            placeholders = Placeholders(model.graph)
            fuser.prune_graph()
            # Attention would pack the three projections into one float weight. MultiHeadAttention leaves them be.
            options.use_multi_head_attention = placeholders.are_in_attention
            fuser.optimize(options)
            placeholders.restore()
            fuser.topological_sort(is_deterministic=True)
    # The library asserts and indexes freely on graphs that it does not expect.
    except Exception as error:
        cause = shorten(" ".join(f"{type(error).__name__}: {error}".split()), 200)
        raise BuildError(f"ONNX Runtime's transformer fusions fail on this graph ({cause}).") from None
    if not any(entry.domain == "com.microsoft" for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return bool(_fused_operators(model) - before)


def _fused_operators(model: ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.node if node.op_type in _FUSED)


def _library(model: ModelProto) -> tuple[Any, Any]:
    from onnxruntime.transformers.onnx_model_bert import BertOnnxModel, FusionOptions

    class Fuser(BertOnnxModel):  # type: ignore[misc]
        """Infers shapes on a copy without weights, since each pass of that copies its model."""

        def infer_runtime_shape(self, *given: Any, **named: Any) -> Any:
            self.model = _without_weights(model)
            try:
                return super().infer_runtime_shape(*given, **named)
            finally:
                self.model = model

    options = FusionOptions("bert")
    # By default a mask becomes a length, which is wrong for all but padding on the right.
    options.use_raw_attention_mask()
    options.enable_qordered_matmul = False  # its operators run only on a GPU
    return Fuser(model), options


def _without_weights(model: ModelProto) -> ModelProto:
    graph = model.graph
    weights = [
        tensor
        if len(tensor.dims) < 2 or math.prod(tensor.dims) <= _MAX_SMALL_ELEMENTS
        else TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        for tensor in graph.initializer
    ]
    bare = helper.make_graph(graph.node, graph.name, graph.input, graph.output, weights, value_info=graph.value_info)
    return helper.make_model(bare, ir_version=model.ir_version, opset_imports=model.opset_import)


@contextmanager
def _silence() -> Iterator[None]:
    """The library prints and logs each pattern that it gives up on."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
