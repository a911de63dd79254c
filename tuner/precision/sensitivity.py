"""What each region loses when it alone is converted, and which regions are worth splitting. Nothing is built."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.core.errors import BuildError, EngineError
from tuner.data.accuracy.result import Accuracy
from tuner.graph.ir_model import save_graph
from tuner.precision.calibrated_model import CalibratedModel
from tuner.precision.conversion import convert
from tuner.precision.formats import Formats

MAX_SEARCHED_REGIONS = 32
"""Twice the most that are listed. Each further knob costs the search builds."""
MAX_SECONDS = 30
"""A few builds' worth. By an estimate and not by the clock, so that one command always searches the same regions."""
MAX_SECONDS_UNSPLIT = 300
"""For a model too large for that. Each run still costs a fraction of the build that it saves."""
_MIN_SHARE_OF_EPSILON = 0.25
"""A region that loses less fits or does not fit much as a whole."""
_MIN_SHARE_OF_WORK = 0.01
"""For the average part. Below this, timing cannot tell what a part gains."""
_MAX_HARMLESS_SHARE = 0.35
"""Of ε, with every region converted. Such a format needs no choice of regions, even if other samples lose 2.8× more."""
_MIN_HOPELESS_SHARE = 2.0
"""Of ε, for the average region. Hardly any region would then fit, even alone."""

# Rough costs of converting, opening and running a model on a laptop's CPU.
_SECONDS_PER_MODEL = 0.01
_SECONDS_PER_NODE = 3e-4
_SECONDS_PER_WEIGHT_BYTE = 1e-9
_SECONDS_PER_MULTIPLICATION = 2e-11


@dataclass(frozen=True)
class Judge:
    """Measures converted models on a few samples."""

    losses: Callable[[Path], Accuracy]
    """Raises EngineError."""
    share: Callable[[Accuracy], float]
    """Of ε."""
    samples: int
    seconds: float = math.inf
    """What the sweep's time limit can spare."""


class Sensitivity:
    """Spends its time on each format as a whole, on the first for every region, on parts, then on the others."""

    def __init__(self, model: CalibratedModel, formats: Formats, judge: Judge) -> None:
        self.regions = {region.name: replace(region, losses={}, measured_with={}) for region in model.regions}
        self._model = model
        self._formats = formats
        self._judge = judge
        self._seconds_per_run = _seconds_per_run(model, judge)
        self._runs_left = int(MAX_SECONDS / self._seconds_per_run)
        self._unrunnable: set[str] = set()

    def refine(self, whole: Sequence[str], formats: Sequence[str]) -> list[str]:
        """The regions to search in place of these. The first of `formats` decides which are split."""
        first = formats[0]
        if len(whole) + len(formats) > self._runs_left:
            self._measure_by_the_clock(whole, first)
            return list(whole)
        is_harmless = _is_harmless(self._measure_together(whole, first))
        undecided = [value for value in formats[1:] if self._needs_a_run_for_each(whole, value)]
        searched = list(whole)
        if not is_harmless:
            searched = self._measure_and_split(whole, first)
        for value in undecided:
            # Whole regions say nearly as much as their parts, in far fewer runs.
            has_time_for_parts = len(searched) * len(undecided) <= self._runs_left
            for name in searched if has_time_for_parts else whole:
                self._measure_alone(name, value)
        return searched

    def _measure_by_the_clock(self, names: Sequence[str], value: str) -> None:
        """Those with most work first. No region changes, so here the clock may decide."""
        ends = time.monotonic() + min(MAX_SECONDS_UNSPLIT, self._judge.seconds)
        self._runs_left = len(names)
        for name in sorted(names, key=lambda name: -self.regions[name].share):
            if time.monotonic() + self._seconds_per_run > ends:
                return
            self._measure_alone(name, value)

    def _measure_and_split(self, whole: Sequence[str], value: str) -> list[str]:
        searched = list(whole)
        shares = {name: self._measure_alone(name, value) for name in whole}
        # Where everything fits at once, there is no ε to save.
        while sum(shares.values()) > 1:
            name = self._worth_splitting(shares)
            if name is None:
                break
            parts = self.regions[name].parts
            index = searched.index(name)
            searched[index : index + 1] = parts
            del shares[name]
            for part in parts:
                shares[part] = self._measure_alone(part, value)
        return searched

    def _worth_splitting(self, shares: dict[str, float]) -> str | None:
        room = min(MAX_SEARCHED_REGIONS + 1 - len(shares), self._runs_left)
        for name in sorted(shares, key=lambda name: -shares[name]):
            region = self.regions[name]
            is_lossy = shares[name] > _MIN_SHARE_OF_EPSILON
            is_large = region.share >= _MIN_SHARE_OF_WORK * len(region.parts)
            if is_lossy and is_large and 0 < len(region.parts) <= room:
                return name
        return None

    def _needs_a_run_for_each(self, names: Sequence[str], value: str) -> bool:
        share = self._measure_together(names, value)
        is_hopeless = _MIN_HOPELESS_SHARE * len(self._having(names, value)) < share < math.inf
        return not (_is_harmless(share) or is_hopeless)

    def _measure_together(self, names: Sequence[str], value: str) -> float:
        """The loss with all these regions converted, as a share of ε, and 0 where that was not measured."""
        names = self._having(names, value)
        if len(names) < 2:
            return 0.0
        losses = self._losses(dict.fromkeys(names, value))
        if losses is None:
            return 0.0
        for name in names:
            self.regions[name].losses[value] = losses
            self.regions[name].measured_with[value] = len(names)
        return self._judge.share(losses)

    def _measure_alone(self, name: str, value: str) -> float:
        """Its loss as a share of ε, and 0 where that was not measured."""
        region = self.regions[name]
        if value not in region.formats or value in self._unrunnable:
            return 0.0
        losses = self._losses({name: value})
        if losses is None:
            # The reference runtime lacks some of a GPU's types.
            self._unrunnable.add(value)
            return 0.0
        region.losses[value] = losses
        region.measured_with.pop(value, None)
        share = self._judge.share(losses)
        return math.inf if math.isnan(share) else share

    def _having(self, names: Sequence[str], value: str) -> list[str]:
        return [name for name in names if value in self.regions[name].formats]

    def _losses(self, values: dict[str, str]) -> Accuracy | None:
        if not self._runs_left:
            return None
        self._runs_left -= 1
        path = self._model.folder / "alone.onnx"
        try:
            save_graph(convert(self._model.plan, self._model.folder, self._formats, values), path)
            return self._judge.losses(path)
        except (BuildError, EngineError):
            return None
        finally:
            path.unlink(missing_ok=True)


def _is_harmless(share_of_epsilon: float) -> bool:
    # No loss at all says little: it may be that none of a few answers has changed.
    return 0 < share_of_epsilon <= _MAX_HARMLESS_SHARE


def _seconds_per_run(model: CalibratedModel, judge: Judge) -> float:
    weight_bytes = sum(path.stat().st_size for path in model.folder.glob("*.bin"))
    return (
        _SECONDS_PER_MODEL
        + model.node_count * _SECONDS_PER_NODE
        + weight_bytes * _SECONDS_PER_WEIGHT_BYTE
        + model.multiplications * judge.samples * _SECONDS_PER_MULTIPLICATION
    )
