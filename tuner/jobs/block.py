"""One block of fresh timings of an engine that is already built."""

from contextlib import closing

from tuner.errors import EngineError
from tuner.jobs.messages import BlockRequest, BlockResult
from tuner.jobs.stage import Stage
from tuner.plain import Plain, from_plain
from tuner.timing.cpu_load import cpu_use
from tuner.timing.estimate import Pair
from tuner.workers.child import Workplace


def run(plain: Plain, place: Workplace) -> BlockResult:
    request = from_plain(plain, BlockRequest)
    settings, backend = request.bench.setup.open(place)
    with closing(
        Stage(backend, settings, request.bench, place, place.locate(request.engine), request.against)
    ) as stage:
        try:
            place.stage("checking the outputs")
            accuracy = stage.check() if request.check else None
            place.stage("timing")
            before = cpu_use()
            pairs = tuple(_time(stage, request, sample) for sample in request.samples)
        except EngineError as error:
            return BlockResult(str(error))
        return BlockResult(None, pairs, accuracy, stage.method, cpu_use().since(before))


def _time(stage: Stage, request: BlockRequest, sample: int) -> tuple[Pair, ...]:
    if request.against:
        return tuple(stage.duel(sample, request.seed).take(request.pairs))
    milliseconds = stage.time_alone(sample)
    return ((milliseconds, milliseconds),)
