"""The part of the table that says which precisions to search."""

import re
from dataclasses import dataclass
from typing import Any

from tuner.core.errors import TunerError
from tuner.settings.flag import flag
from tuner.settings.kinds import Kind, Locate, Switch, as_text

_ON = Switch()


class Capability(Kind):
    """A GPU's compute capability, as 8.9, 89, SM89 or sm_89."""

    metavar = "X.Y"

    def read(self, value: Any, locate: Locate) -> str:
        found = re.fullmatch(r"(?:sm_?)?([7-9]|1[0-9])\.?([0-9])", as_text(value).strip().lower())
        if not found:
            raise TunerError(f"takes one compute capability from 7.0 up, such as 8.9 or 12.0, not {value!r}.")
        return f"{found[1]}.{found[2]}"


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings:
    """Each of trtexec's old flags is --tunePrecision for some formats."""

    tune_precision: bool = flag("tunePrecision", _ON, "Also search each region's precision. Needs an explicit ε.")
    fp16: bool = flag("fp16", _ON, "Search fp16, region by region. Needs an explicit ε.")
    bf16: bool = flag("bf16", _ON, "Search bf16 likewise.")
    int8: bool = flag("int8", _ON, "Search int8 likewise.")
    fp8: bool = flag("fp8", _ON, "Search fp8 likewise.")
    int4: bool = flag("int4", _ON, "Search 4-bit weights (w4) likewise.")
    best: bool = flag("best", _ON, "Search every format that the device runs.")
    compute_capability: str | None = flag("computeCapability", Capability(), "The GPU to build for, with none at hand.")

    def __post_init__(self) -> None:
        if self.fp16 or self.bf16 or self.int8 or self.fp8 or self.int4 or self.best:
            object.__setattr__(self, "tune_precision", True)
