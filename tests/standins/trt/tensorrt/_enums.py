import enum


class _Enum(enum.Enum):
    """Like pybind11's: it converts to an int and is not one."""

    def __int__(self):
        return self.value


def _enum(name, **members):
    return _Enum(name, members)


BuilderFlag = _enum(
    "BuilderFlag",
    REFIT=4, DISABLE_TIMING_CACHE=5, TF32=6, SPARSE_WEIGHTS=7, DIRECT_IO=11, VERSION_COMPATIBLE=12,
    EXCLUDE_LEAN_RUNTIME=13, ERROR_ON_TIMING_CACHE_MISS=15, DISABLE_COMPILATION_CACHE=17, STRIP_PLAN=18,
    WEIGHT_STREAMING=20, MONITOR_MEMORY=24, DISTRIBUTIVE_INDEPENDENCE=27,
)  # fmt: skip
DataType = _enum("DataType", FLOAT=0, HALF=1, INT8=2, INT32=3, BOOL=4, UINT8=5, BF16=7, INT64=8, INT4=9, FP4=10)
DeviceType = _enum("DeviceType", GPU=0, DLA=1)
DynamicShapesKernelSpecializationStrategy = _enum("DynamicShapesKernelSpecializationStrategy", LAZY=0, EAGER=1)
EngineStat = _enum("EngineStat", STRIPPED_WEIGHTS_SIZE=1)
ExecutionContextAllocationStrategy = _enum(
    "ExecutionContextAllocationStrategy", STATIC=0, ON_PROFILE_CHANGE=1, USER_MANAGED=2
)
HardwareCompatibilityLevel = _enum("HardwareCompatibilityLevel", NONE=0, AMPERE_PLUS=1, SAME_COMPUTE_CAPABILITY=2)
LayerInformationFormat = _enum("LayerInformationFormat", ONELINE=0, JSON=1)
LayerType = _enum("LayerType", SHUFFLE=13, ATTENTION_INPUT=51)
MemoryPoolType = _enum("MemoryPoolType", WORKSPACE=0, TACTIC_SHARED_MEMORY=5)
NetworkDefinitionCreationFlag = _enum("NetworkDefinitionCreationFlag", STRONGLY_TYPED=0)
OnnxParserFlag = _enum("OnnxParserFlag", NATIVE_INSTANCENORM=0, ENABLE_PLUGIN_OVERRIDE=3)
PreviewFeature = _enum("PreviewFeature", ALIASED_PLUGIN_IO_10_03=0, RUNTIME_ACTIVATION_RESIZE_10_10=1)
ProfilingVerbosity = _enum("ProfilingVerbosity", LAYER_NAMES_ONLY=0, NONE=1, DETAILED=2)
RuntimePlatform = _enum("RuntimePlatform", SAME_AS_BUILD=0, WINDOWS_AMD64=1)
Severity = _enum("Severity", INTERNAL_ERROR=0, ERROR=1, WARNING=2, INFO=3, VERBOSE=4)
TacticSource = _enum("TacticSource", EDGE_MASK_CONVOLUTIONS=0, JIT_CONVOLUTIONS=1)
TempfileControlFlag = _enum("TempfileControlFlag", ALLOW_IN_MEMORY_FILES=0, ALLOW_TEMPORARY_FILES=1)
TensorFormat = _enum(
    "TensorFormat", LINEAR=0, CHW2=1, HWC8=2, CHW4=3, CHW16=4, CHW32=5, DHWC8=6, CDHW32=7, HWC=8, HWC16=11, DHWC=12
)
TensorIOMode = _enum("TensorIOMode", NONE=0, INPUT=1, OUTPUT=2)
TensorLocation = _enum("TensorLocation", DEVICE=0, HOST=1)
TilingOptimizationLevel = _enum("TilingOptimizationLevel", NONE=0, FAST=1, MODERATE=2, FULL=3)
