"""What back ends read of the settings."""

from dataclasses import dataclass
from pathlib import Path

from tuner.backends.precision import PrecisionOptions
from tuner.backends.trt.flags import TensorRtOptions


@dataclass(frozen=True, kw_only=True)
class BackendOptions(TensorRtOptions, PrecisionOptions):
    """The options of every back end, and what decides which one is meant."""

    backend: str
    tune_build_routes: str | None
    set_build_route: str | None
    knob_file: Path | None
    custom_ops: tuple[Path, ...]
    save_engine: Path | None
    skip_inference: bool
    dry_run: bool
    verbose: bool

    @property
    def expression(self) -> str:
        return self.tune_build_routes or self.set_build_route or ""
