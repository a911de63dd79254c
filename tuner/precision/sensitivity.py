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
MAX_SECONDS = 30
"""By an estimate and not by the clock, so that one command always searches the same regions."""
MAX_SECONDS_UNSPLIT = 300
"""For a model too large for that. Each run still costs a fraction of the build that it saves."""
_MIN_SHARE_OF_EPSILON = 0.25
"""A region that loses less fits or does not fit much as a whole."""
_MIN_SHARE_OF_WORK = 0.01
"""For the average part. Below this, timing cannot tell what a part gains."""
_MAX_HARMLESS_SHARE = 0.35
"""Of ε, with every region converted. Such a format needs no choice of regions, even if other samples lose more."""
_MIN_HOPELESS_SHARE = 2.0
"""Of ε, for the average region."""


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

    def __init__(self, prepared: CalibratedModel, formats: Formats, judge: Judge) -> None:
        self.regions = {region.name: replace(region, losses={}, measured_with={}) for region in prepared.regions}
        self._plan, self._folder, self._formats, self._judge = prepared.plan, prepared.folder, formats, judge
        self._seconds_each = _seconds(prepared, judge)
        self._runs_left = int(MAX_SECONDS / self._seconds_each)
        self._unrunnable: set[str] = set()

    def refine(self, searched: Sequence[str], formats: Sequence[str]) -> list[str]:
        """The regions to search in place of these. The first of `formats` decides which are split."""
        if len(searched) + len(formats) > self._runs_left:
            self._measure_unsplit(searched, formats[0])
            return list(searched)
        names = list(searched)
        is_settled = self._settles_at_once(names, formats[0], may_be_hopeless=False)
        others = [value for value in formats[1:] if not self._settles_at_once(names, value, may_be_hopeless=True)]
        shares = {} if is_settled else {name: self._measure(name, formats[0]) for name in searched}
        # Where everything fits at once, there is no ε to save.
        while sum(shares.values()) > 1 and (name := self._worth_splitting(shares)):
            parts = self.regions[name].parts
            names[names.index(name) : names.index(name) + 1] = parts
            del shares[name]
            shares.update((part, self._measure(part, formats[0])) for part in parts)
        for value in others:
            # Whole regions say nearly as much as their parts, in far fewer runs.
            for name in names if len(names) * len(others) <= self._runs_left else searched:
                self._measure(name, value)
        return names

    def _measure_unsplit(self, names: Sequence[str], value: str) -> None:
        """Those with most work first. No region changes, so here the clock may decide."""
        ends = time.monotonic() + min(MAX_SECONDS_UNSPLIT, self._judge.seconds)
        self._runs_left = len(names)
        for name in sorted(names, key=lambda name: -self.regions[name].share):
            if time.monotonic() + self._seconds_each > ends:
                return
            self._measure(name, value)

    def _worth_splitting(self, shares: dict[str, float]) -> str | None:
        room = min(MAX_SEARCHED_REGIONS + 1 - len(shares), self._runs_left)
        for name in sorted(shares, key=lambda name: -shares[name]):
            region = self.regions[name]
            is_large = region.share >= _MIN_SHARE_OF_WORK * len(region.parts)
            if shares[name] > _MIN_SHARE_OF_EPSILON and is_large and 0 < len(region.parts) <= room:
                return name
        return None

    def _settles_at_once(self, names: Sequence[str], value: str, may_be_hopeless: bool) -> bool:
        """Measure all these regions converted together, and say whether that makes a run for each needless."""
        regions = [self.regions[name] for name in names if value in self.regions[name].formats]
        if len(regions) < 2 or (losses := self._losses({region.name: value for region in regions})) is None:
            return False
        share = self._judge.share(losses)
        is_hopeless = may_be_hopeless and _MIN_HOPELESS_SHARE * len(regions) < share < math.inf
        for region in regions:
            region.losses[value], region.measured_with[value] = losses, len(regions)
        # That none of a few answers has changed says little.
        return 0 < share <= _MAX_HARMLESS_SHARE or is_hopeless

    def _measure(self, name: str, value: str) -> float:
        """Its loss as a share of ε, and 0 where that was not measured."""
        region = self.regions[name]
        if value not in region.formats or value in self._unrunnable:
            return 0.0
        if (losses := self._losses({name: value})) is None:
            # The reference runtime lacks some of a GPU's types.
            self._unrunnable.add(value)
            return 0.0
        region.losses[value] = losses
        region.measured_with.pop(value, None)
        share = self._judge.share(losses)
        return math.inf if math.isnan(share) else share

    def _losses(self, route: dict[str, str]) -> Accuracy | None:
        if not self._runs_left:
            return None
        self._runs_left -= 1
        path = self._folder / "alone.onnx"
        try:
            save_graph(convert(self._plan, self._folder, self._formats, route), path)
            return self._judge.losses(path)
        except (BuildError, EngineError):
            return None
        finally:
            path.unlink(missing_ok=True)


def _seconds(prepared: CalibratedModel, judge: Judge) -> float:
    """To convert, open and run one model on a laptop's CPU."""
    weights = sum(path.stat().st_size for path in prepared.folder.glob("*.bin"))
    return 0.01 + prepared.node_count * 3e-4 + weights * 1e-9 + prepared.multiplications * judge.samples * 2e-11
