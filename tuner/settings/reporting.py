"""The part of the table that asks about one engine: the one that a run delivers, or an existing one."""

from dataclasses import dataclass
from pathlib import Path

from tuner.core.flag import Role, flag
from tuner.core.flag_kinds import File, Number, Percentages, Switch

_ON, _FILE, _ONCE = Switch(), File(), Role.ONCE


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ReportingSettings:
    """Giving any of these runs the engine once more, on its own."""

    percentile: tuple[float, ...] = flag("percentile", Percentages(),
                                         "Show these percentiles of the engine's times.", (), _ONCE)
    avg_runs: int | None = flag("avgRuns", Number(whole=True, least=1), "Show the mean of each N runs.", role=_ONCE)
    time_deserialize: bool = flag("timeDeserialize", _ON, "Show how long it takes to load.", role=_ONCE)
    dump_profile: bool = flag("dumpProfile", _ON, "Show each layer's time.", role=_ONCE)
    dump_layer_info: bool = flag("dumpLayerInfo", _ON, "Show each layer's kind, tactic and ONNX nodes.", role=_ONCE)
    dump_output: bool = flag("dumpOutput", _ON, "Show its outputs on the timed sample.", role=_ONCE)
    dump_optimization_profile: bool = flag("dumpOptimizationProfile", _ON, "Show the shapes that it takes.", role=_ONCE)
    dump_raw_bindings_to_file: bool = flag(
        "dumpRawBindingsToFile", _ON,
        "Write each input and output to the current folder, as bytes.", role=_ONCE, writes=True)
    export_times: Path | None = flag("exportTimes", _FILE, "Write each run's time as JSON.", role=_ONCE, writes=True)
    export_profile: Path | None = flag("exportProfile", _FILE, "Write each layer's time as JSON.",
                                       role=_ONCE, writes=True)
    export_layer_info: Path | None = flag("exportLayerInfo", _FILE, "Write the layers as JSON.",
                                          role=_ONCE, writes=True)
    export_output: Path | None = flag("exportOutput", _FILE, "Write the outputs as JSON.", role=_ONCE, writes=True)
# fmt: on

    @property
    def asks_about_engine(self) -> bool:
        return any(getattr(self, name) for name in ReportingSettings.__annotations__)
