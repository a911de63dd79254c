"""Each sample's expected outputs: the user's files, else ONNX Runtime's, else left to the default route."""

import re
from collections.abc import Mapping
from pathlib import Path

from tuner.backends.reference import REFERENCE_BACKEND, reference_runner
from tuner.core.errors import EngineError, TunerError
from tuner.core.shapes import allows, format_dims, format_shape, list_names
from tuner.core.tensors import Interface, Runner, Shape, Tensors, TensorSpec
from tuner.data.accuracy.rules import ignored_outputs, is_compared_directly
from tuner.data.elements import Array
from tuner.data.options import DataOptions
from tuner.data.samples import fitting
from tuner.data.samples.findings import Findings
from tuner.data.samples.loading import Found
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.data.samples.profiles import shape_from_symbols, symbol_sizes
from tuner.data.samples.store import References

_SOURCES = ("files", "numpy", REFERENCE_BACKEND, DEFAULT_ROUTE)
# What ONNX Runtime says when the inputs are at fault, so that another back end could not run them either.
_BLAMES_INPUTS = re.compile(
    r"out of (data )?(bounds|range)|broadcast|mismatch|cannot be reshaped|invalid (input shape|dimensions|rank)"
    r"|must match|incompatible dimensions",
    re.IGNORECASE,
)


class ReferenceMaker:
    """Finds each sample's references, and remembers where they came from."""

    def __init__(self, settings: DataOptions, model: Path, interface: Interface, generated: bool) -> None:
        self._settings, self._model, self._interface, self._generated = settings, model, interface, generated
        self._runner: Runner | None = None
        self._failure: str | None = None
        self._sources: set[str] = set()
        self._filled: dict[str, None] = {}
        self._findings = Findings(ignored_outputs(settings))

    @property
    def source(self) -> str:
        return " + ".join(source for source in _SOURCES if source in self._sources)

    def notes(self) -> list[str]:
        notes = []
        if "files" in self._sources and self._filled:
            notes.append(f"Where the files lack a reference for {list_names(self._filled)}, one is computed.")
        if DEFAULT_ROUTE in self._sources:
            notes.append(
                f"{self._failure}. So routes are compared with the default route, whose own errors go unseen. "
                "--loadRefOutputs gives an independent reference."
            )
        return notes + self._findings.notes()

    def from_numpy(self, inputs: Tensors, outputs: Tensors) -> References:
        self._sources.add("numpy")
        self._findings.add(inputs, outputs)
        return References(outputs)

    def check_runs(self, label: str, inputs: Tensors) -> None:
        """Refuse now the inputs that are only timed, if the model cannot run on them."""
        self._generated = True
        self._run(label, inputs)

    def make(self, label: str, inputs: Tensors, given: Mapping[str, Found]) -> References:
        outputs = self._interface.outputs
        sizes = symbol_sizes(self._interface.inputs, {name: array.shape for name, array in inputs.items()})
        declared = {spec.name: shape_from_symbols(spec, sizes) for spec in outputs}
        # Declared shapes are often wrong or open, so only a run can show that a file does not fit.
        is_settled = all(
            spec.name in given and _has_shape(spec, given[spec.name], declared[spec.name]) for spec in outputs
        )
        computed = {} if is_settled else self._run(label, inputs)
        tensors, unshaped = {}, []
        for spec in outputs:
            name = spec.name
            if name in given:
                self._sources.add("files")
                shape = declared[name] if is_settled else computed[name].shape if name in computed else None
                tensors[name], is_flat = self._read(spec, given[name], shape, declared[name])
                unshaped += [name] * is_flat
                continue
            self._filled[name] = None
            self._sources.add(REFERENCE_BACKEND if name in computed else DEFAULT_ROUTE)
            if name in computed:
                tensors[name] = computed[name]
        self._findings.add(inputs, tensors)
        return References(tensors, tuple(spec.name for spec in outputs if spec.name not in tensors), tuple(unshaped))

    def _read(self, spec: TensorSpec, found: Found, shape: Shape | None, declared: Shape | None) -> tuple[Array, bool]:
        """The reference, and whether it is flat for want of a shape. `shape` is what the model gives, if known."""
        is_strict = is_compared_directly(self._settings, spec.name)
        if found.array is not None:
            array = fitting.fit_reference(spec, found.array, found.path)
            if is_strict and not (allows(spec, array.shape) if shape is None else shape == array.shape):
                raise TunerError(
                    f"{found.path} gives the output {spec.name!r} the shape {format_shape(array.shape)}, but the model "
                    f"gives {format_dims(spec) if shape is None else format_shape(shape)}. "
                    "Check that it belongs to this sample."
                )
            return array, False
        if shape is None:
            shape = declared
        if shape is None or not (is_strict or fitting.fits_raw(spec, found.path, shape)):
            count = fitting.raw_count(spec, found.path)
            shape = fitting.shape_for_count(spec, count)
            if shape is None:
                return fitting.read_raw_tensor(spec, found.path, (count,), "output"), True
        return fitting.read_raw_tensor(spec, found.path, shape, "output"), False

    def _run(self, label: str, inputs: Tensors) -> Tensors:
        """Nothing, where ONNX Runtime cannot run this model."""
        if self._failure is not None:
            return {}
        try:
            is_first = self._runner is None
            self._runner = self._runner or reference_runner(self._model)
            outputs = self._runner(inputs)
            if is_first:
                self._findings.add_rerun(outputs, self._runner(inputs))
            return outputs
        except EngineError as error:
            self._failure = str(error).rstrip(".")
            is_final = self._settings.backend == REFERENCE_BACKEND or _BLAMES_INPUTS.search(str(error))
        if self._runner is not None and is_final:
            fix = (
                "Check the shape flags, or give real inputs with --loadInputs"
                if self._generated
                else "Check the sample"
            )
            raise TunerError(f"On {label}, {self._failure}. {fix}.")
        return {}


def _has_shape(spec: TensorSpec, found: Found, shape: Shape | None) -> bool:
    if shape is None:
        return False
    return fitting.fits_raw(spec, found.path, shape) if found.array is None else found.array.shape == shape
