import enum


class _Enum(enum.Enum):
    """Like pybind11's: it converts to an int and is not one."""

    def __int__(self):
        return self.value


def _enum(name, **members):
    return _Enum(name, members)


BuilderFlag = _enum("BuilderFlag", REFIT=4, TF32=6, SPARSE_WEIGHTS=7, VERSION_COMPATIBLE=12)
DataType = _enum("DataType", FLOAT=0, HALF=1, INT8=2, INT32=3, BOOL=4, UINT8=5, BF16=7, INT64=8, INT4=9)
DeviceType = _enum("DeviceType", GPU=0, DLA=1)
DynamicShapesKernelSpecializationStrategy = _enum("DynamicShapesKernelSpecializationStrategy", LAZY=0, EAGER=1)
HardwareCompatibilityLevel = _enum("HardwareCompatibilityLevel", NONE=0, AMPERE_PLUS=1, SAME_COMPUTE_CAPABILITY=2)
LayerInformationFormat = _enum("LayerInformationFormat", ONELINE=0, JSON=1)
MemoryPoolType = _enum("MemoryPoolType", WORKSPACE=0, TACTIC_SHARED_MEMORY=5)
NetworkDefinitionCreationFlag = _enum("NetworkDefinitionCreationFlag", STRONGLY_TYPED=0)
ProfilingVerbosity = _enum("ProfilingVerbosity", LAYER_NAMES_ONLY=0, NONE=1, DETAILED=2)
Severity = _enum("Severity", INTERNAL_ERROR=0, ERROR=1, WARNING=2, INFO=3, VERBOSE=4)
TacticSource = _enum("TacticSource", EDGE_MASK_CONVOLUTIONS=0, JIT_CONVOLUTIONS=1)
TensorIOMode = _enum("TensorIOMode", NONE=0, INPUT=1, OUTPUT=2)
TensorLocation = _enum("TensorLocation", DEVICE=0, HOST=1)
TilingOptimizationLevel = _enum("TilingOptimizationLevel", NONE=0, FAST=1, MODERATE=2, FULL=3)
