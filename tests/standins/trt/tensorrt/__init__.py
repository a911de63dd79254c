"""A stand-in for TensorRT 11.3. It computes real outputs on the CPU, and fails as TensorRT does: quietly."""

from tensorrt._base import ILogger, IOutputAllocator, IPluginRegistry, init_libnvinfer_plugins
from tensorrt._builder import Builder, IBuilderConfig, IOptimizationProfile, ITimingCache
from tensorrt._enums import (
    BuilderFlag,
    DataType,
    DeviceType,
    DynamicShapesKernelSpecializationStrategy,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    ProfilingVerbosity,
    TacticSource,
    TensorIOMode,
    TensorLocation,
    TilingOptimizationLevel,
)
from tensorrt._network import ILayer, INetworkDefinition, ITensor, OnnxParser, ParserError
from tensorrt._runtime import ICudaEngine, IExecutionContext, IRuntimeConfig, Runtime

__version__ = "11.3.0.99"
__all__ = [
    "Builder",
    "BuilderFlag",
    "DataType",
    "DeviceType",
    "DynamicShapesKernelSpecializationStrategy",
    "HardwareCompatibilityLevel",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "IPluginRegistry",
    "IRuntimeConfig",
    "ITensor",
    "ITimingCache",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "ParserError",
    "ProfilingVerbosity",
    "Runtime",
    "TacticSource",
    "TensorIOMode",
    "TensorLocation",
    "TilingOptimizationLevel",
    "init_libnvinfer_plugins",
]
