"""The part of the table that says how engines are timed, and where."""

from dataclasses import dataclass

from tuner.measure.objectives import OBJECTIVES
from tuner.settings.flag import Role, flag
from tuner.settings.kinds import Choice, Devices, Joined, Number, Size

_ONCE = Role.ONCE


# fmt: off
@dataclass(frozen=True, kw_only=True)
class TimingSettings:
    """The objective, the effort and the devices."""

    objective: str | None = flag("objective", Choice(OBJECTIVES.keys()), "What to improve. Default: latency.")
    inf_streams: int | None = flag("infStreams", Number(whole=True, least=1, most=256),
                                   "Requests under way at once, for throughput. Default: 4.")
    max_engine_size: int | None = flag("maxEngineSize", Size(), "Reject larger engines: 50 (MiB), 1.5G.",
                                       role=Role.ADJUSTABLE)
    warm_up: float = flag("warmUp", Number("MS"), "Run each engine this long before timing. Default: 200.", 200.0)
    duration: float = flag("duration", Number("SECONDS"), "Time a contender for at least this long. Default: 1.", 1.0)
    iterations: int = flag("iterations", Number(whole=True, least=1, most=1e6),
                           "Time a contender in at least this many pairs. Default: 20.", 20)

    devices: tuple[int, ...] = flag("devices", Devices(), "Start one local worker on each of these GPUs.", (), _ONCE)
    scheduler: str | None = flag("scheduler", Joined("ADDRESS"), "Use this Dask scheduler's workers.", role=_ONCE)
# fmt: on
