"""An engine that was built elsewhere. It has no knobs, and is only checked and timed."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from routes import Knobs
from tuner.backends.protocol import Built
from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.shape_flags import ProfileText
from tuner.core.shapes import format_shapes, list_names
from tuner.core.tensors import Interface, Profile, TensorSpec
from tuner.data.elements import dtype_named
from tuner.data.options import DataOptions
from tuner.data.samples.plan import DEFAULT_ROUTE, SamplePlan
from tuner.data.samples.prepare import prepare_samples
from tuner.data.samples.profiles import corners
from tuner.graph.model import model_files, read_interface
from tuner.graph.wire_format import is_onnx_file
from tuner.subject.protocol import UNCHECKED, Preparation, SubjectKnobs
from tuner.subject.single_graph import SingleGraph


class ExistingEngine(SingleGraph):
    """The model that it was built from is optional, and gives the references."""

    @property
    def _file(self) -> Path:
        assert self.settings.load_engine
        return self.settings.load_engine

    def original_graph(self) -> Path | None:
        return self.settings.model

    def graph(self, route: Mapping[str, str], folder: Path) -> Path:
        if self.settings.model is None:
            raise TunerError("An engine does not hold the model that it was built from. Give that with --model.")
        return self.settings.model

    def prepare(self, stored_knobs: Sequence[str]) -> Preparation:
        self.workspace.begin("loading the engine")
        platform = self.backend.describe()
        interface, profiles = self.backend.declared(self._file)
        model = self.settings.model
        if model:
            interface = _as_in_model(interface, read_interface(model))
        else:
            model = _write_outline(interface, self.workspace.new_folder() / "outline.onnx")

        self.samples_folder.mkdir()
        settings = _with_own_profiles(self.settings, profiles)
        plan = prepare_samples(settings, model, interface, self.samples_folder, begin=self.workspace.begin_limited)
        if profiles:
            plan = replace(plan, profiles=profiles)

        notes = plan.notes
        if plan.is_random or DEFAULT_ROUTE in plan.reference:
            notes = self._notes_when_unchecked(plan)
            plan = replace(plan, reference=UNCHECKED)
        return Preparation(platform, SubjectKnobs(Knobs().to_json()), plan, reduced_precision=True, notes=notes)

    def build(self, route: Mapping[str, str], plan: SamplePlan, folder: Path, *, fixed_noise: bool = False) -> Built:
        """Take the engine as if a trial had built it."""
        if is_onnx_file(self._file):
            for weights in model_files(self._file)[1:]:
                copy = folder / weights.relative_to(self._file.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(weights, copy)
        copy = folder / f"engine{self._file.suffix}"
        shutil.copyfile(self._file, copy)
        return Built(copy, sha256(copy))

    def _notes_when_unchecked(self, plan: SamplePlan) -> tuple[str, ...]:
        """Raises TunerError where the user asked for an ε, which nothing could then hold."""
        if plan.is_random:
            reason = "The model draws noise"
            fix = ""
        else:
            reason = "Nothing gives a reference for every output"
            fix = "Give --model, or --loadInputs with --loadRefOutputs for every output."
        if self.settings.accuracy_threshold is not None:
            raise TunerError(f"{reason}, so the engine cannot be held to an ε. {fix}")
        others = [note for note in plan.notes if note not in plan.notes_on_default]
        return (f"{reason}, so the engine's accuracy is not checked.", *others)


def _with_own_profiles(settings: DataOptions, profiles: Sequence[Profile]) -> DataOptions:
    """The engine's own profiles give the shapes, where the user gave neither shapes nor samples."""
    has_shapes = settings.shapes or settings.load_inputs or settings.all_profiles != (ProfileText(),)
    if has_shapes or not profiles:
        return settings
    texts = []
    for profile in profiles:
        opt, least, most = corners(profile)
        texts.append(ProfileText(format_shapes(least), format_shapes(opt), format_shapes(most)))
    return replace(settings, profiles=tuple(texts))


def _as_in_model(engine: Interface, model: Interface) -> Interface:
    """The engine's own types, with the model's names for open sizes, which tell which of them go together."""
    inputs = _with_size_names("inputs", engine.inputs, model.inputs)
    outputs = _with_size_names("outputs", engine.outputs, model.outputs)
    return Interface(inputs, outputs)


def _with_size_names(
    role: str, in_engine: Sequence[TensorSpec], in_model: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    model_specs = {spec.name: spec for spec in in_model}
    names = [spec.name for spec in in_engine]
    if set(names) != set(model_specs):
        raise TunerError(
            f"The engine's {role} are {list_names(names)}, and the model's {list_names(model_specs)}. "
            "Give the model that the engine was built from."
        )
    return tuple(_name_open_sizes(spec, model_specs[spec.name]) for spec in in_engine)


def _name_open_sizes(spec: TensorSpec, in_model: TensorSpec) -> TensorSpec:
    if spec.dims is None or in_model.dims is None or len(in_model.dims) != len(spec.dims):
        return spec
    dims = list(spec.dims)
    for axis, size in enumerate(spec.dims):
        if size is None:
            dims[axis] = in_model.dims[axis]
    return replace(spec, dims=tuple(dims))


def _write_outline(interface: Interface, path: Path) -> Path:
    """A model of one unknown operator, for whatever would read the graph to choose valid inputs."""
    inputs = [_value_info(spec) for spec in interface.inputs]
    outputs = [_value_info(spec) for spec in interface.outputs]
    input_names = [value.name for value in inputs]
    output_names = [value.name for value in outputs]
    node = helper.make_node("Engine", input_names, output_names, domain="tuner")
    graph = helper.make_graph([node], "engine", inputs, outputs)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("tuner", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), path)
    return path


def _value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(dtype_named(spec.dtype))
    return helper.make_tensor_value_info(spec.name, element_type, spec.dims)
