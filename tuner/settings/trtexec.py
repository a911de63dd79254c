"""The flags of trtexec 11.3 and earlier that `tuner run` does not act on, and what to tell their users."""

NO_EFFECT = {
    "stronglyTyped": "--stronglyTyped does nothing: TensorRT 11 networks are always strongly typed.",
    "useCudaGraph": "--useCudaGraph does nothing: CUDA graphs are on unless you pass --noCudaGraph.",
    "useSpinWait": "--useSpinWait does nothing: spin-wait is on unless you pass --noSpinWait.",
    "noDataTransfers": "--noDataTransfers does nothing: transfers are off unless you pass --includeDataTransfers.",
    "separateProfileRun": "--separateProfileRun does nothing: no profiler runs while engines are timed.",
}
"""Flags that TensorRT 11 accepts and ignores, each with the note to show."""

_REMOVED = "was removed in TensorRT 11, where precision comes from the ONNX file."
_UNSUPPORTED = "is a trtexec flag that the tuner does not support."
_REBUILD = "Tune without it, then pass it to trtexec with the winner's --setBuildRoute, and check that engine."

REFUSED = {
    "fp16 int8 best": (
        f"{_REMOVED} Search it by region with --tunePrecision and an ε, or with the -precision: knobs that "
        "`tuner knobs --model FILE` lists."
    ),
    "bf16 fp8 int4": (
        f"{_REMOVED} Cast or quantise the model first, with NVIDIA ModelOpt for example. The -precision: knobs "
        "offer fp16 and int8."
    ),
    "precisionConstraints layerPrecisions layerOutputTypes": (
        f"{_REMOVED} Set a region's precision with the -precision: knobs that `tuner knobs --model FILE` lists."
    ),
    "calib calibProfile minShapesCalib optShapesCalib maxShapesCalib": (
        f"{_REMOVED} The int8 value of a -precision: knob is calibrated on your --loadInputs samples."
    ),
    "restricted": "was removed in TensorRT 11. Leave it out.",
    "weightless stripWeights stripAllWeights": (
        f"asks for an engine with no weights, whose outputs cannot be checked. {_REBUILD}"
    ),
    "workspace": "was removed from trtexec. Use --memPoolSize=workspace:512, in MiB.",
    "buildOnly": "was removed from trtexec. Use --skipInference.",
    "batch maxBatch explicitBatch": "was removed from trtexec. Give the batch size in --shapes, such as x:8x3x224x224.",
    "heuristic": "was removed from trtexec. Use --builderOptimizationLevel=2.",
    "deploy uff uffInput uffNHWC output": "was removed from trtexec with Caffe and UFF models. Use --onnx=FILE.",
    "maxTactics": f"{_UNSUPPORTED} Use the knob -builder:max_tactics in the route.",
    "tilingOptimizationLevel": f"{_UNSUPPORTED} Use the knob -builder:tiling_optimization_level in the route.",
    "avgTiming minTiming": f"{_UNSUPPORTED} Use the knob -builder:avg_timing in the route.",
    "noBuilderCache noCompilationCache errorOnTimingCacheMiss": (
        f"{_UNSUPPORTED} Leave it out: routes share no timing cache unless you pass --timingCacheFile."
    ),
    "loadEngine asyncFileReader getPlanVersionOnly refitFromOnnx useRuntime leanDLLPath timeDeserialize timeRefit": (
        f"{_UNSUPPORTED} The tuner builds its engines from --onnx; use trtexec for an engine that you already have."
    ),
    (
        "avgRuns percentile dumpRefit dumpOutput dumpRawBindingsToFile dumpProfile dumpLayerInfo "
        "dumpOptimizationProfile exportTimes exportOutput exportProfile exportLayerInfo"
    ): f"{_UNSUPPORTED} Use --json or `tuner report`, or pass it to trtexec with --loadEngine and the saved engine.",
    (
        "sleepTime idleTime infStreams streams exposeDMA useManagedMemory threads persistentCacheRatio "
        "allocationStrategy weightStreamingBudget"
    ): f"{_UNSUPPORTED} Engines are timed on one stream; pass it to trtexec with --loadEngine and the saved engine.",
    (
        "useDLACore allowGPUFallback buildDLAStandalone layerDeviceTypes adjustForDLA reportCapabilityDLA "
        "uint8AsymmetricQuantizationDLA dlaWorkspaceAllocationStrategy safe consistency reference safetyPlugins "
        "dumpCheckerBlob loadCheckerBlob dumpKernelText remoteConfig remoteAutoTuningConfig cpuOnly"
    ): f"{_UNSUPPORTED} The tuner builds standard engines for the local GPU; use trtexec for DLA and safety engines.",
    (
        "inputIOFormats outputIOFormats directIO profilingVerbosity nvtxMode pluginInstanceNorm pi "
        "enablePluginOverride excludeLeanRuntime ignoreParsedPluginLibs monitorMemory decomposableAttentions preview "
        "runtimePlatform tempdir tempfileControls allowWeightStreaming l2LimitForTiling markDebug "
        "markUnfusedTensorsAsDebugTensors saveDebugTensors saveAllDebugTensors"
    ): f"{_UNSUPPORTED} {_REBUILD}",
    "tuningResultFile": "is internal to trtexec's tuner. Use --json or --tuningCacheFile.",
}
"""The rest of a sentence that starts with the flag, by space-separated flag names."""


def explain(name: str) -> str | None:
    """Why a trtexec flag is refused and what to do instead, or None where `name` is not one of those flags."""
    return next((f"--{name} {reason}" for names, reason in REFUSED.items() if name in names.split()), None)
