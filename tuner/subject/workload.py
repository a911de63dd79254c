"""A bundled workload, whose knobs choose among formulations of one problem."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import onnx

from routes import Knobs
from tuner.backends.protocol import Engine
from tuner.core.errors import BuildError
from tuner.core.tensors import Tensors
from tuner.data.elements import Array
from tuner.data.options import DataOptions
from tuner.subject.single_graph import SingleGraph
from workloads import catalog
from workloads.errors import WorkloadError
from workloads.files import MAX_FILE_BYTES
from workloads.protocol import Problem


class Workload(SingleGraph):
    """It brings its own samples, with references from NumPy."""

    @cached_property
    def _problem(self) -> Problem:
        return _open_problem(self.settings)

    def own_knobs(self) -> Knobs:
        return catalog.get(str(self.settings.workload)).knobs()

    def own_samples(self) -> list[tuple[Tensors, Tensors]]:
        return [(inputs, self._problem.reference(inputs)) for inputs in self._problem.samples()]

    def graph(self, route: Mapping[str, str], folder: Path) -> Path:
        problem = self._problem  # bad data is no route's fault
        try:
            model = problem.graph(route)
        except WorkloadError as error:
            raise BuildError(str(error)) from None
        path = folder / "model.onnx"
        onnx.save(model, path)
        return path

    def load(self, engine: Path, *, quickly: bool = False) -> Engine:
        interface, _ = self.backend.declared(engine)
        loaded = self.backend.load(engine, quickly=quickly)
        return _DeclaredInputsOnly(loaded, {spec.name for spec in interface.inputs})


class _DeclaredInputsOnly:
    """An engine that is spared the inputs which its workload has gained since an earlier release stored it."""

    def __init__(self, engine: Engine, names: set[str]) -> None:
        self._engine = engine
        self._names = names
        self._timed: dict[int, tuple[Tensors, Tensors]] = {}

    @property
    def method(self) -> str:
        return self._engine.method

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        return self._engine.run(self._declared(inputs))

    def time(self, inputs: Tensors, runs: int) -> list[float]:
        return self._engine.time(self._same_each_time(inputs), runs)

    def time_streams(self, inputs: Tensors, runs: int, streams: int) -> float:
        return self._engine.time_streams(self._same_each_time(inputs), runs, streams)

    def close(self) -> None:
        self._engine.close()

    def _declared(self, inputs: Mapping[str, Array]) -> Tensors:
        return {name: array for name, array in inputs.items() if name in self._names}

    def _same_each_time(self, inputs: Tensors) -> Tensors:
        """An engine knows the inputs that it has already bound by their identity."""
        if id(inputs) not in self._timed:
            self._timed[id(inputs)] = inputs, self._declared(inputs)
        return self._timed[id(inputs)][1]


def check_data(settings: DataOptions) -> None:
    """Past this size only an archive can be read, and that is judged by its headers first."""
    if settings.workload and settings.data and settings.data.stat().st_size > MAX_FILE_BYTES:
        _open_problem(settings)


def _open_problem(settings: DataOptions) -> Problem:
    return catalog.get(str(settings.workload)).problem(settings.size, settings.data, settings.seed)
