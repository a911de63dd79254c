"""The part of the table that says which precisions to search."""

from dataclasses import dataclass

from tuner.settings.flag import flag
from tuner.settings.kinds import Switch

_ON = Switch()


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings:
    """Formats and calibration."""

    tune_precision: bool = flag("tunePrecision", _ON, "Also search each region's precision. Needs an explicit ε.")
