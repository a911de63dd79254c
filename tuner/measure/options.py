"""What jobs read of the settings, and the files that those name."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner.backends import Registration, traits_of
from tuner.backends.options import BackendOptions
from tuner.data.options import DataOptions, TensorFile
from tuner.measure.objectives import OBJECTIVES, USUAL_STREAMS, Objective
from tuner.measure.timing.pairing import TimingEffort


@dataclass(frozen=True, kw_only=True)
class MeasureOptions(BackendOptions, DataOptions):
    """What to measure, where, and for how long."""

    model: Path | None
    load_engine: Path | None
    workload: str | None
    size: str | None
    data: Path | None
    warm_up: float
    duration: float
    iterations: int
    objective: str | None
    inf_streams: int | None
    trial_time_out: float | None
    devices: tuple[int, ...]
    scheduler: str | None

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


def _by_name(samples: Iterable[Iterable[TensorFile]]) -> list[Path | None]:
    """So that the fingerprint tells which tensor has which content, in whatever order they were written."""
    return [file.path for sample in samples for file in sorted(sample, key=lambda file: file.name or "")]
