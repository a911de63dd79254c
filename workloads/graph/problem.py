"""Graph layers as something to tune and to run. The structure is prepared once, as constants of the ONNX graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from workloads.builder import Builder, Typed
from workloads.errors import WorkloadError
from workloads.graph.attention import Attention
from workloads.graph.convolution import neighbour_sum
from workloads.graph.graph_file import GraphFile, read
from workloads.graph.layers import ATTENTION_LAYERS, INPUTS, LAYERS, generate_inputs, input_names, reference
from workloads.graph.layout import KNOBS, plan
from workloads.graph.structure import Structure, generate
from workloads.protocol import Tensors, Workload

# Nodes and undirected edges.
SIZES = {"small": (200, 600), "medium": (5_000, 40_000), "large": (12_000, 500_000)}


@dataclass(frozen=True)
class GraphProblem:
    """Its outputs are named after its layers, which are all attention or all convolution."""

    structure: Structure
    layers: tuple[str, ...]
    inputs: Tensors

    def graph(self, route: Mapping[str, str]) -> onnx.ModelProto:
        graph = Builder()
        for name in input_names(self.layers):
            graph.input(name, np.float32, self.inputs[name].shape)
        like = self.inputs[INPUTS[self.layers[0]][0]]
        attends = self.layers[0] in ATTENTION_LAYERS
        groups = plan(self.structure, route, like[0].nbytes, len(self.layers) if attends else 1)
        if attends:
            results = {
                layer: Attention(graph, layer, self.structure, like.shape, route).output(groups)
                for layer in self.layers
            }
        else:
            results = {"sum": neighbour_sum(graph, self.structure, like.shape[1], groups, route)}
        if "mean" in self.layers:
            degrees = graph.constant(np.maximum(self.structure.degrees, 1)[:, None], np.float32)
            results["mean"] = graph.op("Div", results["sum"], degrees)
        for layer in self.layers:
            graph.output(layer, Typed(results[layer], np.float32, like.shape))
        return graph.model("graph_attention" if attends else "graph_conv")

    def samples(self) -> list[Tensors]:
        return [dict(self.inputs)]

    def reference(self, inputs: Tensors) -> Tensors:
        return {layer: reference(layer, self.structure, inputs) for layer in self.layers}


def _from_file(file: GraphFile, layers: tuple[str, ...], seed: int) -> GraphProblem:
    """The layers whose inputs the file holds; if it holds none, all of them, on generated inputs."""
    inputs = file.inputs or generate_inputs(layers, file.structure.nodes, seed)
    return GraphProblem(file.structure, tuple(layer for layer in layers if INPUTS[layer][0] in inputs), inputs)


def one_layer(file: GraphFile, layers: tuple[str, ...], wanted: str | None, seed: int) -> GraphProblem:
    possible = _from_file(file, layers, seed)
    layer = wanted or possible.layers[0]
    if layer not in possible.layers:
        arrays = ", ".join(INPUTS[layer])
        raise WorkloadError(f"The file holds the inputs of {possible.layers[0]}. For {layer}, add the arrays {arrays}.")
    return GraphProblem(file.structure, (layer,), {name: possible.inputs[name] for name in INPUTS[layer]})


def _workload(name: str, summary: str) -> Workload:
    layers = LAYERS[name]

    def generated(size: str, seed: int) -> GraphProblem:
        structure = generate(*SIZES[size], np.random.default_rng(seed))
        return GraphProblem(structure, layers, generate_inputs(layers, structure.nodes, seed))

    def loaded(path: Path, seed: int) -> GraphProblem:
        return _from_file(read(path, layers), layers, seed)

    return Workload(name, summary, KNOBS, generated, loaded)


ATTENTION = _workload("graph-attention", "GATv2 and dot-product attention: irregular gathers and a softmax")
CONVOLUTION = _workload("graph-conv", "Sum and mean over each node's neighbours: irregular gathers")
