"""Open the model as it is, and run it on one sample. Nothing is built."""

import time
from contextlib import closing
from dataclasses import replace

from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.messages import Setup
from tuner.measure.probe import Probe
from tuner.subject.single_graph import SingleGraph


def run(plain: Plain, context: JobContext) -> Probe | None:
    opened = from_plain(plain, Setup).open(context, context.out)
    subject = opened.subject
    if not isinstance(subject, SingleGraph):
        return None
    model = subject.graph({}, subject.workspace.new_folder())
    plan = subject.dry_plan(model)
    probe = Probe(len(plan.samples), len(plan.mix))
    if not opened.settings.traits.on_cpu:
        return probe

    context.begin("running the model")
    started = time.monotonic()
    with closing(subject.load(model)) as engine:
        load_seconds = time.monotonic() - started
        first_ms, second_ms = engine.time(subject.inputs(plan.timed), 2)
    return replace(probe, load_seconds=load_seconds, run_seconds=min(first_ms, second_ms) / 1000)
