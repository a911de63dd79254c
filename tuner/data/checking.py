"""Running an engine on every sample, and recording its losses."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from tuner.core.errors import EngineError
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.comparison import Comparer
from tuner.data.accuracy.function import load_function
from tuner.data.accuracy.kinds import OutputKinds, classify
from tuner.data.accuracy.result import Checked
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions
from tuner.data.samples.findings import Findings
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.store import References, read_inputs, read_labels, read_references

_MIN_OFFSET = 5
"""In standard deviations. An offset of 5 makes the cos loss 26 times smaller."""
_OFFSET_ROWS, _OFFSET_COLUMNS = 8, 4096


def check(run: Runner, plan: SamplePlan, folder: Path, settings: DataOptions, default: "Runner | None") -> Checked:
    """`default` supplies the references that come from the default route. None means that `run` is that route.

    Where `plan.is_random`, both must run engines that were built from `fix_noise`'s models.
    """
    function = load_function(settings.accuracy_function) if settings.accuracy_function else None
    findings, offsets = Findings(settings), _Offsets()
    comparer, every, searched = None, [], []
    for index, sample in enumerate(plan.samples):
        inputs, stored = read_inputs(folder, index), read_references(folder, index)
        labels = read_labels(folder, index) if plan.labelled and not sample.generated else {}
        outputs = run(inputs)
        references = _completed(stored, inputs, outputs, default or run)
        if default is None and stored.from_default:
            own = {name: references[name] for name in stored.from_default}
            findings.add(inputs, own)
            findings.add_rerun(own, outputs)
        if comparer is None:
            kinds = classify(inputs, references, settings, plan.indices, plan.labelled)
            comparer = Comparer(settings, kinds, function, plan.indices, plan.maskable)
        offsets.add(references, comparer.kinds)
        every.append(comparer.compare(index, inputs, outputs, references, labels))
        searched += [] if sample.held_out else every[-1:]
    assert comparer is not None
    return Checked(
        comparer.combine(every),
        comparer.combine(searched, with_caches=False) if len(searched) < len(every) else None,
        tuple(findings.notes()),
        comparer.kinds.logits,
        offsets.dominant(),
    )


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


class _Offsets:
    """Estimates, from part of each reference, how much of it is an offset that its values share."""

    def __init__(self) -> None:
        self._moments: dict[str, list[tuple[float, float, float]]] = defaultdict(list)

    def add(self, references: Tensors, kinds: OutputKinds) -> None:
        for name, array in references.items():
            if family(array.dtype) == "float" and array.size > 1 and name not in kinds.caches:
                # Softmax ignores an offset of each row's own. In other outputs the rows' means are information.
                rows = array.reshape(-1, array.shape[-1] if name in kinds.logits else array.size)
                for row in _spaced(rows, _OFFSET_ROWS):
                    values = _spaced(row, _OFFSET_COLUMNS).astype(np.float64)
                    if (values := values[np.abs(values) < 1e30]).size:
                        self._moments[name].append((values.mean(), values.mean() ** 2, values.var()))

    def dominant(self) -> dict[str, float]:
        means = {name: np.mean(moments, axis=0) for name, moments in self._moments.items()}
        return {
            name: float(f"{mean:.3g}")
            for name, (mean, square, variance) in means.items()
            if square > _MIN_OFFSET**2 * variance > 0
        }


def _spaced(array: Array, count: int) -> Array:
    # An odd step does not keep to one column of a table whose width is a power of two.
    return array[:: len(array) // count | 1]
