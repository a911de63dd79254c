"""A stand-in for TensorRT 11.3. It computes real outputs on the CPU, and fails as TensorRT does: quietly."""
# ruff: noqa: F401

from tensorrt import _release
from tensorrt._base import ILogger, IOutputAllocator, IPluginRegistry, IProfiler, init_libnvinfer_plugins
from tensorrt._builder import Builder, IBuilderConfig, IOptimizationProfile, ITimingCache
from tensorrt._enums import (
    BuilderFlag,
    DataType,
    DeviceType,
    EngineStat,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    LayerInformationFormat,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PreviewFeature,
    ProfilingVerbosity,
    RuntimePlatform,
    TacticSource,
    TempfileControlFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TilingOptimizationLevel,
)
from tensorrt._inspector import EngineInspector
from tensorrt._network import (
    IAttention,
    IAttentionInputLayer,
    ILayer,
    INetworkDefinition,
    ITensor,
    OnnxParser,
    ParserError,
)
from tensorrt._refit import OnnxParserRefitter, Refitter
from tensorrt._runtime import ICudaEngine, IExecutionContext, IRuntimeConfig, Runtime

_release.follow_scenario(globals())
