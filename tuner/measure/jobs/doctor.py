"""Trying one of the assumptions that `tuner doctor` reports on."""

from tuner.backends.doctor import Finding, try_assumption
from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.messages import Setup


def run(request: Plain, context: JobContext) -> Finding:
    _, backend = from_plain(request["setup"], Setup).open_backend(context)
    return try_assumption(request["assumption"], backend, context.scratch)
