"""A stand-in for TensorRT-RTX on a GPU: the same engines, with no routes and with kernels compiled late."""

import tensorrt as _tensorrt
from tensorrt import *  # noqa: F403
from tensorrt._enums import DynamicShapesKernelSpecializationStrategy  # noqa: F401
from tensorrt._runtime import RtxExecutionContext as IExecutionContext  # noqa: F401
from tensorrt._runtime import RtxRuntimeConfig as IRuntimeConfig  # noqa: F401

__version__ = "1.7.1.116"


class IBuilderConfig(_tensorrt.IBuilderConfig):
    all_build_routes = property(lambda self: "")
    build_route = property(lambda self: "", lambda self, text: None)


class Builder(_tensorrt.Builder):
    _compiles_late = True

    def create_builder_config(self):
        return IBuilderConfig(self._logger)
