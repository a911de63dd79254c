"""The edits that make nodes compute in int8 or fp16. Every original tensor keeps its name and its type."""

from collections.abc import Mapping
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from tuner.precision.graphs import Insertion, attribute, surround
from tuner.precision.plan import Plan, Quantised, Step


class Converter:
    def __init__(self, graph: GraphProto, plan: Plan, prefix: str) -> None:
        self._graph, self._plan, self._prefix = graph, plan, prefix
        self._made: set[str] = set()
        self._pending: list[NodeProto] = []

    def to_int8(self, steps: Mapping[str, Step]) -> None:
        results = {step.output for node in self._graph.node if (step := steps.get(node.name)) and step.output}

        def edit(node: NodeProto) -> Insertion:
            step = steps.get(node.name)
            if step and step.inputs:
                for index in step.inputs:
                    if node.input[index] not in results:
                        node.input[index] = self._round(node.input[index], node.input[index])
                constants = [self._dequantise(stored) for stored in (step.weight, step.bias) if stored]
                node.input[:] = [*node.input[:1], *constants, *node.input[1 + len(constants) :]]
            elif step and step.weight:
                if step.smoothing:
                    node.input[0] = self._add("Mul", [node.input[0], step.smoothing], node.input[0], "smoothed")
                self._quantise_dynamically(node, step.weight)
            before = self._take()
            if node.output and (name := node.output[0]) in results:
                node.output[0] = self._name(name, "unrounded")
                self._round(node.output[0], name)
                self._pending[-1].output[0] = name
            return before, self._take()

        surround(self._graph, edit)

    def to_fp16(self, members: Mapping[str, tuple[int, ...]]) -> None:
        halves = dict(self._plan.halves)

        def edit(node: NodeProto) -> Insertion:
            if node.name not in members:
                return (), ()
            for index in members[node.name]:
                name = node.input[index]
                node.input[index] = halves.get(name) or self._add("Cast", [name], name, "fp16", to=TensorProto.FLOAT16)
            before = self._take()
            for index, name in enumerate(list(node.output)):
                node.output[index] = halves[name] = self._name(name, "fp16")
                # Pruned again where only fp16 nodes read the result.
                self._add("Cast", [halves[name]], name, "fp32", to=TensorProto.FLOAT)
                self._pending[-1].output[0] = name
            return before, self._take()

        surround(self._graph, edit)

    def _round(self, source: str, tensor: str) -> str:
        """Quantise and dequantise `source` on the grid that was calibrated for `tensor`."""
        grid = self._plan.grids[tensor]
        quantised = self._add("QuantizeLinear", [source, *grid], tensor, "quantised")
        return self._add("DequantizeLinear", [quantised, *grid], tensor, "rounded")

    def _dequantise(self, stored: Quantised) -> str:
        inputs = [stored.values, stored.scale, *filter(None, [stored.zero])]
        names = "+".join(name.removeprefix(self._plan.prefix) for name in inputs[:2])
        return self._add("DequantizeLinear", inputs, names, f"axis{stored.axis}", axis=stored.axis)

    def _quantise_dynamically(self, node: NodeProto, weight: Quantised) -> None:
        """The pattern that ONNX Runtime's `quantize_dynamic` writes and its optimisers fuse. `node` becomes its end."""
        data, result, addend = node.input[0], node.output[0], node.input[2] if len(node.input) > 2 else ""
        is_new = self._name(data, "dynamic") not in self._made
        values = self._add("DynamicQuantizeLinear", [data], data, "dynamic")
        scale, zero = f"{values}_scale", f"{values}_zero"
        if is_new:
            self._pending[-1].output.extend([scale, zero])
        sums = self._add("MatMulInteger", [values, weight.values, zero], result, "sums")
        kind, inputs = (
            "Mul",
            [
                self._add("Cast", [sums], result, "float", to=TensorProto.FLOAT),
                self._add("Mul", [scale, weight.scale], result, "scale"),
            ],
        )
        if addend and (beta := attribute(node, "beta", 1.0)) != 0:
            if beta != 1:
                factor = self._add(
                    "Constant", [], result, "beta", value=helper.make_tensor("", TensorProto.FLOAT, [], [beta])
                )
                addend = self._add("Mul", [addend, factor], result, "addend")
            kind, inputs = "Add", [self._add(kind, inputs, result, "product"), addend]
        node.op_type = kind
        node.input[:] = inputs
        node.ClearField("attribute")

    def _add(self, kind: str, inputs: list[str], tensor: str, form: str, **attributes: Any) -> str:
        """The name of that form of the tensor, which a new node makes unless an earlier one did."""
        name = self._name(tensor, form)
        if name not in self._made:
            self._made.add(name)
            self._pending.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _name(self, tensor: str, form: str) -> str:
        return f"{self._prefix}{form}/{tensor}"

    def _take(self) -> list[NodeProto]:
        nodes, self._pending = self._pending, []
        return nodes
