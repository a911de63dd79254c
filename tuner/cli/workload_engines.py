"""Engines for the workloads' solvers, which are built and run in this process."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from routes import Knobs, parse
from routes.route import Route
from tuner.backends import BACKENDS
from tuner.backends.choice import choose_backend
from tuner.backends.protocol import Backend
from tuner.core.errors import TunerError
from tuner.settings import Settings
from workloads import catalog
from workloads.protocol import PREFIX

if TYPE_CHECKING:
    from onnx import ModelProto

    from tuner.reports.summary import Summary
    from tuner.store.history import History
    from workloads.protocol import Runner

# What a sweep's timings rested on, beside the route. Not its plugins: no workload needs one, and they are code.
_BUILD_SETTINGS = (
    "mem_pool_size",
    "builder_optimization_level",
    "no_tf32",
    "max_aux_streams",
    "sparsity",
    "tactic_sources",
)

Say = Callable[[str], None]


def _ignore(line: str) -> None:
    pass


class EngineBuilder:
    """`build` is the solver's factory, and `route` names the formulation. The back end starts when first needed."""

    def __init__(self, settings: Settings, resources: ExitStack) -> None:
        self.backend_name, self.route = settings.backend, Route()
        self.is_untuned_cpu = BACKENDS[settings.backend].on_cpu and not settings.set_build_route
        self._settings, self._resources = settings, resources

    @cached_property
    def backend(self) -> Backend:
        backend = BACKENDS[self.backend_name].open(self._settings)
        backend.describe()
        return backend

    def build(self, model: ModelProto) -> Runner:
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="tuner-")))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        (folder / "engine").mkdir()
        built = self.backend.build(folder / "model.onnx", self.route, [], folder / "engine")
        engine = self.backend.load(built.engine)
        self._resources.callback(engine.close)
        return engine.run


@contextmanager
def open_engines(
    workload: str, backend_name: str, route: str | None, cache: Path | None, say: Say = _ignore
) -> Iterator[EngineBuilder]:
    """With the route that is given, or the cache's winner, or the best known. `say` hears which back end that is."""
    if route is not None and cache is not None:
        raise TunerError("Give the route with --setBuildRoute or with --tuningCacheFile, not both.")
    if cache is None:
        settings = Settings(workload=workload, backend=backend_name, set_build_route=route)
    else:
        settings = _winning_settings(workload, backend_name, cache, say)
    name, announcement = choose_backend(settings)
    say(announcement)
    with ExitStack() as resources:
        builder = EngineBuilder(replace(settings, backend=name), resources)
        # What the user asks for is checked even if the solve turns out to need no engine.
        if settings.set_build_route or settings.backend != "auto":
            backend = builder.backend
            if settings.set_build_route:
                knobs = catalog.get(workload).knobs() + backend.knobs([]).knobs
                builder.route = single_route(settings.set_build_route, knobs)
        if cache is None and not any(knob.startswith(PREFIX) for knob in builder.route):
            builder.route = Route({**builder.route, **catalog.best_formulation(workload, BACKENDS[name].on_cpu)})
        yield builder


def _winning_settings(workload: str, backend_name: str, cache: Path, say: Say) -> Settings:
    from tuner.store.reading import read_cache

    history = read_cache(cache)
    tuned = history.settings
    if tuned.workload != workload:
        subject = tuned.workload or "a model"
        raise TunerError(f"{cache} is a sweep of {subject}. Make one with `tuner run --workload {workload}`.")
    if backend_name not in ("auto", tuned.backend):
        raise TunerError(f"{cache} was tuned on {tuned.backend}, not on {backend_name}. Leave --backend out.")
    summary = winner_of(history, say)
    built_with = {name: getattr(tuned, name) for name in _BUILD_SETTINGS}
    return Settings(workload=workload, backend=tuned.backend, set_build_route=summary.route, **built_with)


def winner_of(history: History, say: Say) -> Summary:
    from tuner.reports.summary import summarise

    summary = summarise(history)
    if summary.route is None:
        raise TunerError(f"No route in {history.path} has passed. See `tuner report`, or go on with --continue.")
    if summary.verdict == "unconfirmed":
        say(f"note: the pick in {history.path} is not confirmed. `tuner run --continue` times it afresh.")
    return summary


def single_route(text: str, knobs: Knobs) -> Route:
    if not text.strip():
        return Route()
    space = parse(text, knobs)
    if space.choices:
        raise TunerError(
            f"--setBuildRoute takes one value for each knob, but lists several for {next(iter(space.choices))}."
        )
    return space.baseline
