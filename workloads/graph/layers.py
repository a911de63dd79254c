"""The four layers: their inputs, and what they compute, in float64 and one node at a time."""

import numpy as np

from workloads.graph.structure import Structure
from workloads.protocol import Array, Tensors

SLOPE = 0.2
ATTENTION_LAYERS = ("gatv2", "dot")
CONVOLUTION_LAYERS = ("sum", "mean")
LAYERS = {"graph-attention": ATTENTION_LAYERS, "graph-conv": CONVOLUTION_LAYERS}
INPUTS = {
    "gatv2": ("target", "source", "attention"),
    "dot": ("query", "key", "value"),
    "sum": ("features",),
    "mean": ("features",),
}
AXES = {
    **dict.fromkeys(("target", "source", "query", "key", "value"), ("nodes", "heads", "channels")),
    "attention": ("heads", "channels"),
    "features": ("nodes", "width"),
}
GENERATED_SIZES = {"heads": 2, "channels": 16, "width": 32}


def input_names(layers: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(name for layer in layers for name in INPUTS[layer]))


def generate_inputs(layers: tuple[str, ...], nodes: int, seed: int) -> Tensors:
    """Each array has its own stream, so that it is the same whichever layers are asked for."""
    sizes = {**GENERATED_SIZES, "nodes": nodes}
    inputs = {}
    for name in input_names(layers):
        random = np.random.default_rng([seed, list(AXES).index(name)])
        inputs[name] = random.standard_normal([sizes[axis] for axis in AXES[name]], np.float32)
    if "attention" in inputs:
        inputs["attention"] /= np.float32(sizes["channels"] ** 0.5)
    return inputs


def reference(layer: str, structure: Structure, inputs: Tensors) -> Array:
    """A node that hears from no other gives zeros."""
    exact = {name: inputs[name].astype(np.float64) for name in INPUTS[layer]}
    output = np.zeros_like(exact[INPUTS[layer][0]])
    for node in np.flatnonzero(structure.degrees).tolist():
        output[node] = _one_node(layer, exact, node, structure.neighbours(node))
    return output


def _one_node(layer: str, inputs: Tensors, node: int, neighbours: Array) -> Array:
    if layer in CONVOLUTION_LAYERS:
        return np.asarray(inputs["features"][neighbours].sum(0) / (len(neighbours) if layer == "mean" else 1))
    if layer == "gatv2":
        messages = inputs["source"][neighbours]
        mixed = inputs["target"][node] + messages
        scores = (np.maximum(mixed, SLOPE * mixed) * inputs["attention"]).sum(-1, keepdims=True)
    else:
        messages = inputs["value"][neighbours]
        scores = (inputs["query"][node] * inputs["key"][neighbours]).sum(-1, keepdims=True) / messages.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(0))
    return np.asarray((weights * messages).sum(0) / weights.sum(0))
