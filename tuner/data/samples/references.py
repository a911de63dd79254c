"""Each sample's expected outputs: the user's files, else ONNX Runtime's, else left to the default route."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from tuner.backends import traits_of
from tuner.backends.reference import REFERENCE_BACKEND
from tuner.core.errors import EngineError, TunerError
from tuner.core.shapes import allows, format_dims, format_shape
from tuner.core.tensors import Interface, Runner, Shape, Tensors, TensorSpec
from tuner.data.accuracy.rules import is_compared_directly
from tuner.data.elements import Array
from tuner.data.names import brief_names
from tuner.data.options import DataOptions
from tuner.data.samples import conversion
from tuner.data.samples.dimensions import output_shapes
from tuner.data.samples.findings import Findings
from tuner.data.samples.loader import Found
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.data.samples.store import References

_SOURCES = ("files", "numpy", REFERENCE_BACKEND, DEFAULT_ROUTE)
# What ONNX Runtime says when the inputs are at fault, so that another back end could not run them either.
_BLAMES_INPUTS = re.compile(
    r"out of (data )?(bounds|range)|broadcast|mismatch|cannot be reshaped|invalid (input shape|dimensions|rank)"
    r"|must match|incompatible dimensions",
    re.IGNORECASE,
)


class InputsRefusedError(TunerError):
    """The model cannot run on one sample."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class ReferenceMaker:
    """Finds each sample's references, and remembers where they came from."""

    def __init__(
        self, settings: DataOptions, model: "Callable[[], Runner] | None", interface: Interface, noisy: Collection[str]
    ) -> None:
        """`model` opens it. With none, only the user's files are read. `noisy` outputs depend on random operators."""
        self._settings, self._model, self._interface, self._noisy = settings, model, interface, noisy
        self._runner: Runner | None = None
        self._failure: str | None = None
        self._sources: set[str] = set()
        self._filled: dict[str, None] = {}
        self.findings = Findings(settings)
        self._second_opinion: Tensors | None = None
        self.has_noisy_files = False

    @property
    def source(self) -> str:
        return " + ".join(source for source in _SOURCES if source in self._sources)

    def notes(self) -> list[str]:
        if self._model is None:
            return []
        notes = []
        if "files" in self._sources and self._filled:
            notes.append(f"Where the files lack a reference for {brief_names(self._filled)}, one is computed.")
        return notes + self._fallback_notes() + self.findings.notes()

    def notes_on_default(self) -> list[str]:
        """Those of `notes` that speak of the default route."""
        return self._fallback_notes() + self.findings.unsteady_notes()

    def _fallback_notes(self) -> list[str]:
        if DEFAULT_ROUTE not in self._sources:
            return []
        return [
            f"{self._failure}. So routes are compared with the default route, whose own errors go unseen. "
            "--loadRefOutputs gives an independent reference."
        ]

    def from_numpy(self, inputs: Tensors, outputs: Tensors) -> References:
        self._sources.add("numpy")
        self.findings.add(inputs, outputs)
        return References(outputs)

    def take_second_opinion(self) -> "Tensors | None":
        """What the unchanged model gave on the last sample, where noise may set that apart from its references."""
        outputs, self._second_opinion = self._second_opinion, None
        return outputs

    def make(
        self, index: int, origin: str, is_generated: bool, inputs: Tensors, given: Mapping[str, Found]
    ) -> References:
        declared = output_shapes(self._interface, {name: array.shape for name, array in inputs.items()})
        is_noisy = any(name in self._noisy for name in given)
        # Declared shapes are often wrong or open, so only a run can show that a file does not fit.
        needs_run = not self._are_whole(given, declared) or is_noisy
        computed = self._compute(index, origin, is_generated, inputs) if needs_run else {}
        if is_noisy and computed:
            self._second_opinion, self.has_noisy_files = computed, True
        tensors, from_default, unshaped = {}, [], []
        for spec in self._interface.outputs:
            name = spec.name
            if name in given:
                self._sources.add("files")
                shape = None if needs_run else declared[name]
                # Noise may decide a length, and then it is not the file that is wrong.
                if name in computed and name not in self._noisy:
                    shape = computed[name].shape
                tensors[name], is_flat = self._read(spec, given[name], shape, declared[name])
                if is_flat:
                    unshaped.append(name)
                continue
            if not is_generated:
                self._filled[name] = None
            if name in computed:
                self._sources.add(REFERENCE_BACKEND)
                tensors[name] = computed[name]
            else:
                self._sources.add(DEFAULT_ROUTE)
                from_default.append(name)
        self.findings.add(inputs, tensors)
        return References(tensors, tuple(from_default), tuple(unshaped))

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        """The unchanged model, which is opened when it is first needed. Raises EngineError."""
        if self._runner is None:
            assert self._model is not None
            self._runner = self._model()
        return self._runner(inputs)

    def _are_whole(self, given: Mapping[str, Found], declared: Mapping[str, Shape | None]) -> bool:
        """Whether the files give every output in its declared shape. Refuses one of the wrong type."""
        are_whole = True
        for spec in self._interface.outputs:
            found = given.get(spec.name)
            if found is not None and found.tensor is not None:
                conversion.check_reference_type(spec, found.tensor, found.path)
            if found is None or not _has_shape(spec, found, declared[spec.name]):
                are_whole = False
        return are_whole

    def _read(self, spec: TensorSpec, found: Found, shape: Shape | None, declared: Shape | None) -> tuple[Array, bool]:
        """The reference, and whether it is flat for want of a shape. `shape` is what the model gives, if known."""
        is_strict = is_compared_directly(self._settings, spec.name)
        if found.tensor is not None:
            if is_strict:
                _check_shape(spec, found.path, conversion.decoded_shape(spec, found.tensor), shape)
            return conversion.decode(spec, found.tensor.read(), found.path), False
        if shape is None:
            shape = declared
        if shape is None or not (is_strict or conversion.fits_raw(spec, found.path, shape)):
            count = conversion.raw_count(spec, found.path)
            shape = conversion.shape_for_count(spec, count)
            if shape is None:
                return conversion.read_raw_tensor(spec, found.path, (count,), "output"), True
        return conversion.read_raw_tensor(spec, found.path, shape, "output"), False

    def _compute(self, index: int, origin: str, is_generated: bool, inputs: Tensors) -> Tensors:
        """Nothing, where ONNX Runtime cannot run this model."""
        if self._model is None or self._failure is not None:
            return {}
        is_first = self._runner is None
        try:
            outputs = self.run(inputs)
            if is_first:
                again = self.run(inputs)
                if self.findings.add_rerun(outputs, again):
                    self._second_opinion = again
            return outputs
        except EngineError as error:
            self._failure = str(error).rstrip(".")
        could_another_run_it = not traits_of(self._settings.backend).gives_references
        if self._runner is None or (could_another_run_it and not _BLAMES_INPUTS.search(self._failure)):
            return {}
        fix = "Check the shape flags, or give real inputs with --loadInputs" if is_generated else "Check the sample"
        raise InputsRefusedError(f"On sample {index} ({origin}), {self._failure}. {fix}.", index)


def _check_shape(spec: TensorSpec, path: Path, found: Shape, expected: Shape | None) -> None:
    if expected is None:
        fits, gives = allows(spec, found), format_dims(spec)
    else:
        fits, gives = found == expected, format_shape(expected)
    if not fits:
        raise TunerError(
            f"{path} gives the output {spec.name!r} the shape {format_shape(found)}, but the model gives {gives}. "
            "Check that it belongs to this sample."
        )


def _has_shape(spec: TensorSpec, found: Found, shape: Shape | None) -> bool:
    if shape is None:
        return False
    if found.tensor is None:
        return conversion.fits_raw(spec, found.path, shape)
    return found.tensor.shape == shape
