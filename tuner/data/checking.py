"""The check of an engine: running it on every sample, and recording its losses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import EngineError
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.comparison import Comparer
from tuner.data.accuracy.function import load_function
from tuner.data.accuracy.held_out import bound_of
from tuner.data.accuracy.kinds import Example, classify
from tuner.data.accuracy.layout import Layout
from tuner.data.accuracy.result import Accuracy, Checked
from tuner.data.accuracy.sample_losses import SampleLosses, combine
from tuner.data.early_stop import EarlyStop
from tuner.data.options import DataOptions
from tuner.data.samples.batches import run_batch
from tuner.data.samples.findings import Findings
from tuner.data.samples.own_state import OwnCaches, Streams
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.store import References, read_inputs, read_labels, read_references


def check(run: Runner, plan: SamplePlan, folder: Path, settings: DataOptions, default: "Runner | None") -> Checked:
    """`default` supplies the references that come from the default route. None means that `run` is that route.

    Where `plan.is_random`, both must run engines that were built from `fix_noise`'s models.
    """
    engine = EngineCheck(run, plan, folder, settings, default)
    stop = EarlyStop(plan.stops_at, plan) if plan.stops_at else None
    samples = []
    for sample in engine.sample_losses():
        samples.append(sample)
        least = stop.ruled_out(samples, engine.layout) if stop else None
        if least:
            return _stopped(engine.result(samples), least, not_run=len(plan.to_check) - len(samples))
    engine.add_batched_losses(samples)
    return engine.result(samples)


def _stopped(checked: Checked, least: Accuracy, not_run: int) -> Checked:
    return replace(checked, overall=replace(checked.overall, not_run=not_run), least=least)


class EngineCheck:
    """The steps of `check`, for a caller that wants each sample's losses or may stop early."""

    def __init__(
        self, run: Runner, plan: SamplePlan, folder: Path, settings: DataOptions, default: "Runner | None"
    ) -> None:
        self._plan, self._folder, self._settings = plan, folder, settings
        streams = Streams(plan.feedback, folder)
        self._run = streams.over_steps(run)
        self._default = default and streams.over_steps(default)
        self._own_caches = OwnCaches(self._run, plan.feedback, folder)
        function = load_function(settings.accuracy_function) if settings.accuracy_function else None
        self._comparer = Comparer(settings, plan.layout, function)
        self._heads = plan.heads
        self._findings = Findings(settings)

    @property
    def layout(self) -> Layout:
        return self._comparer.layout

    def sample_losses(self) -> Iterator[SampleLosses]:
        """Each sample is run when its losses are asked for, or earlier if it leads to one that is."""
        waiting = set(self._plan.to_check)
        found = {}
        for index in self._plan.to_check:
            if index in waiting:
                for step in self._own_caches.steps_to(index):
                    if step.sample in waiting:
                        waiting.remove(step.sample)
                        found[step.sample] = self._losses(*step)
            yield found.pop(index)

    def _losses(self, index: int, inputs: Tensors, outputs: Tensors) -> SampleLosses:
        references = self._completed(read_references(self._folder, index), inputs, outputs)
        if self._heads is not None:
            layout = classify([Example(inputs, references)], self._heads, self._settings, self._plan.labelled)
            self._comparer = replace(self._comparer, layout=replace(layout, mask=self._plan.layout.mask))
            self._heads = None
        return self._comparer.compare(index, inputs, outputs, references, self._labels(index))

    def add_batched_losses(self, samples: Sequence[SampleLosses]) -> None:
        """Where the plan asks for it, runs these samples again in batches, and fills in their `batched`."""
        if not self._plan.checks_batches:
            return
        by_index = {sample.index: sample for sample in samples}
        for batch in self._plan.batches.batches:
            if not by_index.keys() >= set(batch.samples):
                continue
            for index, outputs in run_batch(self._run, batch, self._plan.batches, self._folder):
                inputs, references = read_inputs(self._folder, index), read_references(self._folder, index).tensors
                losses = self._comparer.compare(index, inputs, outputs, references, self._labels(index))
                by_index[index].batched = losses

    def result(self, samples: Sequence[SampleLosses]) -> Checked:
        layout = self._comparer.layout
        samples = sorted(samples, key=lambda sample: sample.index)
        not_held_out = [sample for sample in samples if not self._plan.samples[sample.index].held_out]
        tested = [sample for sample in samples if self._plan.samples[sample.index].is_tested]
        bound = None
        if self._plan.held_out and not_held_out and tested:
            bound = bound_of(not_held_out, tested, self._plan.held_out, layout)
        searched = None
        if 0 < len(not_held_out) < len(samples):
            searched = combine(not_held_out, layout, with_caches=bound is not None)
        return Checked(combine(samples, layout), searched, tuple(self._findings.notes()), layout.logits, bound)

    def _labels(self, index: int) -> Tensors:
        if not self._plan.labelled or self._plan.samples[index].generated:
            return {}
        return read_labels(self._folder, index)

    def _completed(self, stored: References, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The stored references, with what only a run can give."""
        references = stored.tensors
        if stored.from_default:
            references |= self._from_default(stored.from_default, inputs, outputs)
        for name in stored.unshaped:
            if name in outputs and outputs[name].size == references[name].size:
                references[name] = references[name].reshape(outputs[name].shape)
        return references

    def _from_default(self, names: Sequence[str], inputs: Tensors, outputs: Tensors) -> Tensors:
        computed = (self._default or self._run)(inputs)
        for name in names:
            if name not in computed:
                raise EngineError(f"The default route does not give the output {name!r}")
        references = {name: computed[name] for name in names}
        if self._default is None:
            self._findings.add(inputs, references)
            self._findings.add_rerun(references, outputs)
        return references
