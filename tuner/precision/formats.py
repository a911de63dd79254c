"""The table of precision formats."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnx_ir import DataType

from tuner.backends.precision import PrecisionTraits
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.blocks import Blocks
from tuner.precision.rewrites.cast import HALF, AroundQuantisers, Cast
from tuner.precision.rewrites.dynamic import Dynamic
from tuner.precision.rewrites.explicit import Explicit
from tuner.precision.rewrites.kernels import AccuracyLevel, DynamicAttention, DynamicLstm
from tuner.precision.rewrites.lookups import Lookup
from tuner.precision.rewrites.nbits import MatMulNBits
from tuner.precision.rewrites.outliers import HASTY, LEAST, THOROUGH
from tuner.precision.rewrites.qlinear import QLinear
from tuner.precision.rewrites.rescored import Rescored
from tuner.precision.rewrites.subpixel import Subpixel
from tuner.precision.rewrites.weights import Weights
from tuner.precision.speed import CPU, GPU, Speed

Formats = dict[str, tuple[Rewrite, ...]]

_UNPACKING = Speed(CPU, passes=40)

FORMATS: Formats = {
    "fp16": (HALF, AroundQuantisers(DataType.FLOAT16, opset=19, speed=Speed(GPU, 0.8))),
    "bf16": (Cast(DataType.BFLOAT16, opset=22, speed=Speed(GPU, 0.52)),),
    "int8": (
        Dynamic(DataType.INT8, opset=11, speed=Speed(CPU, 0.5, passes=30)),
        QLinear(DataType.INT8, opset=13, speed=Speed(CPU, 0.5, passes=5)),
        Subpixel(DataType.INT8, opset=13, speed=Speed(CPU, 0.5, passes=30)),
        DynamicLstm(DataType.INT8, opset=7, speed=Speed(CPU, 0.5, passes=30)),
        DynamicAttention(DataType.INT8, opset=11, speed=Speed(CPU, 0.5, passes=30)),
        AccuracyLevel(DataType.INT8, opset=7, speed=Speed(CPU, 0.4)),
        Lookup(DataType.INT8, opset=11, speed=_UNPACKING),
        Explicit(DataType.INT8, opset=19, speed=Speed(GPU, 0.3, passes=10)),
    ),
    "int8_fast": (Dynamic(DataType.INT8, opset=11, care=HASTY, speed=Speed(CPU, 0.5, passes=18)),),
    "int8_token": (Dynamic(DataType.INT8, opset=11, per_token=True, care=THOROUGH, speed=Speed(CPU, 0.5, passes=70)),),
    "fp8": (Explicit(DataType.FLOAT8E4M3FN, opset=19, speed=Speed(GPU, 0.3, passes=10)),),
    "fp4": (Blocks(DataType.FLOAT4E2M1, opset=23, speed=Speed(GPU, 0.2, passes=30)),),
    "w8": (
        Weights(DataType.INT8, opset=19, speed=Speed(GPU, 0.6)),
        MatMulNBits(DataType.INT8, opset=7, block=32, speed=Speed(CPU, 1.6)),
        Lookup(DataType.INT8, opset=11, block=128, speed=_UNPACKING),
    ),
    "w8_fast": (MatMulNBits(DataType.INT8, opset=7, block=128, care=HASTY, speed=Speed(CPU, 1.5)),),
    "w4": (
        Weights(DataType.INT4, opset=21, block=64, speed=Speed(GPU, 0.6)),
        MatMulNBits(DataType.INT4, opset=7, block=32, speed=Speed(CPU, 1.1)),
        Lookup(DataType.INT4, opset=11, block=32, speed=_UNPACKING),
    ),
    "w4_fast": (MatMulNBits(DataType.INT4, opset=7, block=128, care=LEAST, speed=Speed(CPU, 1.0)),),
    "w4_rescored": (Rescored(DataType.INT4, opset=11, block=128, speed=Speed(CPU, 1.0, passes=100)),),
}
"""Each value of a `-precision:` knob, with the rewrites that give it. An operator gets the first that takes it.

The speeds are guesses, which only tell the search where to start and decide no verdict.
"""

FLAGS = {
    "--fp16": ["fp16"],
    "--bf16": ["bf16"],
    "--int8": ["int8", "int8_fast", "int8_token"],
    "--fp8": ["fp8"],
    "--int4": ["w4", "w4_fast", "w4_rescored"],
}
"""The formats that each of trtexec's old flags asks for."""


def supported_formats(traits: PrecisionTraits) -> Formats:
    """The formats that a back end runs, each with those of its rewrites that it runs."""
    supported = {}
    for name, rewrites in FORMATS.items():
        runnable = []
        for rewrite in rewrites:
            if rewrite.element.name in traits.schemes.get(rewrite.scheme, ()):
                runnable.append(replace(rewrite, has_wide_sums=traits.has_wide_sums()))
        if runnable:
            supported[name] = tuple(runnable)
    return supported


def first_taker(rewrites: Iterable[Rewrite], operator: Operator) -> Rewrite | None:
    for rewrite in rewrites:
        if rewrite.accepts(operator):
            return rewrite
    return None


def assign(rewrites: Sequence[Rewrite], operators: Iterable[Operator]) -> dict[Rewrite, list[Operator]]:
    """Each operator goes to the first of a format's rewrites that takes it."""
    assigned: dict[Rewrite, list[Operator]] = {}
    for operator in operators:
        rewrite = first_taker(rewrites, operator)
        if rewrite:
            assigned.setdefault(rewrite, []).append(operator)
    return assigned
