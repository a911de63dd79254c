"""One block of fresh timings of an engine that is already built."""

from contextlib import closing

from tuner.core.errors import DeviceMemoryError, EngineError
from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.jobs.engine_pair import EnginePair
from tuner.measure.messages import BlockRequest, BlockResult, Mix
from tuner.measure.timing.cpu_load import cpu_use
from tuner.measure.timing.estimate import Pair


def run(plain: Plain, context: JobContext) -> BlockResult:
    request = from_plain(plain, BlockRequest)
    settings, backend = request.shared.setup.open(context)
    with closing(
        EnginePair(backend, settings, request.shared, context, context.locate(request.engine), request.against)
    ) as engines:
        try:
            context.begin("checking the outputs")
            accuracy = engines.check() if request.check else None
            context.begin("timing")
            before = cpu_use()
            pairs = tuple(_time(engines, request, mix) for mix in request.mixes)
        except EngineError as error:
            return BlockResult(str(error), was_stopped=isinstance(error, DeviceMemoryError))
        return BlockResult(None, pairs, accuracy, engines.method, cpu_use().since(before), engines.conditions)


def _time(engines: EnginePair, request: BlockRequest, mix: Mix) -> tuple[Pair, ...]:
    if request.against:
        timer = engines.paired(mix, request.seed)
        seconds = request.turn_seconds
        return tuple(timer.take(request.pairs) if seconds is None else timer.take_sustained(request.pairs, seconds))
    milliseconds = engines.time_alone(mix)
    return ((milliseconds, milliseconds),)
