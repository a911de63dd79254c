"""Every setting, once: its flag, kind, default and help. Options, YAML keys and stored forms all come from here."""

from dataclasses import dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any

from routes.searches import SEARCHES
from tuner.settings import compound as parts
from tuner.settings.kinds import Choice, Devices, File, Files, Joined, Kind, Number, Switch


class Role(Enum):
    SWEEP = "says what is measured, so it cannot change when a sweep is continued"
    ADJUSTABLE = "is stored, and may change when a sweep is continued"
    ONCE = "applies to one invocation, and is not stored"


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Kind
    help: str
    role: Role
    needs_tensorrt: bool


def _flag(name: str, kind: Kind, help: str, default: Any = None, role: Role = Role.SWEEP, trt: bool = False) -> Any:
    default = False if isinstance(kind, Switch) else default
    return field(default=default, metadata={"flag": Flag(name, kind, help, role, trt)})


_ADJUST, _ONCE = Role.ADJUSTABLE, Role.ONCE
_ON, _FILE, _SHAPES, _INDEX = Switch(), File(), parts.ShapeText(), Number(whole=True)
_EXPRESSION = Joined("EXPR", "\n")
_SEARCH = Choice(SEARCHES)
_SECONDS = Number("SECONDS", off=True)
BACKEND_NAMES = ["auto", "tensorrt", "tensorrt-rtx", "onnxruntime"]


