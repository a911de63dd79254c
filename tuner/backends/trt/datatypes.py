"""TensorRT's tensor types by NumPy's and ml_dtypes' names. `tensorrt.nptype` raises for several of them."""

from typing import Any

from tuner.core.errors import EngineError

NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "E8M0": "float8_e8m0fnu",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
    "BOOL": "bool",
}
REDUCED = ("HALF", "BF16", "FP8", "FP4", "INT8", "INT4")


def dtype_name(tensor: str, dtype: Any) -> str:
    if dtype.name not in NAMES:
        raise EngineError(
            f"{tensor!r} has the packed type {dtype.name}, which cannot be fed or compared. Cast it inside the model."
        )
    return NAMES[dtype.name]
