"""How soon a decoder gives its first token, and how fast it goes on."""

import statistics
from contextlib import closing

from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.messages import ProfileRequest
from tuner.subject.recorded.pace import Pace
from tuner.subject.recorded.program import RecordedProgram

_READINGS = 5


def run(plain: Plain, context: JobContext) -> tuple[Pace, ...]:
    """The winner's, then the default's if it is another. They are loaded in turn, as two may not fit on the device."""
    request = from_plain(plain, ProfileRequest)
    subject = request.shared.open(context).subject
    if not (isinstance(subject, RecordedProgram) and subject.is_decoder):
        return ()
    context.begin("timing the first token and the later ones")
    paces = []
    for path in dict.fromkeys([request.winner, request.default]):
        with closing(subject.load(context.locate(path))) as engine:
            engine.pace()  # first runs load and allocate
            readings = [engine.pace() for _ in range(_READINGS)]
        first_token_ms = statistics.median(reading.first_token_ms for reading in readings)
        paces.append(Pace(first_token_ms, statistics.median(reading.tokens_per_second for reading in readings)))
    return tuple(paces)
