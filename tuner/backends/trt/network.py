"""Parsing an ONNX file, and what the parsed network takes and gives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.protocol import Inspection
from tuner.backends.trt.datatypes import REDUCED, dtype_name
from tuner.backends.trt.library import Library, Log, one_line
from tuner.core.errors import BuildError
from tuner.core.tensors import Interface, TensorSpec


@dataclass(frozen=True)
class Parsed:
    """A network, with the objects that keep it alive."""

    builder: Any
    network: Any
    parser: Any
    """It owns the weights, so it must outlive the build."""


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
    with library.logging() as log:
        # Only a path lets the parser find external weights.
        succeeded = parser.parse_from_file(str(model))
    if not succeeded or parser.num_errors:
        reason = _explain(parser.get_error(0), log) if parser.num_errors else f"{log.reason}."
        raise BuildError(f"{library.edition.title} cannot parse the model: {reason}")
    if not network.num_outputs:
        raise BuildError("The model has no outputs. Check that it is an ONNX file.")
    # The default name holds a counter, which would make equal engines differ.
    network.name = "network"
    return Parsed(builder, network, parser)


def _explain(error: Any, log: Log) -> str:
    node = f"{error.node_operator()} node {error.node_name()!r}: " if error.node_operator() else ""
    reason = f"{node}{one_line(error.desc())}."
    description = error.desc().lower()
    if "plugin" not in description:
        return reason
    if "not found" in description:
        return f"{reason} If a plugin provides it, pass the library with --staticPlugins or --dynamicPlugins."
    # The parser knows only that the plugin failed. The plugin itself has logged why.
    return f"{reason} The first error was: {log.reason}."


def inspect_network(network: Any, declared: Interface, tf32: bool) -> Inspection:
    known = {spec.name: spec for spec in (*declared.outputs, *declared.inputs)}
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    interface = Interface(
        tuple(_spec(tensor, known.get(tensor.name), bool(tensor.is_shape_tensor)) for tensor in inputs),
        tuple(_spec(tensor, known.get(tensor.name), is_shape=False) for tensor in outputs),
    )
    notes = tuple(
        f"{spec.name!r} is {known[spec.name].dtype} in the model, and {spec.dtype} in a TensorRT engine."
        for spec in (*interface.inputs, *interface.outputs)
        if spec.name in known and known[spec.name].dtype != spec.dtype
    )
    return Inspection(interface, tf32 or _has_reduced_types(network, inputs), notes)


def _spec(tensor: Any, declared: TensorSpec | None, is_shape: bool) -> TensorSpec:
    dtype = dtype_name(tensor.name, tensor.dtype)
    symbols = declared.dims if declared else None
    try:
        sizes = tuple(tensor.shape)
    except ValueError:
        # An unknown rank has a negative length.
        return TensorSpec(tensor.name, dtype, symbols, is_shape)
    if symbols is None or len(symbols) != len(sizes):
        symbols = (None,) * len(sizes)
    dims = tuple(
        size if size >= 0 else symbol if isinstance(symbol, str) else None
        for size, symbol in zip(sizes, symbols, strict=True)
    )
    return TensorSpec(tensor.name, dtype, dims, is_shape)


def _has_reduced_types(network: Any, inputs: list[Any]) -> bool:
    layers = (network.get_layer(index) for index in range(network.num_layers))
    tensors = [layer.get_output(index) for layer in layers for index in range(layer.num_outputs)]
    return any(tensor is not None and tensor.dtype.name in REDUCED for tensor in (*inputs, *tensors))
