"""Small models that between them show every pattern of a huge graph, which the runtime opens in quadratic time."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from tuner.graph.onnx_files import all_nodes, embed, is_external

_NODES, _OVERLAP = 500, 100


def excerpts(model: ModelProto, path: Path) -> Iterator[ModelProto]:
    """Runs of the outline's nodes, leaving out each run in which every operator follows ones that it has before."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    cutter = _Cutter(model, path)
    seen: set[tuple[str, ...]] = set()
    for start in range(0, len(cutter.varying), _NODES):
        patterns = set(map(cutter.pattern, cutter.varying[start : start + _NODES]))
        if not patterns <= seen:
            seen |= patterns
            yield cutter.cut(cutter.varying[max(0, start - _OVERLAP) : start + _NODES + _OVERLAP])


def _reads(nodes: list[NodeProto]) -> dict[str, None]:
    """The tensors that these nodes, or their subgraphs, read."""
    return dict.fromkeys(name for node in all_nodes(nodes) for name in node.input if name)


class _Cutter:
    """Makes a model of some nodes, with the weights and constants that they need."""

    def __init__(self, model: ModelProto, path: Path) -> None:
        graph = model.graph
        self._model, self._path = model, path
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output if name}
        self._values = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
        self._fixed = set(self._weights)
        self.varying: list[NodeProto] = []
        for node in graph.node:
            if self._fixed.issuperset(_reads([node])):
                self._fixed.update(node.output)
            else:
                self.varying.append(node)

    def pattern(self, node: NodeProto) -> tuple[str, ...]:
        return node.op_type, *(self._makers[name].op_type if name in self._makers else "" for name in node.input)

    def cut(self, varying: list[NodeProto]) -> ModelProto:
        nodes, made = list(varying), {name for node in varying for name in node.output}
        for node in nodes:
            for name in _reads([node]):
                if name in self._fixed and name in self._makers and name not in made:
                    nodes.append(self._makers[name])
                    made.update(nodes[-1].output)
        read = _reads(nodes)
        given = [name for name in read if name not in made and name not in self._weights]
        inputs = [self._input(name) for name in given if name in self._values or name in self._makers]
        outputs = [ValueInfoProto(name=node.output[0]) for node in varying if read.keys().isdisjoint(node.output)]
        weights = [self._weights[name] for name in read if name in self._weights]
        graph = helper.make_graph([*reversed(nodes[len(varying) :]), *varying], "excerpt", inputs, outputs, weights)
        for tensor in filter(is_external, graph.initializer):
            if tensor.external_data[0].value == self._path.name:
                embed(tensor, self._path.parent)
        whole = self._model
        return helper.make_model(
            graph, ir_version=max(4, whole.ir_version), opset_imports=whole.opset_import, functions=whole.functions
        )

    def _input(self, name: str) -> ValueInfoProto:
        """What follows an operator that onnx does not know is taken as float32."""
        known = self._values.get(name)
        is_typed = known is not None and known.type.WhichOneof("value")
        return known if known and is_typed else helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
