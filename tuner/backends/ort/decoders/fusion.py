"""Telling a decoder, and fusing one."""

from pathlib import Path

from onnx import ModelProto

from tuner.backends.ort.decoders.attention import fuse_attention
from tuner.backends.ort.decoders.matcher import Matcher
from tuner.backends.ort.decoders.norms import fuse_norms
from tuner.backends.ort.decoders.rotary import fuse_rotary
from tuner.graph.ir_model import open_graph, save
from tuner.graph.onnx_files import all_nodes
from tuner.graph.sizes import CACHE_RANK

_MIN_OPSET = 13
"""From which axes are inputs, and Softmax works along one axis."""


def is_decoder(model: ModelProto) -> bool:
    """Whether it has attention that appends to a cache, or that rotates its queries."""
    if max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0) < _MIN_OPSET:
        return False
    nodes = list(all_nodes(model.graph.node))
    caches = {value.name for value in model.graph.input if len(value.type.tensor_type.shape.dim) == CACHE_RANK}
    negated = {node.output[0] for node in nodes if node.op_type == "Neg"}
    # An image has a cache's rank too, but there is a cache for each layer's keys, and one for its values.
    joined = {node.input[0] for node in nodes if node.op_type == "Concat"}
    has_pattern = len(joined & caches) > 1 or bool(joined & negated)
    return has_pattern and any(node.op_type == "Softmax" for node in nodes)


def fuse(source: Path, path: Path) -> bool:
    """Write the fused model to `path`, unless nothing fuses."""
    model = open_graph(source)
    matcher = Matcher(model, source.parent)
    is_changed = fuse_rotary(matcher)
    if is_changed:
        # Unlike the products that it replaces, the fused node is known to keep its input's shape.
        matcher = Matcher(model, source.parent)
    is_changed |= fuse_attention(matcher)
    is_changed |= fuse_norms(matcher)
    if is_changed:
        matcher.finish()
        save(model, source.parent, path)
    return is_changed
