"""The TensorRT back ends. Each step imports what it needs, so that listing knobs and loading an engine stay light."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

from tuner.backends.options import BackendOptions
from tuner.backends.protocol import Built, DeviceState, Inspection, KnobList, Layer, Platform
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.library import RTX, TENSORRT, Library, build_variables, import_tensorrt, open_library
from tuner.backends.trt.nvml import Monitor
from tuner.backends.trt.options import check_options
from tuner.backends.trt.precision import precision_traits
from tuner.core.errors import DeviceMemoryError, EngineError, TunerError
from tuner.core.tensors import Interface, Profile, Tensors

if TYPE_CHECKING:
    from tuner.backends.trt.engine import TensorRtEngine


class TensorRtBackend:
    """TensorRT 10.3 or later. Its own knobs go through `build_route`, where it has that."""

    engine_suffix = ".plan"
    edition = TENSORRT

    def __init__(self, settings: BackendOptions) -> None:
        self.precision = precision_traits(settings)
        self.settings = settings
        self._engines: WeakSet[TensorRtEngine] = WeakSet()

    def describe(self) -> Platform:
        from tuner.backends.trt.configuration import check_release
        from tuner.backends.trt.network import new_network

        check_options(self.edition, self.settings)
        library, gpu = self.start()
        self._refuse_without_routes()
        check_release(library.trt, self.settings)
        # A plugin library that cannot be registered is refused now, not once for each route.
        new_network(library, self.settings)
        return Platform(
            self.edition.backend,
            library.trt.__version__,
            gpu.model if gpu else "no GPU",
            gpu.driver if gpu else None,
            build_variables(),
        )

    def inspect(self, model: Path, interface: Interface) -> Inspection:
        from tuner.backends.trt.cache_sharing import probe_once
        from tuner.backends.trt.configuration import mark_network
        from tuner.backends.trt.network import inspect_network, parse

        library, gpu = self.start()
        parsed = parse(library, self.settings, model)
        mark_network(library.trt, self.settings, parsed)
        inspection = inspect_network(parsed, interface, tf32=not self.settings.no_tf32)
        return replace(inspection, notes=inspection.notes + probe_once(library, gpu, self.settings))

    def knobs(self, models: Sequence[Path]) -> KnobList:
        from tuner.backends.trt import knobs

        check_options(self.edition, self.settings)
        try:
            library, _ = self.start()
            native = knobs.live_knobs(library)
        except TunerError:
            if not self.settings.dry_run:
                raise
            return replace(
                knobs.list_knobs(self.settings, knobs.bundled_knobs(), (), models), notes=(knobs.BUNDLED_NOTE,)
            )
        self._refuse_without_routes()
        listed = knobs.list_knobs(self.settings, native, knobs.lacking_builder_knobs(library), models)
        if native:
            return listed
        note = f"TensorRT {library.trt.__version__} has no build routes, so it offers none of its own knobs."
        return replace(listed, notes=(note,))

    def build(self, model: Path, route: Mapping[str, str], profiles: Sequence[Profile], folder: Path) -> Built:
        from tuner.backends.trt.build import build_engine

        path = folder / f"engine{self.engine_suffix}"
        return build_engine(*self.start(), self.settings, model, route, profiles, path)

    def load(self, engine: Path, *, quickly: bool = False) -> TensorRtEngine:
        from tuner.backends.trt.engine import TensorRtEngine

        library, gpu = self.start()
        try:
            loaded = TensorRtEngine(library, gpu or Gpu(self.settings.device or 0), self.settings, engine)
        except EngineError as error:
            # Plugins and TensorRT's parts each word a lack of memory in their own way. Only trying alone can tell.
            if any(other.is_open for other in self._engines):
                raise DeviceMemoryError(str(error)) from None
            raise
        self._engines.add(loaded)
        return loaded

    def declared(self, engine: Path) -> tuple[Interface, tuple[Profile, ...]]:
        with closing(self.load(engine)) as loaded:
            return loaded.declared()

    def profile(self, engine: Path, model: Path | None, inputs: Tensors, runs: int) -> list[Layer]:
        from tuner.backends.trt.network import given_names

        with closing(self.load(engine)) as loaded:
            layers = loaded.profile(inputs, runs)
        names = given_names(model) if model else {}
        return [replace(layer, nodes=tuple(names.get(node, node) for node in layer.nodes)) for layer in layers]

    def device_state(self) -> DeviceState | None:
        return self._monitor.read() if self._monitor else None

    @cached_property
    def _monitor(self) -> Monitor | None:
        try:
            return Monitor(Gpu(self.settings.device or 0))
        except TunerError:
            return None

    def start(self) -> tuple[Library, Gpu | None]:
        # A missing TensorRT is reported before a missing GPU, and plugins load only once the device is chosen.
        import_tensorrt(self.edition)
        needs_gpu = not (self.edition.is_rtx and self.settings.skip_inference)
        gpu = Gpu(self.settings.device or 0) if needs_gpu else None
        return open_library(self.edition, self.settings), gpu

    def _refuse_without_routes(self) -> None:
        from tuner.backends.trt.knobs import live_knobs, native_request, no_routes_message

        library, _ = self.start()
        if not live_knobs(library) and (asked := native_request(self.settings)):
            raise TunerError(no_routes_message(library, asked))


class TensorRtRtxBackend(TensorRtBackend):
    """TensorRT-RTX, which has no knobs of its own and builds without a GPU."""

    edition = RTX

    def knobs(self, models: Sequence[Path]) -> KnobList:
        from routes import Knobs
        from tuner.backends.trt.knobs import IDLE_ON_RTX, list_knobs

        check_options(self.edition, self.settings)
        self._refuse_without_routes()
        return list_knobs(self.settings, Knobs(), IDLE_ON_RTX, models)

    def _refuse_without_routes(self) -> None:
        from tuner.backends.trt.knobs import native_request

        if asked := native_request(self.settings):
            raise TunerError(
                f"TensorRT-RTX has no knobs of its own and drops build routes silently, so {asked} would do nothing. "
                "Use -builder: and -precision: knobs, or --backend tensorrt."
            )
