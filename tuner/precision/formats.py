"""The table of precision formats."""

from onnx_ir import DataType

from tuner.backends.precision import PrecisionTraits
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.blocks import Blocks
from tuner.precision.rewrites.cast import Cast
from tuner.precision.rewrites.dynamic import Dynamic
from tuner.precision.rewrites.explicit import Explicit
from tuner.precision.rewrites.nbits import MatMulNBits
from tuner.precision.rewrites.qlinear import QLinear
from tuner.precision.rewrites.subpixel import Subpixel
from tuner.precision.rewrites.weights import Weights

Formats = dict[str, tuple[Rewrite, ...]]

FORMATS: Formats = {
    "fp16": (Cast(DataType.FLOAT16, opset=9),),
    "bf16": (Cast(DataType.BFLOAT16, opset=22),),
    "int8": (
        Dynamic(DataType.INT8, opset=11),
        QLinear(DataType.INT8, opset=13),
        Subpixel(DataType.INT8, opset=13),
        Explicit(DataType.INT8, opset=19),
    ),
    "int8_token": (Dynamic(DataType.INT8, opset=11, per_token=True),),
    "fp8": (Explicit(DataType.FLOAT8E4M3FN, opset=19),),
    "fp4": (Blocks(DataType.FLOAT4E2M1, opset=23),),
    "w8": (Weights(DataType.INT8, opset=19), MatMulNBits(DataType.INT8, opset=7, block=32)),
    "w4": (Weights(DataType.INT4, opset=21, block=64), MatMulNBits(DataType.INT4, opset=7, block=32)),
}
"""Each value of a `-precision:` knob, with the ways to get it. An operator gets the first that takes it."""

FLAGS = {"--fp16": ["fp16"], "--bf16": ["bf16"], "--int8": ["int8", "int8_token"], "--fp8": ["fp8"], "--int4": ["w4"]}
"""The formats that each of trtexec's old flags asks for."""


def offered(traits: PrecisionTraits) -> Formats:
    """The formats that a back end runs, each with those of its rewrites."""
    found = {
        name: tuple(rewrite for rewrite in rewrites if rewrite.element.name in traits.schemes.get(rewrite.scheme, ()))
        for name, rewrites in FORMATS.items()
    }
    return {name: rewrites for name, rewrites in found.items() if rewrites}
