"""Builds of a small model with TensorRT's own settings, and with none of our checks on a route's values."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from routes import Knobs
from tuner.backends.options import BackendOptions
from tuner.backends.trt.compiling import compile_plan
from tuner.backends.trt.identity import Kernels, kernels_of
from tuner.backends.trt.library import Library
from tuner.backends.trt.network import parse
from tuner.backends.trt.route_proof import excused_options
from tuner.core.errors import BuildError


class ProbeBuilder:
    """Writes its plans beside the model."""

    def __init__(self, library: Library, settings: BackendOptions, model: Path) -> None:
        self._library, self._settings = library, replace(settings, lean_dll_path=None)
        self._model, self._plan = model, model.with_suffix(".plan")
        self.notes: tuple[str, ...] = ()
        self.cache = b""
        """As the last build left it."""

    def kernels(self, route: Mapping[str, str], cache: bytes = b"") -> Kernels | None:
        """None where the inspector does not say. Raises BuildError."""
        parsed = parse(self._library, self._settings, self._model)
        config = parsed.builder.create_builder_config()
        config.profiling_verbosity = self._library.trt.ProfilingVerbosity.DETAILED
        timing_cache = config.create_timing_cache(cache)
        if timing_cache is None or not config.set_timing_cache(timing_cache, ignore_mismatch=False):
            raise BuildError("TensorRT refuses its own timing cache.")
        self.notes = compile_plan(self._library, parsed, config, route, self._plan, excused_options(route, Knobs()))
        self.cache = bytes(timing_cache.serialize())
        return kernels_of(self._library, self._settings, self._plan)
