"""The table of precision formats."""

from onnx_ir import DataType

from tuner.backends.precision import PrecisionTraits
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.cast import Cast
from tuner.precision.rewrites.dynamic import Dynamic
from tuner.precision.rewrites.explicit import Explicit
from tuner.precision.rewrites.qlinear import QLinear

KEEP = "keep"
FORMATS: dict[str, tuple[Rewrite, ...]] = {
    "fp16": (Cast(DataType.FLOAT16, opset=7),),
    "int8": (Dynamic(DataType.INT8, opset=11), QLinear(DataType.INT8, opset=13), Explicit(DataType.INT8, opset=13)),
}
"""Each value of a `-precision:` knob, with the ways to get it. An operator gets the first that takes it."""


def offered(traits: PrecisionTraits) -> dict[str, list[Rewrite]]:
    """The formats that a back end runs, each with those of its rewrites."""
    found = {
        name: [rewrite for rewrite in rewrites if rewrite.element.name in traits.schemes.get(rewrite.scheme, ())]
        for name, rewrites in FORMATS.items()
    }
    return {name: rewrites for name, rewrites in found.items() if rewrites}
