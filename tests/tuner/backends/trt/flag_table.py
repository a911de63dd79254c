"""What `tuner run` does with each flag of trtexec 11.1. As a program, it rewrites that table in the manual."""

import re
from pathlib import Path

from tuner.settings.arguments import is_taken
from tuner.settings.trtexec import NO_EFFECT, explain

PAGE = Path(__file__).parents[4] / "docs" / "tensorrt.md"
TABLE = re.compile(r"(?<=<!-- flag table -->\n).*?(?=<!-- end of flag table -->)", re.DOTALL)

# By the option parser in TensorRT 11.1's samples/common/sampleOptions.cpp.
GROUPS = {
    "Tuning": """helpBuildRoute setBuildRoute tuneBuildRoutes tuneBuildRouteFile tuningSearch tuningTimeOut
        tuningCacheFile continue dryRun saveAllEngines tuningResultFile""",
    "Model and shapes": "onnx profile minShapes optShapes maxShapes shapes useProfile inputIOFormats outputIOFormats",
    "Building": """memPoolSize avgTiming refit stripWeights stripAllWeights versionCompatible vc pluginInstanceNorm pi
        enablePluginOverride excludeLeanRuntime noCompilationCache monitorMemory noTF32 stronglyTyped
        distributiveIndependence skipInference directIO decomposableAttentions markDebug
        markUnfusedTensorsAsDebugTensors sparsity profilingVerbosity saveEngine tacticSources noBuilderCache
        timingCacheFile errorOnTimingCacheMiss builderOptimizationLevel maxTactics runtimePlatform
        hardwareCompatibilityLevel maxAuxStreams preview allowWeightStreaming tilingOptimizationLevel
        l2LimitForTiling""",
    "Loading": """loadEngine asyncFileReader getPlanVersionOnly tempdir tempfileControls useRuntime leanDLLPath device
        plugins staticPlugins dynamicPlugins setPluginsToSerialize ignoreParsedPluginLibs refitFromOnnx""",
    "Running": """streams infStreams iterations duration warmUp sleepTime idleTime exposeDMA noDataTransfers
        includeDataTransfers useManagedMemory useSpinWait noSpinWait threads useCudaGraph noCudaGraph separateProfileRun
        timeDeserialize timeRefit persistentCacheRatio allocationStrategy weightStreamingBudget saveDebugTensors
        saveAllDebugTensors""",
    "Accuracy": "loadInputs loadRefOutputs refPair accuracyAlgorithm accuracyThreshold atol rtol",
    "Reporting": """help verbose avgRuns percentile dumpRefit dumpOutput dumpRawBindingsToFile dumpProfile dumpLayerInfo
        dumpOptimizationProfile exportTimes exportOutput exportProfile exportLayerInfo""",
    "DLA and safety": """useDLACore allowGPUFallback buildDLAStandalone layerDeviceTypes adjustForDLA
        reportCapabilityDLA uint8AsymmetricQuantizationDLA safe consistency safetyPlugins dumpKernelText
        remoteAutoTuningConfig cpuOnly""",
}
NAMES = " ".join(GROUPS.values()).split()


def is_acted_on(name):
    return name == "help" or is_taken(name)


def refused():
    return [name for name in NAMES if not is_acted_on(name) and name not in NO_EFFECT]


def table():
    def listed(names):
        return " ".join(f"`--{name}`" for name in names)

    ignored = [name for name in NAMES if name in NO_EFFECT]
    reasons = {}
    for name in refused():
        reasons.setdefault(explain(name).removeprefix(f"--{name} "), []).append(name)
    acted_on = {group: list(filter(is_acted_on, names.split())) for group, names in GROUPS.items()}
    rows = [
        f"Of trtexec 11.1's {len(NAMES)} flags, `tuner run` acts on {sum(map(len, acted_on.values()))}, accepts "
        f"{len(ignored)} with a note, and refuses {len(refused())}.",
        "\n| Acted on | Flags |\n|---|---|",
        *(f"| {group} | {listed(names)} |" for group, names in acted_on.items() if names),
        "\n| Accepted with a note | Why it does nothing |\n|---|---|",
        *(f"| {listed([name])} | {NO_EFFECT[name].partition(': ')[2]} |" for name in ignored),
        "\n| Refused | Why |\n|---|---|",
        *(f"| {listed(names)} | It {reason} |" for reason, names in reasons.items()),
    ]
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
