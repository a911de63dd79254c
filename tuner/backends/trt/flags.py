"""The flags that only the TensorRT back ends take."""

from dataclasses import dataclass
from pathlib import Path

from tuner.core.flag import Role, flag
from tuner.core.flag_kinds import Choice, File, Files, Joined, Number, Switch
from tuner.core.shape_flags import Profiles, ProfileText

_ON, _FILE, _INDEX = Switch(), File(), Number(whole=True)
_FOLDER = File()
_FOLDER.metavar = "DIR"
_FORMATS, _NAMES = Joined("FORMAT,...", ","), Joined("NAME,...", ",", repeatable=True)
_VERBOSITY = Choice(("layer_names_only", "detailed", "none"), {"default": "layer_names_only", "verbose": "detailed"})
_MAX_INT = (1 << 31) - 1


# fmt: off
@dataclass(frozen=True, kw_only=True)
class TensorRtOptions:
    """Giving any of these asks for TensorRT."""

    device: int | None = flag("device", _INDEX, "The GPU to use. Default: 0.", role=Role.ADJUSTABLE)
    profiles: tuple[ProfileText, ...] = flag("profile", Profiles(),
                                                   "The shape flags that follow describe profile N.", ())
    use_profile: int = flag("useProfile", _INDEX, "The profile to time. Default: 0.", 0)
    mem_pool_size: str | None = flag(
        "memPoolSize", Joined("POOL:SIZE,...", ",", repeatable=True),
        "Limit the workspace or tacticSharedMem pool, as in workspace:512 (MiB) or workspace:2G.")
    builder_optimization_level: int | None = flag("builderOptimizationLevel", Number(whole=True, most=5, off=True),
                                                  "The builder's effort, from 0 to 5. Default: 3.")
    no_tf32: bool = flag("noTF32", _ON, "Turn TF32 off.")
    max_aux_streams: int | None = flag("maxAuxStreams", Number(whole=True, most=1024, off=True),
                                       "The most auxiliary streams.")
    sparsity: str | None = flag("sparsity", Choice(("disable", "enable", "force")),
                                "Consider sparse kernels. force is refused, since it changes the weights.")
    timing_cache_file: Path | None = flag("timingCacheFile", _FILE, "One timing cache for all routes.", writes=True)
    tactic_sources: str | None = flag("tacticSources", Joined("+A,-B", ","), "Add or drop tactic sources.")
    hardware_compatibility_level: str | None = flag(
        "hardwareCompatibilityLevel", Choice(("none", "ampere+", "sameComputeCapability")),
        "Which other GPUs the engine must run on.")
    version_compatible: bool = flag("versionCompatible", _ON, "Let later TensorRT versions load the engine.")
    refit: bool = flag("refit", _ON, "Make the engine refittable.")
    static_plugins: tuple[Path, ...] = flag("staticPlugins", Files(), "A plugin library to open.", ())
    dynamic_plugins: tuple[Path, ...] = flag("dynamicPlugins", Files(), "A plugin library to register.", ())
    plugins_to_serialize: tuple[Path, ...] = flag("setPluginsToSerialize", Files(),
                                                  "A plugin library to store in the engine.", ())
    no_cuda_graph: bool = flag("noCudaGraph", _ON, "Time plain enqueues, not a CUDA graph.")
    no_spin_wait: bool = flag("noSpinWait", _ON, "Sleep while waiting for the GPU.")
    include_data_transfers: bool = flag("includeDataTransfers", _ON, "Time host-device copies too.")

    avg_timing: int | None = flag("avgTiming", Number(whole=True, least=1, most=_MAX_INT),
                                  "Timings averaged to choose a kernel. Default: 8.")
    max_tactics: int | None = flag("maxTactics", Number(whole=True, most=_MAX_INT, off=True),
                                   "The most kernels to time for a layer.")
    tiling_optimization_level: int | None = flag("tilingOptimizationLevel", Number(whole=True, most=3),
                                                 "The effort on tiling, from 0 to 3.")
    l2_limit_for_tiling: int | None = flag("l2LimitForTiling", Number("BYTES", whole=True, off=True),
                                           "The L2 cache that tiling may count on.")
    profiling_verbosity: str | None = flag("profilingVerbosity", _VERBOSITY,
                                           "What the engine says of its layers. Default: detailed.")
    no_builder_cache: bool = flag("noBuilderCache", _ON, "Use no timing cache, within a build or between routes.")
    no_compilation_cache: bool = flag("noCompilationCache", _ON, "Keep no compiled kernels in the timing cache.")
    error_on_timing_cache_miss: bool = flag("errorOnTimingCacheMiss", _ON,
                                            "Fail a build that needs a timing that the cache lacks.")
    input_io_formats: str | None = flag("inputIOFormats", _FORMATS, "The inputs' memory formats, such as hwc8.")
    output_io_formats: str | None = flag("outputIOFormats", _FORMATS, "The outputs' memory formats.")
    direct_io: bool = flag("directIO", _ON, "Allow no reformatting at the inputs and outputs.")
    preview: str | None = flag("preview", Joined("+A,-B", ","),
                               "Turn runtimeActivationResize or aliasedPluginIO1003 on or off.")
    runtime_platform: str | None = flag("runtimePlatform", Choice(("SameAsBuild", "WindowsAMD64")),
                                        "The system that the engine will run on.")
    exclude_lean_runtime: bool = flag("excludeLeanRuntime", _ON, "Store no runtime in a version-compatible engine.")
    ignore_parsed_plugin_libs: bool = flag("ignoreParsedPluginLibs", _ON,
                                           "Store none of the parser's plugins in a version-compatible engine.")
    strip_weights: bool = flag("stripWeights", _ON, "Leave the weights out of the engine.")
    strip_all_weights: bool = flag("stripAllWeights", _ON, "The same as --stripWeights with --refit.")
    allow_weight_streaming: bool = flag("allowWeightStreaming", _ON, "Let the engine keep weights on the host.")
    plugin_instance_norm: bool = flag("pluginInstanceNorm", _ON, "Use the plugin for InstanceNormalization.")
    enable_plugin_override: bool = flag("enablePluginOverride", _ON, "Let a plugin replace a standard operator.")
    decomposable_attentions: str | None = flag("decomposableAttentions", _NAMES,
                                               "The Attention nodes that may run unfused. * is a wildcard.")
    distributive_independence: bool = flag("distributiveIndependence", _ON,
                                           "Give equal rows of a batch equal results.")
    monitor_memory: bool = flag("monitorMemory", _ON, "Log the builder's use of memory, which --verbose shows.")
    mark_debug: str | None = flag("markDebug", _NAMES, "Tensors to mark as debug tensors.")
    mark_unfused_tensors_as_debug_tensors: bool = flag("markUnfusedTensorsAsDebugTensors", _ON,
                                                       "Mark every unfused tensor for debugging.")

    lean_dll_path: Path | None = flag("leanDLLPath", _FILE, "The lean runtime library to load engines with.")
    tempdir: Path | None = flag("tempdir", _FOLDER, "Where the runtime puts the code that an engine holds.")
    tempfile_controls: str | None = flag("tempfileControls", Joined("KIND:allow|deny,...", ","),
                                         "Allow or deny that code in_memory or in temporary files.")
    weight_streaming_budget: str | None = flag(
        "weightStreamingBudget", Joined("SIZE|N%|-1|-2"),
        "How much of the weights to keep on the GPU. -1 is automatic. Default: -2, all.")
    allocation_strategy: str | None = flag("allocationStrategy", Choice(("static", "profile", "runtime")),
                                           "When a context gets its memory. Default: static.")
    persistent_cache_ratio: float | None = flag("persistentCacheRatio", Number("SHARE", most=1),
                                                "The share of the persisting L2 cache for activations.")
    use_managed_memory: bool = flag("useManagedMemory", _ON, "Keep inputs and outputs in managed memory.")
# fmt: on

    @property
    def strips_weights(self) -> bool:
        return self.strip_weights or self.strip_all_weights
