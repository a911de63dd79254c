"""The flags that back ends can read: those of any run, of precision, and of each back end."""

from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from routes.searches import SEARCHES
from tuner.backends.trt.flags import TensorRtOptions
from tuner.core.flag import Role, flag
from tuner.core.flag_kinds import Capability, Choice, File, Files, Folder, Joined, Number, Switch

__all__ = ["BACKEND_NAMES", "BackendOptions", "OnnxRuntimeOptions", "PrecisionOptions", "RunOptions", "TensorRtOptions"]

BACKEND_NAMES = ChainMap[str, Any]({"auto": None})
"""`tuner.backends` puts its table of back ends in front."""

_ADJUST, _ONCE = Role.ADJUSTABLE, Role.ONCE
_ON, _FILE, _INDEX = Switch(), File(), Number(whole=True)
_EXPRESSION = Joined("EXPR", "\n")
_SEARCH = Choice(SEARCHES)
_SECONDS = Number("SECONDS", off=True)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What to tune, with which routes and budget, and where the results go."""

    model: Path | None = flag("model", _FILE, "The ONNX model to tune.")
    config: Path | None = flag("config", _FILE, "A YAML file with these flags as its keys. Flags override it.",
                               role=_ONCE)
    recording: Path | None = flag("recording", Folder(), "A program to tune, as `tuner record` has recorded it.")
    workload: str | None = flag("workload", Joined("NAME"), "A bundled workload to tune in place of a model.")
    size: str | None = flag("size", Joined("NAME"),
                            "The size of the workload's data: small, medium (the default) or large.")
    data: Path | None = flag("data", _FILE, "Your own data for the workload.")
    load_engine: Path | None = flag("loadEngine", _FILE, "Check and time this engine, and build nothing.", role=_ONCE)
    backend: str = flag("backend", Choice(BACKEND_NAMES),
                        "What builds the engines. The default, auto, takes TensorRT where it is installed.", "auto")

    tune_build_routes: str | None = flag("tuneBuildRoutes", _EXPRESSION,
                                         "The routes to search, as an expression such as '-a=[on|off] -b=2'.")
    tune_build_route_file: Path | None = flag("tuneBuildRouteFile", _FILE, "Read that expression from a file.",
                                              role=_ONCE)
    tuning_search: str | None = flag("tuningSearch", _SEARCH,
                                     "How routes are chosen. Default: fast with an expression, and adaptive without.")
    set_build_route: str | None = flag("setBuildRoute", Joined("ROUTE"), "Build and check this one route.")
    skip_inference: bool = flag("skipInference", _ON, "Build one route without running it.")
    knob_file: Path | None = flag("knobFile", _FILE, "Use a knob list that --helpBuildRoute saved.")
    dry_run: bool = flag("dryRun", _ON, "List the routes and build nothing.", role=_ONCE)
    seed: int = flag("seed", _INDEX, "Seeds generated inputs and the search. Default: 0.", 0)
    warm_start: Path | None = flag("warmStart", _FILE, "An earlier tuning cache that guides the search.", role=_ONCE)

    max_trials: int | None = flag("maxTrials", Number(whole=True, least=1, off=True),
                                  "Stop once the sweep has this many routes.", role=_ADJUST)
    tuning_time_out: float | None = flag("tuningTimeOut", _SECONDS,
                                         "End this command within this time, with the winner confirmed.", role=_ADJUST)
    trial_time_out: float | None = flag(
        "trialTimeOut", Number("SECONDS", least=0.001, most=float("inf"), off=True),
        "Give up on a route after this long. Default: ten times the default route's trial.", role=_ADJUST)

    tuning_cache_file: Path | None = flag(
        "tuningCacheFile", _FILE, "Where trials are stored. Default: MODEL.tuning.jsonl.", role=_ONCE, writes=True)
    resume: bool = flag("continue", _ON, "Go on with the sweep in the cache, or start it if there is none.", role=_ONCE)
    overwrite: bool = flag("overwrite", _ON, "Start afresh, even over an unfinished cache.", role=_ONCE)
    retry_failed: bool = flag("retryFailed", _ON, "With --continue, try the failed routes again.", role=_ONCE)

    save_engine: Path | None = flag("saveEngine", _FILE, "Write the winning engine here.", role=_ADJUST, writes=True)
    save_all_engines: bool = flag(
        "saveAllEngines", _ON,
        "Also write every trial's engine, as FILE.iterN. These may miss ε.", role=_ADJUST, writes=True)
    save_model: Path | None = flag("saveModel", _FILE, "Write the winner's rewritten ONNX model.",
                                   role=_ADJUST, writes=True)
    save_route: Path | None = flag("saveRoute", _FILE, "Write a route file for `tuner check`.",
                                   role=_ADJUST, writes=True)
    json: bool = flag("json", _ON, "Print one JSON document in place of the summary.", role=_ONCE)
    verbose: bool = flag("verbose", _ON, "Show what the back end prints.", role=_ONCE)
# fmt: on

    @property
    def expression(self) -> str:
        return self.tune_build_routes or self.set_build_route or ""


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions:
    """Each of trtexec's old flags is --tunePrecision for some formats."""

    tune_precision: bool = flag("tunePrecision", _ON, "Also search the precision of each region of the model.")
    fp16: bool = flag("fp16", _ON, "As --tunePrecision, for fp16.")
    bf16: bool = flag("bf16", _ON, "As --tunePrecision, for bf16.")
    int8: bool = flag("int8", _ON, "As --tunePrecision, for the int8 formats.")
    fp8: bool = flag("fp8", _ON, "As --tunePrecision, for fp8.")
    int4: bool = flag("int4", _ON, "As --tunePrecision, for the w4 formats.")
    best: bool = flag("best", _ON, "Search every format that the device runs.")
    compute_capability: str | None = flag("computeCapability", Capability(),
                                          "The GPU to build for, on a machine without one.")

    def __post_init__(self) -> None:
        if self.fp16 or self.bf16 or self.int8 or self.fp8 or self.int4 or self.best:
            object.__setattr__(self, "tune_precision", True)

    @property
    def format_flags(self) -> list[str]:
        """The flags that were given, of those that name formats to search."""
        given = {"fp16": self.fp16, "bf16": self.bf16, "int8": self.int8, "fp8": self.fp8, "int4": self.int4}
        return [f"--{name}" for name, is_given in (given | {"best": self.best}).items() if is_given]


@dataclass(frozen=True, kw_only=True)
class OnnxRuntimeOptions:
    """These also reach the runs that give references and calibrate."""

    custom_ops: tuple[Path, ...] = flag("customOps", Files(), "A custom-operator library for ONNX Runtime.", ())


@dataclass(frozen=True, kw_only=True)
class BackendOptions(RunOptions, PrecisionOptions, TensorRtOptions, OnnxRuntimeOptions):
    """Everything that a back end is given."""
