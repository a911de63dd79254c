"""Each sample's expected outputs: the user's files, else ONNX Runtime's, else left to the default route."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from tuner.backends import traits_of
from tuner.backends.reference import REFERENCE_BACKEND, reference_runner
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

    def __init__(self, settings: DataOptions, model: Path | None, interface: Interface, noisy: Collection[str]) -> None:
        """With no model, only the user's files are read. `noisy` are the outputs that depend on random operators."""
        self._settings, self._model, self._interface, self._noisy = settings, model, interface, noisy
        self._runner: Runner | None = None
        self._failure: str | None = None
        self._sources: set[str] = set()
        self._filled: dict[str, None] = {}
        self._findings = Findings(settings)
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

    def take_second_opinion(self) -> "Tensors | None":
        """What the unchanged model gave on the last sample, where noise may set that apart from its references."""
        outputs, self._second_opinion = self._second_opinion, None
        return outputs

    def make(
        self, index: int, origin: str, is_generated: bool, inputs: Tensors, given: Mapping[str, Found]
    ) -> References:
        outputs = self._interface.outputs
        declared = output_shapes(self._interface, {name: array.shape for name, array in inputs.items()})
        for spec in outputs:
            if spec.name in given and (tensor := given[spec.name].tensor):
                conversion.check_reference_type(spec, tensor, given[spec.name].path)
        is_noisy = any(name in self._noisy for name in given)
        # Declared shapes are often wrong or open, so only a run can show that a file does not fit.
        is_settled = not is_noisy and all(
            spec.name in given and _has_shape(spec, given[spec.name], declared[spec.name]) for spec in outputs
        )
        computed = {} if is_settled else self._run(index, origin, is_generated, inputs)
        if is_noisy and computed:
            self._second_opinion, self.has_noisy_files = computed, True
        tensors, unshaped = {}, []
        for spec in outputs:
            name = spec.name
            if name in given:
                self._sources.add("files")
                shape = declared[name] if is_settled else computed[name].shape if name in computed else None
                # Noise may decide a length, and then it is not the file that is wrong.
                shape = None if name in self._noisy else shape
                tensors[name], is_flat = self._read(spec, given[name], shape, declared[name])
                unshaped += [name] * is_flat
                continue
            self._filled |= {} if is_generated else {name: None}
            self._sources.add(REFERENCE_BACKEND if name in computed else DEFAULT_ROUTE)
            if name in computed:
                tensors[name] = computed[name]
        self._findings.add(inputs, tensors)
        return References(tensors, tuple(spec.name for spec in outputs if spec.name not in tensors), tuple(unshaped))

    def _read(self, spec: TensorSpec, found: Found, shape: Shape | None, declared: Shape | None) -> tuple[Array, bool]:
        """The reference, and whether it is flat for want of a shape. `shape` is what the model gives, if known."""
        is_strict = is_compared_directly(self._settings, spec.name)
        if found.tensor is not None:
            own = conversion.decoded_shape(spec, found.tensor)
            if is_strict and not (allows(spec, own) if shape is None else shape == own):
                raise TunerError(
                    f"{found.path} gives the output {spec.name!r} the shape {format_shape(own)}, but the model "
                    f"gives {format_dims(spec) if shape is None else format_shape(shape)}. "
                    "Check that it belongs to this sample."
                )
            return conversion.decode(spec, found.tensor.read(), found.path), False
        if shape is None:
            shape = declared
        if shape is None or not (is_strict or conversion.fits_raw(spec, found.path, shape)):
            count = conversion.raw_count(spec, found.path)
            shape = conversion.shape_for_count(spec, count)
            if shape is None:
                return conversion.read_raw_tensor(spec, found.path, (count,), "output"), True
        return conversion.read_raw_tensor(spec, found.path, shape, "output"), False

    def _run(self, index: int, origin: str, is_generated: bool, inputs: Tensors) -> Tensors:
        """Nothing, where ONNX Runtime cannot run this model."""
        if self._model is None or self._failure is not None:
            return {}
        try:
            is_first = self._runner is None
            self._runner = self._runner or reference_runner(self._model)
            outputs = self._runner(inputs)
            if is_first and self._findings.add_rerun(outputs, again := self._runner(inputs)):
                self._second_opinion = again
            return outputs
        except EngineError as error:
            self._failure = str(error).rstrip(".")
            is_final = traits_of(self._settings.backend).gives_references or _BLAMES_INPUTS.search(str(error))
        if self._runner is not None and is_final:
            fix = "Check the shape flags, or give real inputs with --loadInputs" if is_generated else "Check the sample"
            raise InputsRefusedError(f"On sample {index} ({origin}), {self._failure}. {fix}.", index)
        return {}


def _has_shape(spec: TensorSpec, found: Found, shape: Shape | None) -> bool:
    if shape is None:
        return False
    return conversion.fits_raw(spec, found.path, shape) if found.tensor is None else found.tensor.shape == shape
