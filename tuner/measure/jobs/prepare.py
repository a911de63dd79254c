"""The jobs that come before any trial: describing the platform, listing the knobs, and preparing the subject."""

from tuner.backends.protocol import Platform
from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.messages import PrepareRequest, Setup
from tuner.subject.protocol import Preparation, SubjectKnobs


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
    subject = request.setup.open(context, context.out).subject
    return subject.prepare(request.stored_knobs)
