"""All the flags together. Options, YAML keys and stored forms come from here.

A flag is declared once, in the options of the first layer that reads it.
"""

import inspect
from dataclasses import dataclass

from tuner.backends.options import OnnxRuntimeOptions, PrecisionOptions, RunOptions, TensorRtOptions
from tuner.core.flag import Flag
from tuner.data.options import DataOptions
from tuner.measure.options import MeasureOptions
from tuner.settings.reporting import ReportingSettings


@dataclass(frozen=True, kw_only=True)
class Settings(MeasureOptions, ReportingSettings):
    """Everything that the user asked for. Paths are absolute."""


def flags_of(part: type) -> dict[str, Flag]:
    """The flags that a class declares itself, by the name of the field."""
    fields = Settings.__dataclass_fields__
    return {name: fields[name].metadata["flag"] for name in inspect.get_annotations(part)}


TENSORRT_FLAGS = flags_of(TensorRtOptions)
FLAGS = {
    **flags_of(RunOptions),
    **flags_of(DataOptions),
    **flags_of(PrecisionOptions),
    **flags_of(MeasureOptions),
    **flags_of(ReportingSettings),
    **TENSORRT_FLAGS,
    **flags_of(OnnxRuntimeOptions),
}
"""In the order of `--help`."""
