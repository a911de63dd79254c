"""The flags that say how engines are timed and where, and the files that a job reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner.backends import Registration, traits_of
from tuner.core.flag import Role, flag
from tuner.core.flag_kinds import Choice, Devices, Joined, Number, Size
from tuner.data.options import DataOptions, TensorFile
from tuner.data.recording.reader import RecordedModel, read_models
from tuner.measure.objectives import OBJECTIVES, USUAL_STREAMS, Objective
from tuner.measure.timing.pairing import TimingEffort

_ONCE = Role.ONCE
_ADJUST = Role.ADJUSTABLE


# fmt: off
@dataclass(frozen=True, kw_only=True)
class MeasureOptions(DataOptions):
    """The objective, the effort and the devices. With the flags that it inherits, this is all that a job is given."""

    objective: str | None = flag("objective", Choice(OBJECTIVES.keys()), "What to improve. Default: latency.")
    inf_streams: int | None = flag("infStreams", Number(whole=True, least=1, most=256),
                                   "Requests under way at once, for throughput. Default: 4.")
    max_engine_size: int | None = flag(
        "maxEngineSize", Size(), "Reject engines above this size, such as 1.5G. A bare number is in MiB.", role=_ADJUST)
    warm_up: float = flag("warmUp", Number("MS"), "Run each engine this long before timing. Default: 200.", 200.0,
                          _ADJUST)
    duration: float = flag("duration", Number("SECONDS"),
                           "Time a promising route for at least this long. Default: 1.", 1.0, _ADJUST)
    iterations: int = flag("iterations", Number(whole=True, least=1, most=1e6),
                           "Time a promising route against the default at least this often. Default: 20.", 20, _ADJUST)

    devices: tuple[int, ...] = flag("devices", Devices(), "Start one local worker on each of these GPUs.", (), _ONCE)
    scheduler: str | None = flag("scheduler", Joined("ADDRESS"), "Use this Dask scheduler's workers.", role=_ONCE)
# fmt: on

    @property
    def traits(self) -> Registration:
        return traits_of(self.backend)

    @property
    def objective_name(self) -> str:
        return self.objective or ("throughput" if (self.inf_streams or 1) > 1 else "latency")

    @property
    def goal(self) -> Objective:
        return OBJECTIVES[self.objective_name]

    @property
    def streams(self) -> int:
        return self.inf_streams or USUAL_STREAMS

    @property
    def effort(self) -> TimingEffort:
        return TimingEffort(self.warm_up, math.ceil(self.iterations * self.goal.pair_share), self.duration)


def input_paths(settings: MeasureOptions) -> dict[str, list[Path]]:
    """The files whose content decides a sweep's results, by their role."""
    function = settings.accuracy_function
    named: dict[str, list[Path | None]] = {
        "model": [settings.model],
        "recording": [settings.recording],
        "engine": [settings.load_engine],
        "workload data": [settings.data],
        "samples": _by_name(settings.load_inputs),
        "references": _by_name(settings.load_ref_outputs),
        "labels": _by_name(settings.load_labels),
        "plugins": [*settings.static_plugins, *settings.dynamic_plugins, *settings.plugins_to_serialize],
        "lean runtime": [settings.lean_dll_path],
        "custom operators": [*settings.custom_ops],
        "accuracy function": [function.file if function else None],
    }
    present = {role: [path for path in paths if path] for role, paths in named.items()}
    return {role: paths for role, paths in present.items() if paths}


def recorded_models(settings: MeasureOptions) -> list[RecordedModel]:
    """The files that a recording names, which decide results too. Only the user's machine can tell where they are."""
    if settings.recording is None:
        return []
    return read_models(settings.recording)


def _by_name(samples: Iterable[Iterable[TensorFile]]) -> list[Path | None]:
    """So that the fingerprint tells which tensor has which content, in whatever order they were written."""
    return [file.path for sample in samples for file in sorted(sample, key=lambda file: file.name or "")]
