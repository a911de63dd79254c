"""Running an engine on every sample, and keeping the worst loss of every output."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tuner.core.errors import EngineError
from tuner.core.shapes import format_shape
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.function import AccuracyFunction, load_function
from tuner.data.accuracy.losses import DEFAULT_TOLERANCE, measure
from tuner.data.accuracy.result import ALGORITHMS, Accuracy, Checked, Losses
from tuner.data.accuracy.rules import ignored_outputs, is_compared_directly
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions
from tuner.data.samples.findings import Findings
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.store import References, read_inputs, read_references

_NOT_FINITE = "has a NaN or an infinity that the reference lacks"


def check(run: Runner, plan: SamplePlan, folder: Path, settings: DataOptions, default: "Runner | None") -> Checked:
    """`default` supplies the references that come from the default route. None means that `run` is that route."""
    function = load_function(settings.accuracy_function) if settings.accuracy_function else None
    findings = Findings(ignored_outputs(settings))
    every, searched = [], []
    for index, sample in enumerate(plan.samples):
        if not sample.checked:
            continue
        inputs, stored = read_inputs(folder, index), read_references(folder, index)
        outputs = run(inputs)
        references = _completed(stored, inputs, outputs, default or run)
        if default is None and stored.from_default:
            own = {name: references[name] for name in stored.from_default}
            findings.add(inputs, own)
            findings.add_rerun(own, outputs)
        every.append(_compare(outputs, references, settings, function, index))
        searched += [] if sample.held_out else every[-1:]
    overall = _worst_of(every)
    return Checked(overall, _worst_of(searched) if len(searched) < len(every) else None, tuple(findings.notes()))


def _completed(stored: References, inputs: Tensors, outputs: Tensors, default: Runner) -> Tensors:
    references = stored.tensors
    if stored.from_default:
        computed = default(inputs)
        for name in stored.from_default:
            if name not in computed:
                raise EngineError(f"The default route does not give the output {name!r}")
            references[name] = computed[name]
    for name in stored.unshaped:
        if name in outputs and outputs[name].size == references[name].size:
            references[name] = references[name].reshape(outputs[name].shape)
    return references


def _compare(
    outputs: Tensors, references: Tensors, settings: DataOptions, function: AccuracyFunction | None, index: int
) -> Accuracy:
    atol, rtol = (DEFAULT_TOLERANCE if given is None else given for given in (settings.atol, settings.rtol))
    losses: Losses = {}
    fault = None
    for name, reference in references.items():
        actual = outputs.get(name)
        measured = None
        if actual is not None and actual.shape == reference.shape:
            measured = measure(actual, reference, atol, rtol)
        losses[name] = measured or dict.fromkeys(ALGORITHMS, math.nan)
        if measured is None and fault is None and name not in ignored_outputs(settings):
            problem = _problem(actual, reference, is_compared_directly(settings, name))
            fault = problem and f"output {name!r} {problem} on sample {index}"
    # The function runs last because it may change the arrays, and never on outputs that have already failed.
    custom = None if function is None else math.nan if fault else function(outputs, references)
    return Accuracy(losses, custom, fault)


def _problem(actual: Array | None, reference: Array, is_direct: bool) -> str | None:
    """Why an output that could not be measured fails, if it does."""
    if actual is None:
        return "is missing"
    if is_direct and actual.shape != reference.shape:
        return f"is {format_shape(actual.shape)} where the reference is {format_shape(reference.shape)}"
    # Under the user's function, elements need not line up, so the reference may have its own anywhere.
    return _NOT_FINITE if is_direct or _special_values(actual) - _special_values(reference) else None


def _special_values(array: Array) -> set[str]:
    if family(array.dtype) not in ("float", "complex"):
        return set()
    return set(map(str, np.unique(array[~np.isfinite(array)].astype(np.complex128))))


def _worst(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


def _worst_of(samples: Sequence[Accuracy]) -> Accuracy:
    losses = {
        name: {algorithm: _worst([sample.losses[name][algorithm] for sample in samples]) for algorithm in ALGORITHMS}
        for name in samples[0].losses
    }
    customs = [sample.custom for sample in samples if sample.custom is not None]
    fault = next((sample.fault for sample in samples if sample.fault), None)
    return Accuracy(losses, _worst(customs) if customs else None, fault)
