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
        needed += 2 * math.prod(shape) * dtype_named(spec.dtype).itemsize if is_run and shape is not None else 0
    if needed > memory_bytes():
        raise _too_large(f"{origin} needs {needed / 2**30:,.0f} GiB for its inputs and outputs")


def check_inferred(skeleton: Skeleton, shapes: Mapping[str, Shape], *, holds_every_tensor: bool) -> None:
    """`holds_every_tensor` is false for a back end whose fusions or device may take what this machine cannot."""
    if max(map(math.prod, shapes.values()), default=0) < _MIN_INFERRED_ELEMENTS:
        return
    described = brief_shapes(dict(shapes))
    if problem := skeleton.misfit(shapes):
        raise TunerError(f"The model cannot take {described}: {problem}. Check the shape flags.")
    for name, (dims, size) in skeleton.sizes(shapes).items() if holds_every_tensor else ():
        known = tuple(dim for dim in dims if dim is not None)
        if len(known) == len(dims) and (needed := math.prod(known) * size) > memory_bytes():
            raise _too_large(f"At {described}, {name!r} is {format_shape(known)} and takes {needed / 2**30:,.0f} GiB")


def _too_large(what: str) -> TunerError:
    return TunerError(f"{what}, but this machine has {memory_bytes() / 2**30:,.0f} GiB. Use a smaller shape.")
