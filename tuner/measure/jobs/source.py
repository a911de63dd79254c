"""Where a route's graph comes from: the user's model with its precision regions, or a bundled workload."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import onnx

from routes import Knobs
from tuner.backends.precision import PrecisionTraits
from tuner.core.errors import BuildError
from tuner.core.tensors import Tensors
from tuner.measure.options import MeasureOptions
from tuner.precision.conversion import write_model
from workloads import catalog
from workloads.errors import WorkloadError
from workloads.files import MAX_FILE_BYTES


class Source(Protocol):
    """Gives the graph of each route."""

    def knobs(self) -> Knobs: ...

    def samples(self) -> Sequence[tuple[Tensors, Tensors]] | None:
        """Inputs with their references, where the source brings its own."""

    def graph(self, route: Mapping[str, str], folder: Path) -> Path:
        """The model for a route, written into the empty folder unless the user's file serves as it is."""


class _UserModel:
    """An ONNX file, which has no knobs until its precision regions are listed."""

    def __init__(self, model: Path, traits: PrecisionTraits, prepared: Path) -> None:
        self._model, self._traits, self._prepared = model, traits, prepared

    def knobs(self) -> Knobs:
        return Knobs()

    def samples(self) -> None:
        return None

    def graph(self, route: Mapping[str, str], folder: Path) -> Path:
        return write_model(self._model, self._prepared, self._traits, route, folder)


class _Workload:
    """A bundled problem, whose knobs are its formulations."""

    def __init__(self, name: str, settings: MeasureOptions) -> None:
        self._workload = catalog.get(name)
        self._problem = self._workload.problem(settings.size, settings.data, settings.seed)

    def knobs(self) -> Knobs:
        return self._workload.knobs()

    def samples(self) -> list[tuple[Tensors, Tensors]]:
        return [(inputs, self._problem.reference(inputs)) for inputs in self._problem.samples()]

    def graph(self, route: Mapping[str, str], folder: Path) -> Path:
        try:
            model = self._problem.graph(route)
        except WorkloadError as error:
            raise BuildError(str(error)) from None
        onnx.save(model, folder / "model.onnx")
        return folder / "model.onnx"


def open_source(settings: MeasureOptions, traits: PrecisionTraits, prepared_precision: Path) -> Source:
    if settings.workload:
        return _Workload(settings.workload, settings)
    assert settings.model
    return _UserModel(settings.model, traits, prepared_precision)


def check_data(settings: MeasureOptions) -> None:
    """Past this size only an archive can be read, and that is judged by its headers first."""
    if settings.workload and settings.data and settings.data.stat().st_size > MAX_FILE_BYTES:
        _Workload(settings.workload, settings)
