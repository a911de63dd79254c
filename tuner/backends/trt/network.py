"""Parsing an ONNX file, and what the parsed network takes and gives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from tuner.backends.options import BackendOptions
from tuner.backends.protocol import Inspection
from tuner.backends.trt.datatypes import REDUCED, dtype_name
from tuner.backends.trt.library import Library, Log, one_line, without_driver_errors
from tuner.core.errors import BuildError, TunerError
from tuner.core.tensors import Interface, TensorSpec
from tuner.graph.model import read_interface
from tuner.graph.onnx_files import model_nodes, name_nodes
from tuner.graph.outline import read_outline


@dataclass(frozen=True)
class Parsed:
    """A network, with the objects that keep it alive."""

    builder: Any
    network: Any
    parser: Any
    """It owns the weights, so it must outlive the build."""

    @property
    def inputs(self) -> list[Any]:
        return [self.network.get_input(index) for index in range(self.network.num_inputs)]

    @property
    def outputs(self) -> list[Any]:
        return [self.network.get_output(index) for index in range(self.network.num_outputs)]

    @property
    def layers(self) -> list[Any]:
        return [self.network.get_layer(index) for index in range(self.network.num_layers)]

    @property
    def layer_outputs(self) -> list[Any]:
        tensors = (layer.get_output(index) for layer in self.layers for index in range(layer.num_outputs))
        return [tensor for tensor in tensors if tensor is not None]


def import_polygraphy(library: Library) -> Any:
    """Polygraphy's TensorRT loaders, bound to this edition and to the logger that we read."""
    from polygraphy import config
    from polygraphy.logger import G_LOGGER

    config.USE_TENSORRT_RTX = library.edition.is_rtx
    G_LOGGER.module_severity = G_LOGGER.INFO if library.verbose else G_LOGGER.ERROR
    from polygraphy.backend import trt as loaders
    from polygraphy.backend.trt import util

    util.TRT_LOGGER = library.logger
    return loaders


def new_network(library: Library, settings: BackendOptions) -> tuple[Any, Any]:
    """A builder that knows the user's plugins, and an empty network."""
    loaders = import_polygraphy(library)
    with library.starting():
        builder, network = loaders.create_network(strongly_typed=True)
    serialised = [path for path in settings.plugins_to_serialize if path not in settings.static_plugins]
    library.register_plugins(builder, [*settings.dynamic_plugins, *serialised])
    return builder, network


def parse(library: Library, settings: BackendOptions, model: Path) -> Parsed:
    builder, network = new_network(library, settings)
    parser = library.trt.OnnxParser(network, library.logger)
    if settings.plugin_instance_norm:
        parser.clear_flag(library.trt.OnnxParserFlag.NATIVE_INSTANCENORM)
    if settings.enable_plugin_override:
        parser.set_flag(library.trt.OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE)
    with library.logging() as log:
        # Only a path lets the parser find external weights.
        succeeded = parser.parse_from_file(str(model))
    if not succeeded or parser.num_errors:
        reason = _explain(parser.get_error(0), log) if parser.num_errors else f"{log.reason}."
        if parser.num_errors and not _is_missing(parser.get_error(0)) and (name := _of_unknown_rank(model)):
            raise unknown_rank_error(library, name)
        raise BuildError(f"{library.edition.title} cannot parse the model: {reason}")
    if not network.num_outputs:
        raise BuildError("The model has no outputs. Check that it is an ONNX file.")
    # The default name holds a counter, which would make equal engines differ.
    network.name = "network"
    return Parsed(builder, network, parser)


def given_names(model: Path) -> dict[str, str]:
    """For each node with no name, the parser's name for it, and the one that it has everywhere else in the tuner."""
    outline = read_outline(model)
    unnamed = [node for node in model_nodes(outline) if not node.name and node.output]
    name_nodes(outline)
    return {f"node_of_{node.output[0]}": node.name for node in unnamed}


def unknown_rank_error(library: Library, name: str) -> TunerError:
    return TunerError(
        f"The input {name!r} has an unknown rank, so {library.edition.title} takes it for a scalar. Give it a shape in "
        "the model, as with onnx-graphsurgeon installed: "
        f"`polygraphy surgeon sanitize IN.onnx --override-input-shapes '{name}:[-1,64]' -o OUT.onnx`."
    )


def _of_unknown_rank(model: Path) -> str | None:
    try:
        return next((spec.name for spec in read_interface(model).inputs if spec.dims is None), None)
    except TunerError:
        return None


def _is_missing(error: Any) -> bool:
    """Whether the operator has no importer. The parser's check for some says only "false"."""
    description = error.desc().strip().lower()
    return description == "false" or ("plugin" in description and "not found" in description)


def _explain(error: Any, log: Log) -> str:
    operator, description = error.node_operator(), error.desc()
    node = f"{operator} node {error.node_name() or error.node()!r}: " if operator else ""
    if _is_missing(error) and onnx.defs.has(operator):
        return f"{node}it does not implement this standard operator. Replace it, or split the model there."
    reason = f"{node}{one_line(without_driver_errors(description))}."
    if _is_missing(error):
        return f"{reason} If a plugin provides it, pass the library with --staticPlugins or --dynamicPlugins."
    # The parser knows only that a plugin failed. The plugin itself has logged why.
    return f"{reason} The first error was: {log.reason}." if "plugin" in description.lower() else reason


def inspect_network(parsed: Parsed, declared: Interface, tf32: bool) -> Inspection:
    known = {spec.name: spec for spec in (*declared.outputs, *declared.inputs)}
    inputs, outputs = parsed.inputs, parsed.outputs
    interface = Interface(
        tuple(_spec(tensor, known.get(tensor.name), bool(tensor.is_shape_tensor)) for tensor in inputs),
        tuple(_spec(tensor, known.get(tensor.name), is_shape=False) for tensor in outputs),
    )
    notes = tuple(
        f"{spec.name!r} is {known[spec.name].dtype} in the model, and {spec.dtype} in a TensorRT engine."
        for spec in (*interface.inputs, *interface.outputs)
        if spec.name in known and known[spec.name].dtype != spec.dtype
    )
    is_reduced = tf32 or any(tensor.dtype.name in REDUCED for tensor in (*inputs, *parsed.layer_outputs))
    return Inspection(interface, is_reduced, notes)


def _spec(tensor: Any, declared: TensorSpec | None, is_shape: bool) -> TensorSpec:
    dtype = dtype_name(tensor.name, tensor.dtype)
    symbols = declared.dims if declared else None
    try:
        sizes = tuple(tensor.shape)
    except ValueError:
        # An unknown rank has a negative length.
        return TensorSpec(tensor.name, dtype, symbols, is_shape)
    if declared and symbols is None and not sizes and tensor.is_network_input:
        # The parser takes an input of unknown rank for a scalar, and only the user can say that it is one.
        return TensorSpec(tensor.name, dtype, None, is_shape)
    if symbols is None or len(symbols) != len(sizes):
        symbols = (None,) * len(sizes)
    dims = tuple(
        size if size >= 0 else symbol if isinstance(symbol, str) else None
        for size, symbol in zip(sizes, symbols, strict=True)
    )
    return TensorSpec(tensor.name, dtype, dims, is_shape)
