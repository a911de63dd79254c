"""One block of fresh timings of an engine that is already built."""

from contextlib import closing

from tuner.core.errors import DeviceMemoryError, EngineError
from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.jobs.engine_pair import EnginePair
from tuner.measure.messages import BlockRequest, BlockResult, Mix
from tuner.measure.timing.cpu_load import cpu_use
from tuner.measure.timing.estimate import Pair

_Timings = tuple[tuple[Pair, ...], ...]


def run(plain: Plain, context: JobContext) -> BlockResult:
    request = from_plain(plain, BlockRequest)
    opened = request.shared.open(context)
    default = None
    if request.against:
        default = context.locate(request.against)
    engine = context.locate(request.engine)
    with closing(EnginePair(opened, request.shared.plan, engine, default, quickly=request.quickly)) as engines:
        try:
            return _measure(engines, request, context)
        except EngineError as error:
            return BlockResult(str(error), was_stopped=isinstance(error, DeviceMemoryError))


def _measure(engines: EnginePair, request: BlockRequest, context: JobContext) -> BlockResult:
    accuracy = None
    if request.check:
        context.begin("checking the outputs")
        accuracy = engines.check()
    context.begin("timing")
    cpu_use_before = cpu_use()
    pairs, others = _time_at_once(engines, request, context) or _time_in_turn(engines, request, context)
    return BlockResult(
        pairs=pairs,
        others=others,
        accuracy=accuracy,
        method=engines.method,
        cpu_use=cpu_use().since(cpu_use_before),
        conditions=engines.conditions,
    )


def _time_at_once(engines: EnginePair, request: BlockRequest, context: JobContext) -> tuple[_Timings, _Timings] | None:
    if not request.all_fit:
        return None
    others = [context.locate(other) for other in request.others]
    pairs = engines.together(others, request.mixes[0], request.pairs, request.seed)
    if pairs is None:
        return None
    return (tuple(pairs[0]),), tuple(map(tuple, pairs[1:]))


def _time_in_turn(engines: EnginePair, request: BlockRequest, context: JobContext) -> tuple[_Timings, _Timings]:
    """The engine's pairs for each mix, and each other engine's."""
    pairs = tuple(_time(engines, request, mix) for mix in request.mixes)
    others = []
    for other in request.others:
        engines.change_candidate(context.locate(other))
        others.append(_time(engines, request, request.mixes[0]))
    return pairs, tuple(others)


def _time(engines: EnginePair, request: BlockRequest, mix: Mix) -> tuple[Pair, ...]:
    if not request.against:
        milliseconds = engines.time_alone(mix)
        return ((milliseconds, milliseconds),)
    timer = engines.paired(mix, request.seed)
    if request.turn_seconds is None:
        return tuple(timer.take(request.pairs))
    return tuple(timer.take_sustained(request.pairs, request.turn_seconds))
