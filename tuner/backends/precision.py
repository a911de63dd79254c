"""What a back end and its device can compute in."""

from dataclasses import dataclass
from typing import Literal

PrecisionStyle = Literal["onnxruntime", "tensorrt"]


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions:
    """Which precisions to search."""

    tune_precision: bool
