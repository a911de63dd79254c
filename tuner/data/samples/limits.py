"""Refusing shapes from arithmetic alone, before any memory is spent on them."""

import math
import os
from collections.abc import Mapping

from tuner.core.errors import TunerError
from tuner.core.shapes import format_shape
from tuner.core.tensors import Interface, Shape
from tuner.data.elements import check_size, dtype_named
from tuner.data.names import brief_shapes
from tuner.data.samples.dimensions import output_shapes
from tuner.data.samples.skeleton import Skeleton

_MIN_INFERRED_ELEMENTS = 1 << 16
"""Below this, running the model is the quicker way to find out."""


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_declared(interface: Interface, shapes: Mapping[str, Shape], origin: str, *, is_run: bool) -> None:
    """`shapes` covers every input. Checking holds each output twice: a route's, and its reference."""
    needed = 0
    for spec in interface.inputs:
        check_size(f"The input {spec.name!r}", shapes[spec.name], dtype_named(spec.dtype))
        needed += math.prod(shapes[spec.name]) * dtype_named(spec.dtype).itemsize
    for spec, shape in zip(interface.outputs, output_shapes(interface, shapes).values(), strict=True):
        if is_run and shape is not None:
            needed += 2 * math.prod(shape) * dtype_named(spec.dtype).itemsize
    if needed > memory_bytes():
        raise _too_large(f"{origin} needs {needed / 2**30:,.0f} GiB for its inputs and outputs")


def check_inferred(skeleton: Skeleton, shapes: Mapping[str, Shape], *, holds_every_tensor: bool) -> None:
    """`holds_every_tensor` is false for a back end whose fusions or device may take what this machine cannot."""
    if max(map(math.prod, shapes.values()), default=0) < _MIN_INFERRED_ELEMENTS:
        return
    # Imported here, since onnx's reference operators are slow to load.
    from tuner.data.samples.size_trace import MisfitError, trace_sizes

    described = brief_shapes(dict(shapes))
    try:
        for name, shape, needed in trace_sizes(skeleton.at(shapes)):
            if holds_every_tensor and needed > memory_bytes():
                raise _too_large(
                    f"At {described}, {name!r} is {format_shape(shape)} and takes {needed / 2**30:,.0f} GiB"
                )
    except MisfitError as error:
        raise TunerError(f"The model cannot take {described}: {error}. Check the shape flags.") from None


def _too_large(what: str) -> TunerError:
    return TunerError(f"{what}, but this machine has {memory_bytes() / 2**30:,.0f} GiB. Use a smaller shape.")
