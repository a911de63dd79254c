"""The jobs that build nothing: describing the platform, listing the knobs, preparing, and measuring hints."""

from functools import partial
from pathlib import Path

from tuner.backends.protocol import Platform
from tuner.backends.reference import run_through
from tuner.core.plain import Plain, from_plain
from tuner.data.samples.kept_runs import KeptRuns
from tuner.execution.worker import JobContext
from tuner.measure.messages import HintsRequest, PrepareRequest, Setup
from tuner.subject.protocol import Hinted, Preparation, SubjectKnobs


def describe(plain: Plain, context: JobContext) -> Platform:
    _, backend = from_plain(plain, Setup).open_backend(context)
    return backend.describe()


def list_knobs(plain: Plain, context: JobContext) -> SubjectKnobs:
    setup = from_plain(plain, Setup)
    context.begin("listing the knobs")
    if setup.subject:
        return setup.open(context, context.out).subject.list_knobs()
    _, backend = setup.open_backend(context)
    return SubjectKnobs.of(backend.knobs([]))


def run(plain: Plain, context: JobContext) -> Preparation:
    request = from_plain(plain, PrepareRequest)
    if request.kept_runs:
        run_through(partial(KeptRuns, Path(request.kept_runs)))
    subject = request.setup.open(context, context.out).subject
    return subject.prepare(request.stored_knobs)


def hints(plain: Plain, context: JobContext) -> Hinted:
    request = from_plain(plain, HintsRequest)
    subject = request.shared.open(context).subject
    return subject.measure_hints(request.shared.plan, request.regions, request.formats, request.seconds)
