"""Every setting, once: its flag, kind, default and help. Options, YAML keys and stored forms all come from here."""

from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path

from routes.searches import SEARCHES
from tuner.backends import BACKENDS
from tuner.measure.options import MeasureOptions
from tuner.settings.data import DataSettings
from tuner.settings.flag import Flag, Role, flag
from tuner.settings.kinds import Choice, File, Joined, Number, Switch
from tuner.settings.onnxruntime import OnnxRuntimeSettings
from tuner.settings.precision import PrecisionSettings
from tuner.settings.reporting import ReportingSettings
from tuner.settings.tensorrt import TensorRtSettings
from tuner.settings.timing import TimingSettings

_ADJUST, _ONCE = Role.ADJUSTABLE, Role.ONCE
_ON, _FILE, _INDEX = Switch(), File(), Number(whole=True)
_EXPRESSION = Joined("EXPR", "\n")
_SEARCH = Choice(SEARCHES)
_SECONDS = Number("SECONDS", off=True)
BACKEND_NAMES = ChainMap[str, object](BACKENDS, {"auto": None}).keys()  # type: ignore[arg-type]


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings(
    DataSettings, PrecisionSettings, TimingSettings, ReportingSettings, TensorRtSettings, OnnxRuntimeSettings,
    MeasureOptions,
):
    """Paths are absolute. The layers above see only the parts that they declare."""

    model: Path | None = flag("model", _FILE, "The ONNX model to tune.")
    workload: str | None = flag("workload", Joined("NAME"), "A bundled workload to tune in place of a model.")
    size: str | None = flag("size", Joined("NAME"), "The size of the workload's seeded data.")
    data: Path | None = flag("data", _FILE, "Your own instance for the workload.")
    load_engine: Path | None = flag("loadEngine", _FILE, "Check and time this engine, and build nothing.", role=_ONCE)
    backend: str = flag("backend", Choice(BACKEND_NAMES), "auto takes TensorRT where it is installed.", "auto")

    tune_build_routes: str | None = flag("tuneBuildRoutes", _EXPRESSION, "The routes to search: '-a=[on|off] -b=2'.")
    tune_build_route_file: Path | None = flag("tuneBuildRouteFile", _FILE, "Read that expression from a file.",
                                              role=_ONCE)
    tuning_search: str | None = flag("tuningSearch", _SEARCH, "Default: fast with an expression, else adaptive.")
    set_build_route: str | None = flag("setBuildRoute", Joined("ROUTE"), "Build and check this one route.")
    skip_inference: bool = flag("skipInference", _ON, "Build one route without running it.")
    knob_file: Path | None = flag("knobFile", _FILE, "A saved knob list, in the all_build_routes format.")
    dry_run: bool = flag("dryRun", _ON, "List the routes and build nothing.", role=_ONCE)
    seed: int = flag("seed", _INDEX, "Seeds generated inputs and the search. Default: 0.", 0)
    warm_start: Path | None = flag("warmStart", _FILE, "An earlier tuning cache that guides the search.", role=_ONCE)

    max_trials: int | None = flag("maxTrials", Number(whole=True, least=1, off=True), "Stop at this many routes.",
                                  role=_ADJUST)
    tuning_time_out: float | None = flag("tuningTimeOut", _SECONDS, "Time for this invocation, confirming included.",
                                         role=_ADJUST)
    trial_time_out: float | None = flag("trialTimeOut", Number("SECONDS", least=0.001, most=float("inf"), off=True),
                                        "Time for one route. Default: from the default route's.", role=_ADJUST)

    tuning_cache_file: Path | None = flag("tuningCacheFile", _FILE, "Default: <model>.tuning.jsonl.", role=_ONCE)
    resume: bool = flag("continue", _ON, "Start, resume or reprint the sweep in the cache.", role=_ONCE)
    overwrite: bool = flag("overwrite", _ON, "Start afresh, even over an unfinished cache.", role=_ONCE)
    retry_failed: bool = flag("retryFailed", _ON, "With --continue, try the failed routes again.", role=_ONCE)

    save_engine: Path | None = flag("saveEngine", _FILE, "Write the winning engine here.", role=_ADJUST)
    save_all_engines: bool = flag("saveAllEngines", _ON, "Also write each engine as <engine>.iter<N>.", role=_ADJUST)
    save_model: Path | None = flag("saveModel", _FILE, "Write the winner's rewritten ONNX model.", role=_ADJUST)
    save_route: Path | None = flag("saveRoute", _FILE, "Write a route file for `tuner check`.", role=_ADJUST)
    json: bool = flag("json", _ON, "Print one JSON document in place of the summary.", role=_ONCE)
    verbose: bool = flag("verbose", _ON, "Show what the back end prints.", role=_ONCE)

# fmt: on


FLAGS: dict[str, Flag] = {
    name: Settings.__dataclass_fields__[name].metadata["flag"]
    for part in (
        Settings,
        DataSettings,
        PrecisionSettings,
        TimingSettings,
        ReportingSettings,
        TensorRtSettings,
        OnnxRuntimeSettings,
    )
    for name in part.__annotations__
}
"""By the name of the field."""
