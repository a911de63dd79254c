"""One block of fresh timings of an engine that is already built."""

from contextlib import closing

from tuner.core.errors import EngineError
from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.jobs.engine_pair import EnginePair
from tuner.measure.messages import BlockRequest, BlockResult
from tuner.measure.timing.cpu_load import cpu_use
from tuner.measure.timing.estimate import Pair


def run(plain: Plain, place: JobContext) -> BlockResult:
    request = from_plain(plain, BlockRequest)
    settings, backend = request.bench.setup.open(place)
    with closing(
        EnginePair(backend, settings, request.bench, place, place.locate(request.engine), request.against)
    ) as stage:
        try:
            place.begin("checking the outputs")
            accuracy = stage.check() if request.check else None
            place.begin("timing")
            before = cpu_use()
            pairs = tuple(_time(stage, request, sample) for sample in request.samples)
        except EngineError as error:
            return BlockResult(str(error))
        return BlockResult(None, pairs, accuracy, stage.method, cpu_use().since(before))


def _time(stage: EnginePair, request: BlockRequest, sample: int) -> tuple[Pair, ...]:
    if request.against:
        return tuple(stage.paired(sample, request.seed).take(request.pairs))
    milliseconds = stage.time_alone(sample)
    return ((milliseconds, milliseconds),)
