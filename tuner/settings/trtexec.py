"""The flags of trtexec 11.3 and earlier that `tuner run` does not act on, and what to tell their users."""

SHORT_NAMES = {"pi": "pluginInstanceNorm"}

NO_EFFECT = {
    "stronglyTyped": "--stronglyTyped does nothing: TensorRT 11 networks are always strongly typed.",
    "useCudaGraph": "--useCudaGraph does nothing: CUDA graphs are on unless you pass --noCudaGraph.",
    "useSpinWait": "--useSpinWait does nothing: spin-wait is on unless you pass --noSpinWait.",
    "noDataTransfers": "--noDataTransfers does nothing: transfers are off unless you pass --includeDataTransfers.",
    "separateProfileRun": "--separateProfileRun does nothing: no profiler runs while engines are timed.",
    "exposeDMA": "--exposeDMA does nothing: a stream's transfers never overlap its runs.",
    "asyncFileReader": "--asyncFileReader does nothing: a plan is read whole, and gives the same engine.",
}
"""Flags that are accepted and change nothing, each with the note to show."""

_REMOVED = "was removed in TensorRT 11, where precision comes from the ONNX file."
_ON_THE_ENGINE = "Pass it to trtexec with --loadEngine and the saved engine."

REFUSED = {
    (
        "useDLACore allowGPUFallback buildDLAStandalone layerDeviceTypes adjustForDLA reportCapabilityDLA "
        "uint8AsymmetricQuantizationDLA dlaWorkspaceAllocationStrategy"
    ): "is for the DLA, and build routes steer the GPU's compiler. Use trtexec.",
    (
        "safe consistency reference safetyPlugins dumpCheckerBlob loadCheckerBlob dumpKernelText remoteConfig "
        "remoteAutoTuningConfig cpuOnly"
    ): "is for safety engines, which the standard runtime cannot run or check. Use trtexec.",
    "useRuntime": (
        "chooses the lean or dispatch runtime, neither of which can build. --leanDLLPath loads engines with a lean one."
    ),
    "getPlanVersionOnly": f"reads a header for which TensorRT's Python API has no call. {_ON_THE_ENGINE}",
    "sleepTime idleTime": (
        f"lets the GPU idle, and the tuner compares two engines by running them back to back. {_ON_THE_ENGINE}"
    ),
    "threads": f"drives each stream from its own thread, which in Python would time the interpreter. {_ON_THE_ENGINE}",
    "refitFromOnnx": (
        "would time other weights than the references were made with. A stripped engine is refitted from --onnx."
    ),
    "timeRefit dumpRefit": f"is about refitting one engine, which a route does not change. {_ON_THE_ENGINE}",
    "saveDebugTensors saveAllDebugTensors": (
        f"writes tensors on every run, which would spoil the timings. Tune with --markDebug. {_ON_THE_ENGINE}"
    ),
    "tuningResultFile": "is internal to trtexec's tuner. Use --json or --tuningCacheFile.",
    "precisionConstraints layerPrecisions layerOutputTypes": (
        f"{_REMOVED} Set a region's precision with the -precision: knobs that `tuner knobs --model FILE` lists."
    ),
    "calib calibProfile minShapesCalib optShapesCalib maxShapesCalib": (
        f"{_REMOVED} The int8 value of a -precision: knob is calibrated on your --loadInputs samples."
    ),
    "restricted": "was removed in TensorRT 11. Leave it out.",
    "weightless": "was removed in TensorRT 11. Use --stripWeights.",
    "minTiming": "was removed from trtexec. Use --avgTiming.",
    "nvtxMode": "was removed from trtexec. Use --profilingVerbosity.",
    "workspace": "was removed from trtexec. Use --memPoolSize=workspace:512, in MiB.",
    "buildOnly": "was removed from trtexec. Use --skipInference.",
    "batch maxBatch explicitBatch": "was removed from trtexec. Give the batch size in --shapes, such as x:8x3x224x224.",
    "heuristic": "was removed from trtexec. Use --builderOptimizationLevel=2.",
    "deploy uff uffInput uffNHWC output": "was removed from trtexec with Caffe and UFF models. Use --onnx=FILE.",
}
"""The rest of a sentence that starts with the flag, by space-separated flag names."""


def explain(name: str) -> str | None:
    """Why a trtexec flag is refused and what to do instead, or None where `name` is not one of those flags."""
    return next((f"--{name} {reason}" for names, reason in REFUSED.items() if name in names.split()), None)