# fmt: off
@dataclass(frozen=True)
class Settings:
    """Paths are absolute."""

    model: Path | None = _flag("model", _FILE, "The ONNX model to tune.")
    workload: str | None = _flag("workload", Joined("NAME"), "A bundled workload to tune in place of a model.")
    size: str | None = _flag("size", Joined("NAME"), "The size of the workload's seeded data.")
    data: Path | None = _flag("data", _FILE, "Your own instance for the workload.")
    backend: str = _flag("backend", Choice(BACKEND_NAMES), "auto takes TensorRT where it is installed.", "auto")

    tune_build_routes: str | None = _flag("tuneBuildRoutes", _EXPRESSION, "The routes to search: '-a=[on|off] -b=2'.")
    tune_build_route_file: Path | None = _flag("tuneBuildRouteFile", _FILE, "Read that expression from a file.")
    tuning_search: str | None = _flag("tuningSearch", _SEARCH, "Default: fast with an expression, else adaptive.")
    tune_precision: bool = _flag("tunePrecision", _ON, "Also search each region's precision. Needs an explicit ε.")
    set_build_route: str | None = _flag("setBuildRoute", Joined("ROUTE"), "Build and check this one route.")
    skip_inference: bool = _flag("skipInference", _ON, "Build one route without running it.")
    knob_file: Path | None = _flag("knobFile", _FILE, "A saved knob list, in the all_build_routes format.")
    dry_run: bool = _flag("dryRun", _ON, "List the routes and build nothing.", role=_ONCE)
    seed: int = _flag("seed", _INDEX, "Seeds generated inputs and the search. Default: 0.", 0)
    warm_start: Path | None = _flag("warmStart", _FILE, "An earlier tuning cache that guides the search.", role=_ONCE)

    max_trials: int | None = _flag("maxTrials", Number(whole=True, least=1, off=True), "Stop at this many routes.",
                                   role=_ADJUST)
    tuning_time_out: float | None = _flag("tuningTimeOut", _SECONDS, "Time for this invocation, confirming included.",
                                          role=_ADJUST)
    trial_time_out: float | None = _flag("trialTimeOut", Number("SECONDS", least=0.001, most=float("inf"), off=True),
                                         "Time for one route. Default: from the default route's.", role=_ADJUST)

    tuning_cache_file: Path | None = _flag("tuningCacheFile", _FILE, "Default: <model>.tuning.jsonl.", role=_ONCE)
    resume: bool = _flag("continue", _ON, "Start, resume or reprint the sweep in the cache.", role=_ONCE)
    overwrite: bool = _flag("overwrite", _ON, "Start afresh, even over an unfinished cache.", role=_ONCE)
    retry_failed: bool = _flag("retryFailed", _ON, "With --continue, try the failed routes again.", role=_ONCE)

    save_engine: Path | None = _flag("saveEngine", _FILE, "Write the winning engine here.", role=_ADJUST)
    save_all_engines: bool = _flag("saveAllEngines", _ON, "Also write each engine as <engine>.iter<N>.", role=_ADJUST)
    save_model: Path | None = _flag("saveModel", _FILE, "Write the winner's rewritten ONNX model.", role=_ADJUST)
    save_route: Path | None = _flag("saveRoute", _FILE, "Write a route file for `tuner check`.", role=_ADJUST)
    json: bool = _flag("json", _ON, "Print one JSON document in place of the summary.", role=_ONCE)
    verbose: bool = _flag("verbose", _ON, "Show what the back end prints.", role=_ONCE)

    shapes: str | None = _flag("shapes", _SHAPES, "The input shapes to time.")
    min_shapes: str | None = _flag("minShapes", _SHAPES, "The smallest shapes that the engine must take.")
    opt_shapes: str | None = _flag("optShapes", _SHAPES, "The shapes to optimise for.")
    max_shapes: str | None = _flag("maxShapes", _SHAPES, "The largest shapes that the engine must take.")
    load_inputs: tuple[tuple[parts.TensorFile, ...], ...] = _flag(
        "loadInputs", parts.SampleFiles(), "One sample, or a folder of them. Repeatable.", ())
    load_ref_outputs: tuple[tuple[parts.TensorFile, ...], ...] = _flag(
        "loadRefOutputs", parts.SampleFiles(), "The expected outputs of the n-th sample. Repeatable.", ())

    accuracy_algorithm: str | None = _flag("accuracyAlgorithm", parts.ALGORITHM, "The loss. Default with an ε: l0.",
                                           role=_ADJUST)
    accuracy_threshold: float | None = _flag("accuracyThreshold", parts.EPSILON,
                                             "ε: a route passes when loss ≤ ε. Default: as good as the default route.",
                                             role=_ADJUST)
    atol: float | None = _flag("atol", Number("X"), "l0's absolute tolerance. Default: 1e-5.")
    rtol: float | None = _flag("rtol", Number("X"), "l0's relative tolerance. Default: 1e-5.")
    accuracy_function: parts.FunctionName | None = _flag("accuracyFunction", parts.Function(),
                                                         "Your own loss over all outputs.")
    outputs: tuple[parts.OutputRule, ...] = _flag("outputs", parts.OutputRules(), "Accuracy settings per output.", ())

    warm_up: float = _flag("warmUp", Number("MS"), "Run each engine this long before timing. Default: 200.", 200.0)
    duration: float = _flag("duration", Number("SECONDS"), "Time a contender for at least this long. Default: 1.", 1.0)
    iterations: int = _flag("iterations", Number(whole=True, least=1, most=1e6),
                            "Time a contender in at least this many pairs. Default: 20.", 20)

    devices: tuple[int, ...] = _flag("devices", Devices(), "Start one local worker on each of these GPUs.", (), _ONCE)
    scheduler: str | None = _flag("scheduler", Joined("ADDRESS"), "Use this Dask scheduler's workers.", role=_ONCE)

    device: int | None = _flag("device", _INDEX, "The GPU to use. Default: 0.", role=_ADJUST, trt=True)
    profiles: tuple[parts.ProfileText, ...] = _flag("profile", parts.Profiles(),
                                                    "The shape flags that follow describe profile N.", (), trt=True)
    use_profile: int = _flag("useProfile", _INDEX, "The profile to time. Default: 0.", 0, trt=True)
    mem_pool_size: str | None = _flag("memPoolSize", Joined("POOL:SIZE,...", ",", repeatable=True),
                                      "Memory limits, such as workspace:512.", trt=True)
    builder_optimization_level: int | None = _flag("builderOptimizationLevel", Number(whole=True, most=5, off=True),
                                                   "From 0 to 5.", trt=True)
    no_tf32: bool = _flag("noTF32", _ON, "Turn TF32 off.", trt=True)
    max_aux_streams: int | None = _flag("maxAuxStreams", Number(whole=True, most=1024, off=True),
                                        "The most auxiliary streams.", trt=True)
    sparsity: str | None = _flag("sparsity", Choice(("disable", "enable", "force")), "Use sparse tactics.", trt=True)
    timing_cache_file: Path | None = _flag("timingCacheFile", _FILE, "One timing cache for all routes.", trt=True)
    tactic_sources: str | None = _flag("tacticSources", Joined("+A,-B", ","), "Add or drop tactic sources.", trt=True)
    hardware_compatibility_level: str | None = _flag(
        "hardwareCompatibilityLevel", Choice(("none", "ampere+", "sameComputeCapability")),
        "Which other GPUs the engine must run on.", trt=True)
    version_compatible: bool = _flag("versionCompatible", _ON, "Let later TensorRT versions load it.", trt=True)
    refit: bool = _flag("refit", _ON, "Make the engine refittable.", trt=True)
    static_plugins: tuple[Path, ...] = _flag("staticPlugins", Files(), "A plugin library to open.", (), trt=True)
    dynamic_plugins: tuple[Path, ...] = _flag("dynamicPlugins", Files(), "A plugin library to register.", (), trt=True)
    plugins_to_serialize: tuple[Path, ...] = _flag("setPluginsToSerialize", Files(),
                                                   "A plugin library to store in the engine.", (), trt=True)
    no_cuda_graph: bool = _flag("noCudaGraph", _ON, "Time plain enqueues, not a CUDA graph.", trt=True)
    no_spin_wait: bool = _flag("noSpinWait", _ON, "Sleep while waiting for the GPU.", trt=True)
    include_data_transfers: bool = _flag("includeDataTransfers", _ON, "Time host-device copies too.", trt=True)
# fmt: on

    @property
    def all_profiles(self) -> tuple[parts.ProfileText, ...]:
        """At least one profile, whose bounds may all be missing."""
        return self.profiles or (parts.ProfileText(self.min_shapes, self.opt_shapes, self.max_shapes),)


FLAGS: dict[str, Flag] = {setting.name: setting.metadata["flag"] for setting in fields(Settings)}
"""By the name of the field."""
