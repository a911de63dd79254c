"""What NVIDIA's real compiler makes of a model, asked with no GPU.

TensorRT-RTX builds for a named GPU, and logs the engine's layers in the inspector's one-line format. It drops build
routes, but its compiler takes the same knobs from an undocumented variable. That is for tests and benchmarks only.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from unittest import mock

from tuner.backends.trt import inspector

KNOB_VARIABLE = "__LUNOWUD"
EIGHT_BITS = ("Int8", "FP8")
_LAYER = re.compile(
    r"Name: (?P<Name>.*?), LayerType: (?P<LayerType>\w+), Inputs: \[(?P<Inputs>.*?)\], "
    r"Constants: \[(?P<Constants>.*?)\], Outputs: \[(?P<Outputs>.*?)\], "
    r"TacticName: (?P<TacticName>.*?), StreamId: (?P<StreamId>\d+), (EventId: \d+, )?Metadata: (?P<Metadata>.*)"
)
_TENSOR = re.compile(
    r"\{ Name: (?P<Name>.*?), Dimensions: \[(?P<Dimensions>.*?)\],.*? Datatype: (?P<Datatype>\w+), "
    r"Format: (?P<Format>.*?) \}"
)
# A generated kernel is named after the first four letters of each operation in it.
_OPERATION = re.compile(r"[A-Z][a-z0-9]{0,3}")
_ROUNDING = {"Mul", "Div", "Roun", "Min", "Max"}
_MOVES = {"Move", "Resh", "Tran", "Repl", "Slic", "Conc"}


class RefusedError(Exception):
    """The parser or the builder gave nothing."""


@dataclass(frozen=True)
class Compiled:
    layers: list
    """As the product's parser reads them."""
    plan_hash: str
    plan_bytes: int
    activation_bytes: int

    @property
    def fused_attentions(self):
        return [layer for layer in self.layers if "_mha" in layer["Name"]]

    @property
    def conversions(self):
        """The layers that change a tensor's type, and compute nothing else."""
        return [layer for layer in self.layers if _only_converts(layer)]

    def layer_of(self, node):
        """The product or convolution that does this ONNX node's work."""
        for layer in self.layers:
            if node in inspector.nodes_of(layer):
                return layer
        raise KeyError(node)


def types_of(layer, *parts):
    return {tensor["Datatype"] for part in parts for tensor in layer[part]}


def compile_model(model, shapes=None, capability="8.9", knobs=""):
    """`shapes` gives each dynamic input one shape, or its least, usual and greatest. Raises RefusedError."""
    import tensorrt_rtx as trt

    logger = _logger(trt)
    logger.messages.clear()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        raise RefusedError(parser.get_error(0))
    network.name = "network"
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, "SM" + capability.replace(".", "")), 0)
    if shapes:
        profile = builder.create_optimization_profile()
        for name, given in shapes.items():
            profile.set_shape(name, *(given if isinstance(given, list) else [given] * 3))
        config.add_optimization_profile(profile)
    with mock.patch.dict(os.environ, {KNOB_VARIABLE: knobs}):
        plan = builder.build_serialized_network(network, config)
    log = "\n".join(logger.messages)
    if plan is None:
        raise RefusedError("\n".join(line for line in log.splitlines() if "Error" in line)[:2000])
    return Compiled(
        layers=inspector.read_layers(as_json(log)),
        plan_hash=hashlib.sha256(plan).hexdigest(),
        plan_bytes=plan.nbytes,
        activation_bytes=int(re.search(r"Total Activation Memory: (\d+)", log)[1]),
    )


def as_json(log):
    """The log's layers with the keys and texts that they have there, as the inspector's other format gives them."""
    layers = []
    for line in log.partition("Layers:\n")[2].partition("\nI/O Tensors:")[0].split("\n"):
        # A copy of shapes to the GPU is no kernel, and has fewer fields.
        if not line or "LayerType: ShapeHostToDevice" in line:
            continue
        found = _LAYER.fullmatch(line)
        assert found, f"a layer in a format that is new to us: {line}"
        layer = found.groupdict()
        for part in ("Inputs", "Constants", "Outputs"):
            layer[part] = [tensor.groupdict() for tensor in _TENSOR.finditer(layer[part])]
        layers.append(layer)
    return json.dumps({"Layers": layers})


def _only_converts(layer):
    if layer["LayerType"] != "kgen" or not layer["Name"].startswith("__myl_"):
        return False
    operations = set(_OPERATION.findall(layer["Name"].split("_")[3]))
    allowed = {"Cast"} | _MOVES
    if types_of(layer, "Inputs", "Outputs").intersection(EIGHT_BITS):
        allowed |= _ROUNDING
    return "Cast" in operations and operations <= allowed


_loggers = []


def _logger(trt):
    """TensorRT keeps the first logger that it is given, so there is only one."""

    class Logger(trt.ILogger):
        messages = []  # noqa: RUF012

        def log(self, severity, message):
            self.messages.append(message)

    if not _loggers:
        _loggers.append(Logger())
    return _loggers[0]
