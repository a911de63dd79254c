"""The part of the table that only the TensorRT back ends take."""

from dataclasses import dataclass
from pathlib import Path

from tuner.data.options import ProfileText
from tuner.settings.compound import Profiles
from tuner.settings.flag import Role, flag
from tuner.settings.kinds import Choice, File, Files, Joined, Number, Switch

_ON, _FILE, _INDEX = Switch(), File(), Number(whole=True)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class TensorRtSettings:
    """Giving any of these asks for TensorRT."""

    device: int | None = flag("device", _INDEX, "The GPU to use. Default: 0.", role=Role.ADJUSTABLE)
    profiles: tuple[ProfileText, ...] = flag("profile", Profiles(),
                                                   "The shape flags that follow describe profile N.", ())
    use_profile: int = flag("useProfile", _INDEX, "The profile to time. Default: 0.", 0)
    mem_pool_size: str | None = flag("memPoolSize", Joined("POOL:SIZE,...", ",", repeatable=True),
                                     "Memory limits, such as workspace:512.")
    builder_optimization_level: int | None = flag("builderOptimizationLevel", Number(whole=True, most=5, off=True),
                                                  "From 0 to 5.")
    no_tf32: bool = flag("noTF32", _ON, "Turn TF32 off.")
    max_aux_streams: int | None = flag("maxAuxStreams", Number(whole=True, most=1024, off=True),
                                       "The most auxiliary streams.")
    sparsity: str | None = flag("sparsity", Choice(("disable", "enable", "force")), "Use sparse tactics.")
    timing_cache_file: Path | None = flag("timingCacheFile", _FILE, "One timing cache for all routes.")
    tactic_sources: str | None = flag("tacticSources", Joined("+A,-B", ","), "Add or drop tactic sources.")
    hardware_compatibility_level: str | None = flag(
        "hardwareCompatibilityLevel", Choice(("none", "ampere+", "sameComputeCapability")),
        "Which other GPUs the engine must run on.")
    version_compatible: bool = flag("versionCompatible", _ON, "Let later TensorRT versions load it.")
    refit: bool = flag("refit", _ON, "Make the engine refittable.")
    static_plugins: tuple[Path, ...] = flag("staticPlugins", Files(), "A plugin library to open.", ())
    dynamic_plugins: tuple[Path, ...] = flag("dynamicPlugins", Files(), "A plugin library to register.", ())
    plugins_to_serialize: tuple[Path, ...] = flag("setPluginsToSerialize", Files(),
                                                  "A plugin library to store in the engine.", ())
    no_cuda_graph: bool = flag("noCudaGraph", _ON, "Time plain enqueues, not a CUDA graph.")
    no_spin_wait: bool = flag("noSpinWait", _ON, "Sleep while waiting for the GPU.")
    include_data_transfers: bool = flag("includeDataTransfers", _ON, "Time host-device copies too.")
# fmt: on
