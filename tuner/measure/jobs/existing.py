"""An engine that was built elsewhere: preparing its samples, and taking it as if a trial had built it."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from routes import Knobs
from tuner.backends.protocol import Built
from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.plain import Plain, from_plain
from tuner.core.shape_flags import ProfileText
from tuner.core.shapes import format_shapes, list_names
from tuner.core.tensors import Interface, TensorSpec
from tuner.data.elements import dtype_named
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.data.samples.prepare import prepare_samples
from tuner.data.samples.profiles import corners
from tuner.execution.worker import JobContext
from tuner.graph.model import model_files, read_interface
from tuner.graph.sniffing import is_onnx_file
from tuner.measure.messages import SAMPLES, UNCHECKED, KnobListing, Prepared, Setup

_HOW_TO_CHECK = "Give --model, or --loadInputs with --loadRefOutputs for every output."


def prepare(request: Plain, context: JobContext) -> Prepared:
    setup = from_plain(request, Setup)
    settings, backend = setup.open(context)
    assert settings.load_engine
    context.begin("loading the engine")
    platform = backend.describe()
    interface, profiles = backend.declared(settings.load_engine)
    if settings.model:
        interface = _as_in_model(interface, read_interface(settings.model))
    if profiles and not (settings.shapes or settings.load_inputs) and settings.all_profiles == (ProfileText(),):
        own = tuple(ProfileText(*(format_shapes(corners(each)[at]) for at in (1, 0, 2))) for each in profiles)
        settings = replace(settings, profiles=own)
    (folder := context.out / SAMPLES).mkdir()
    model = settings.model or _outline(interface, context.scratch / "outline.onnx")
    plan = prepare_samples(
        settings, model, interface, folder, begin=lambda doing: context.begin(doing, setup.step_limit(settings))
    )
    notes = plan.notes
    if plan.is_random or DEFAULT_ROUTE in plan.reference:
        why = "The model draws noise" if plan.is_random else "Nothing gives a reference for every output"
        if settings.accuracy_threshold is not None:
            raise TunerError(f"{why}, so the engine cannot be held to an ε. {_HOW_TO_CHECK * (not plan.is_random)}")
        notes = (f"{why}, so the engine's accuracy is not checked.", *(n for n in notes if "default route" not in n))
        plan = replace(plan, reference=UNCHECKED)
    plan = replace(plan, profiles=profiles or plan.profiles)
    return Prepared(platform, KnobListing(Knobs().to_json(), (), ()), plan, True, notes)


def take(engine: Path, folder: Path) -> Built:
    weights = model_files(engine)[1:] if is_onnx_file(engine) else []
    for path in weights:
        (copy := folder / path.relative_to(engine.parent)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    copy = Path(shutil.copyfile(engine, folder / f"engine{engine.suffix}"))
    return Built(copy, sha256(copy))


def _as_in_model(engine: Interface, model: Interface) -> Interface:
    """The engine's own types, with the model's names for open sizes, which tell which of them go together."""
    sides = []
    for role, ours, theirs in (("inputs", engine.inputs, model.inputs), ("outputs", engine.outputs, model.outputs)):
        dims = {spec.name: spec.dims for spec in theirs}
        if dims.keys() != {spec.name for spec in ours}:
            raise TunerError(
                f"The engine's {role} are {list_names(spec.name for spec in ours)}, and the model's "
                f"{list_names(dims)}. Give the model that the engine was built from."
            )
        sides.append(tuple(replace(spec, dims=_named(spec, dims[spec.name])) for spec in ours))
    return Interface(*sides)


def _named(spec: TensorSpec, symbols: tuple[int | str | None, ...] | None) -> tuple[int | str | None, ...] | None:
    if spec.dims is None or symbols is None or len(symbols) != len(spec.dims):
        return spec.dims
    return tuple(symbol if size is None else size for size, symbol in zip(spec.dims, symbols, strict=True))


def _outline(interface: Interface, path: Path) -> Path:
    """A model of one unknown operator, for whatever would read the graph to choose valid inputs."""
    inputs, outputs = (
        [
            helper.make_tensor_value_info(
                spec.name, helper.np_dtype_to_tensor_dtype(dtype_named(spec.dtype)), spec.dims
            )
            for spec in specs
        ]
        for specs in (interface.inputs, interface.outputs)
    )
    node = helper.make_node(
        "Engine", [value.name for value in inputs], [value.name for value in outputs], domain="tuner"
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("tuner", 1)]
    onnx.save(helper.make_model(helper.make_graph([node], "engine", inputs, outputs), opset_imports=opsets), path)
    return path
