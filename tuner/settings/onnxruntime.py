"""The part of the table that ONNX Runtime takes."""

from dataclasses import dataclass
from pathlib import Path

from tuner.settings.flag import flag
from tuner.settings.kinds import Files

_FILES = Files()


@dataclass(frozen=True, kw_only=True)
class OnnxRuntimeSettings:
    """These also reach the runs that give references and calibrate."""

    custom_ops: tuple[Path, ...] = flag("customOps", _FILES, "A custom-operator library for ONNX Runtime.", ())
