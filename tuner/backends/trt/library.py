"""The TensorRT module of this process, with its log and its plugins."""

import ctypes
import functools
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.trt import releases
from tuner.backends.trt.output_watcher import complains
from tuner.core.errors import TunerError
from tuner.core.text import shorten

ROUTE_ECHO = "Using build route:"
IGNORED_OPTION = "invalid compilation option"
_KEPT_ERRORS = 20
_NO_DRIVER = "cudaError 35"
_SKIPPED_TACTIC = "Skipping tactic"
_BUILD_VARIABLES = ("__LUNOWUD", "TRT_BYPASS_BUILD_ROUTE_WHITELIST", "TRT_INTERNAL_OPTIONS", "NVIDIA_TF32_OVERRIDE")
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|cuda ?error 2\b", re.IGNORECASE)


@dataclass(frozen=True)
class Edition:
    """TensorRT or TensorRT-RTX."""

    backend: str
    title: str
    module: str
    extras: str
    is_rtx: bool


TENSORRT = Edition("tensorrt", "TensorRT", "tensorrt", "`tensorrt` or `tensorrt-cu12`", is_rtx=False)
RTX = Edition("tensorrt-rtx", "TensorRT-RTX", "tensorrt_rtx", "`rtx`", is_rtx=True)


@dataclass(eq=False)
class Log:
    """What TensorRT logged during one step."""

    errors: list[str] = field(default_factory=list)
    skipped_tactic: str | None = None
    """The last of these errors. A builder logs any number of them and goes on."""
    echoed_route: bool = False
    ignored_option: str | None = None
    excused: frozenset[str] = frozenset()
    """The options that the compiler may ignore."""

    def add(self, message: str, is_error: bool) -> None:
        if is_error and _SKIPPED_TACTIC in message:
            self.skipped_tactic = message
        elif is_error and len(self.errors) < _KEPT_ERRORS:
            self.errors.append(message)
        self.echoed_route |= ROUTE_ECHO in message
        if complains(message, IGNORED_OPTION, self.excused):
            self.ignored_option = message

    @property
    def reason(self) -> str:
        """The first error, since later ones follow from it, unless it is only about the lack of a driver."""
        errors = sorted(self.errors, key=lambda error: _NO_DRIVER in error)
        if self.skipped_tactic and errors and "Could not find any implementation" in errors[0]:
            return f"{one_line(errors[0])}. The last tactic to fail: {one_line(self.skipped_tactic)}"
        return one_line(errors[0] if errors else self.skipped_tactic or "it logged no reason")

    def advice(self, by_phrase: Mapping[str, str]) -> str:
        """A space and the sentence for the first phrase that an error holds, or nothing."""
        errors = " ".join(self.errors)
        return next((f" {sentence}" for phrase, sentence in by_phrase.items() if phrase in errors), "")

    @property
    def out_of_memory(self) -> bool:
        return any(map(_OUT_OF_MEMORY.search, self.errors))


def build_variables() -> dict[str, str]:
    """The environment variables that are set and change a build."""
    return {name: os.environ[name] for name in _BUILD_VARIABLES if name in os.environ}


def without_driver_errors(text: str) -> str:
    """With no GPU, RTX adds a line about the driver to every other error."""
    return "\n".join(line for line in text.splitlines() if _NO_DRIVER not in line) or text


def one_line(text: object) -> str:
    return shorten(" ".join(str(text).split()), 600).rstrip(".")


class Library:
    """There is one for each process, because TensorRT keeps the first logger that it is given."""

    def __init__(self, edition: Edition, trt: Any) -> None:
        if not edition.is_rtx:
            releases.check_version(trt)
        self.edition = edition
        self.trt = trt
        self.verbose = False
        self._logs: list[Log] = []
        self._registered: set[Path] = set()
        receive = self._receive

        class Logger(trt.ILogger):  # type: ignore[misc]
            """Passes TensorRT's messages to the library."""

            def log(self, severity: Any, message: str) -> None:
                receive(severity, message)

        self.logger = Logger()
        trt.init_libnvinfer_plugins(self.logger, "")

    def _receive(self, severity: Any, message: str) -> None:
        levels = self.trt.ILogger
        for log in tuple(self._logs):
            log.add(message, int(severity) <= int(levels.ERROR))
        if self.verbose or int(severity) <= int(levels.WARNING):
            print(f"[{self.edition.title} {severity.name.lower()}] {message}", file=sys.stderr, flush=True)

    @contextmanager
    def logging(self) -> Iterator[Log]:
        log = Log()
        self._logs.append(log)
        try:
            yield log
        finally:
            self._logs.remove(log)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around making a builder or a runtime, whose binding turns a null pointer into a TypeError."""
        with self.logging() as log:
            try:
                yield
            except TypeError:
                raise TunerError(
                    f"{self.edition.title} cannot start on this GPU: {log.reason}. Check the driver with nvidia-smi."
                ) from None

    def register_plugins(self, owner: Any, paths: Iterable[Path]) -> None:
        """`owner` is a builder or a runtime."""
        for path in dict.fromkeys(paths):
            with self.logging() as log:
                handle = owner.get_plugin_registry().load_library(str(path))
            # Owners may share a registry, which then refuses a library that it already has.
            if handle is None and path not in self._registered:
                raise TunerError(
                    f"Cannot register the plugin library {path}: {log.reason}. "
                    "One that registers its own plugins belongs in --staticPlugins."
                )
            self._registered.add(path)


def open_library(edition: Edition, settings: BackendOptions) -> Library:
    """TensorRT with its standard plugins and the user's static ones."""
    library = _library_of(edition, import_tensorrt(edition))
    library.verbose = settings.verbose
    for path in settings.static_plugins:
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            raise TunerError(
                f"Cannot open --staticPlugins {path}: {one_line(error).removeprefix(f'{path}: ')}. "
                f"Give a shared library built for this {edition.title}."
            ) from None
    return library


_library_of = functools.cache(Library)


def import_tensorrt(edition: Edition) -> Any:
    try:
        return importlib.import_module(edition.module)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == edition.module:
            raise TunerError(
                f"{edition.title} is not installed. Install the tuner's {edition.extras} extra, "
                "or tune for the CPU with --backend onnxruntime."
            ) from None
        raise TunerError(
            f"{edition.title} is installed but does not load: {one_line(error)}. "
            f"Install the whole of it with `pip install --force-reinstall {package_name(edition.backend)}`."
        ) from None


def package_name(name: str) -> str:
    """Of one of NVIDIA's packages. The plain name means CUDA 13, whose files would overwrite those for CUDA 12."""
    return f"{name}-cu12" if any(metadata.distributions(name="tensorrt_cu12_bindings")) else name
