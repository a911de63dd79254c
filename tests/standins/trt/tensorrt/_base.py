"""Loggers and plugins. A library named libNAME.so provides one operator, NAME, which doubles its input."""

import re
from pathlib import Path

from simulated_gpu import DEVICE

from tensorrt._enums import Severity

STANDARD_PLUGIN = "Standard_TRT"
_initialised = set()


class Bound:
    """Like a pybind11 object, it takes no new public attributes, and no value of another type."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and type(value) is not type(getattr(self, name)):
            raise TypeError(f"{name}: incompatible function arguments")
        super().__setattr__(name, value)

    def _settings(self):
        return {name: str(value) for name, value in vars(self).items() if not name.startswith("_")}

    def _error(self, message, result=None):
        self._logger.log(Severity.ERROR, message)
        self._logger.log(Severity.ERROR, "Error Code 2: Internal Error (a later error that explains nothing)")
        return result


def start(logger, can_start=True):
    if not isinstance(logger, ILogger):
        raise TypeError("__init__(): incompatible constructor arguments")
    if not DEVICE.is_usable or not can_start:
        logger.log(Severity.ERROR, "CUDA initialization failure with error: 999")
        raise TypeError("pybind11::init(): factory function returned nullptr")
    return logger


def check_address(value):
    if not isinstance(value, int):
        raise TypeError("incompatible function arguments: expected an int")
    return value


class ILogger:
    Severity = Severity
    ERROR = Severity.ERROR
    WARNING = Severity.WARNING

    def log(self, severity, msg):
        raise RuntimeError('Tried to call pure virtual function "ILogger::log"')


class IOutputAllocator:
    pass


class IProfiler:
    def report_layer_time(self, layer_name, ms):
        raise RuntimeError('Tried to call pure virtual function "IProfiler::reportLayerTime"')


def operator_of(path):
    return Path(path).name.removeprefix("lib").removesuffix(".so")


class IPluginRegistry(Bound):
    def __init__(self, logger):
        self._logger, self._loaded = logger, set()

    def load_library(self, plugin_path):
        if not Path(plugin_path).is_file() or Path(plugin_path).read_bytes()[:4] != b"\x7fELF":
            return self._error(f"API Usage Error (Unable to load library: {plugin_path})")
        if operator_of(plugin_path) in self._loaded:
            return self._error("API Usage Error (Plugin creator already registered)")
        self._loaded.add(operator_of(plugin_path))
        return object()

    def _operators(self):
        opened = re.findall(r"/lib(\w+)\.so$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        return {*self._loaded, *opened, *_initialised}


def init_libnvinfer_plugins(logger, namespace):
    _initialised.add(STANDARD_PLUGIN)
    return True
