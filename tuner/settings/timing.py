"""The part of the table that says how engines are timed, and where."""

from dataclasses import dataclass

from tuner.settings.flag import Role, flag
from tuner.settings.kinds import Devices, Joined, Number

_ONCE = Role.ONCE


# fmt: off
@dataclass(frozen=True, kw_only=True)
class TimingSettings:
    """Effort and devices."""

    warm_up: float = flag("warmUp", Number("MS"), "Run each engine this long before timing. Default: 200.", 200.0)
    duration: float = flag("duration", Number("SECONDS"), "Time a contender for at least this long. Default: 1.", 1.0)
    iterations: int = flag("iterations", Number(whole=True, least=1, most=1e6),
                           "Time a contender in at least this many pairs. Default: 20.", 20)

    devices: tuple[int, ...] = flag("devices", Devices(), "Start one local worker on each of these GPUs.", (), _ONCE)
    scheduler: str | None = flag("scheduler", Joined("ADDRESS"), "Use this Dask scheduler's workers.", role=_ONCE)
# fmt: on
