"""Whether a timing cache from the default route hides what another route would change. NVIDIA does not say."""

import json
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from routes import Knobs
from tuner.backends.options import BackendOptions
from tuner.backends.trt import probe_models
from tuner.backends.trt.cache_sharing import Verdict, platform_folder, write_verdict
from tuner.backends.trt.compiling import compile_plan
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.identity import Kernels, kernels_of
from tuner.backends.trt.library import TENSORRT, Library, open_library
from tuner.backends.trt.network import parse
from tuner.backends.trt.route_proof import excused_options
from tuner.core.errors import BuildError
from tuner.core.plain import from_plain

# One changes the graph, two how a kernel is compiled, and one which kernels are tried.
LIVELY_KNOBS = {
    "-kgen:lower_fc:all": "on",
    "-kgen:sigmoid_approx": "off",
    "-kgen:vectorization": "off",
    "-tactic:splitk": "off",
}
_REBUILDS = 2


class ProbeBuilder:
    """Builds a small model with TensorRT's own settings, and with none of our checks on a route's values."""

    def __init__(self, library: Library, settings: BackendOptions, folder: Path) -> None:
        self._library, self._settings = library, replace(settings, lean_dll_path=None)
        self._model, self._plan = probe_models.dense(folder, rows=8, layers=1).path, folder / "probe.plan"
        self.notes: tuple[str, ...] = ()
        self.cache = b""
        """As the last build left it."""

    def kernels(self, route: Mapping[str, str], cache: bytes = b"") -> Kernels | None:
        parsed = parse(self._library, self._settings, self._model)
        config = parsed.builder.create_builder_config()
        config.profiling_verbosity = self._library.trt.ProfilingVerbosity.DETAILED
        timing_cache = config.create_timing_cache(cache)
        if timing_cache is None or not config.set_timing_cache(timing_cache, ignore_mismatch=False):
            raise BuildError("TensorRT refuses its own timing cache.")
        self.notes = compile_plan(self._library, parsed, config, route, self._plan, excused_options(route, Knobs()))
        self.cache = bytes(timing_cache.serialize())
        return kernels_of(self._library, self._settings, self._plan)


def probe(builder: ProbeBuilder) -> Verdict:
    """Safe only if some knob changes the kernels, and each one that does still does with the default's cache."""
    default = builder.kernels({})
    if default is None:
        return Verdict(False, "the inspector does not show which kernels a build chose")
    cache = builder.cache
    defaults, shown = [default, builder.kernels({})], []
    for name, value in LIVELY_KNOBS.items():
        route = {name: value}
        try:
            if builder.kernels(route) in (None, *defaults):
                continue
        except BuildError:
            continue
        cached = builder.kernels(route, cache)
        # A plan's size alone proves nothing, since the plan may hold the route's text.
        if cached and cached.layers != default.layers:
            shown.append(f"{name}={value}")
        # Builds differ by luck too, and a cache rightly removes that.
        elif cached == default and all(builder.kernels(route) not in defaults for _ in range(_REBUILDS)):
            return Verdict(False, f"the default route's cache hides what {name}={value} changes")
    if not shown:
        return Verdict(False, "no knob changed the probe's kernels, so nothing is known of the cache's key")
    return Verdict(True, f"with the default route's cache, the kernels still change for {' '.join(shown)}")


def probe_and_record(library: Library, gpu: Gpu, settings: BackendOptions, folder: Path) -> Verdict:
    try:
        verdict = probe(ProbeBuilder(library, settings, folder))
    except BuildError as error:
        verdict = Verdict(False, f"the probe did not build. {str(error).rstrip('.')}")
    write_verdict(platform_folder(library, gpu), verdict)
    return verdict


def main() -> None:
    settings = from_plain(json.load(sys.stdin), BackendOptions)
    gpu = Gpu(settings.device or 0)
    with tempfile.TemporaryDirectory() as folder:
        probe_and_record(open_library(TENSORRT, settings), gpu, settings, Path(folder))
