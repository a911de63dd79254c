"""What each region loses when it alone is converted, and which regions are worth splitting. Nothing is built.

All that has been measured is recorded in the regions, so the work can stop anywhere and go on in another job.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tuner.core.errors import BuildError, EngineError
from tuner.data.accuracy.result import Accuracy
from tuner.precision.calibrated_model import CalibratedModel
from tuner.precision.region import Region

MAX_SEARCHED_REGIONS = 32
"""Twice the most that are listed. Each further knob costs the search builds."""
MAX_SECONDS = 30
"""For splitting. By an estimate and not by the clock, so that one command always searches the same regions."""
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
    """Measures the model on a few samples, with some regions converted."""

    losses: Callable[[Mapping[str, str]], Accuracy]
    """Takes each region's format. Raises BuildError or EngineError."""
    share: Callable[[Accuracy], float]
    """Of ε."""
    samples: int


class Sensitivity:
    """Fills in the regions' losses."""

    def __init__(self, regions: Iterable[Region], judge: Judge) -> None:
        self._regions = {}
        for region in regions:
            own = replace(region, losses=dict(region.losses), measured_with=dict(region.measured_with))
            self._regions[region.name] = own
        self._judge = judge
        self._unrunnable: set[str] = set()

    @property
    def regions(self) -> list[Region]:
        return list(self._regions.values())

    def split(self, whole: Sequence[str], value: str, runs: int, seconds: float = math.inf) -> list[str]:
        """The regions to search in place of these, going by their losses in one format, within so many runs.

        No region is measured or split after that many seconds, as a busy machine is far slower than was estimated.
        """
        ends = time.monotonic() + seconds
        searched = list(whole)
        runs -= len(whole) + 1
        could_split = any(self._is_divisible(name, runs) for name in whole)
        if not could_split:
            return searched
        names = self._having(whole, value)
        if len(names) > 1:
            self._measure(names, value)
            if _is_harmless(self._share(names[0], value)):
                return searched
        shares = {}
        for region in whole:
            if time.monotonic() > ends:
                return searched
            shares[region] = self._share_alone(region, value)
        # Where everything fits at once, there is no ε to save.
        while sum(shares.values()) > 1 and time.monotonic() <= ends:
            name = self._worth_splitting(shares, runs)
            if name is None:
                break
            parts = self._regions[name].parts
            runs -= len(parts)
            index = searched.index(name)
            searched[index : index + 1] = parts
            del shares[name]
            for part in parts:
                shares[part] = self._share_alone(part, value)
        return searched

    def measure(self, searched: Sequence[str], formats: Sequence[str], seconds: float = math.inf) -> bool:
        """Whether nothing is left to measure. No run starts after that many seconds, but for the first."""
        ends = time.monotonic() + seconds
        has_measured = False
        for names, value in self._wanted(searched, formats):
            if has_measured and time.monotonic() >= ends:
                return False
            if self._measure(names, value):
                has_measured = True
        return True

    def _wanted(self, searched: Sequence[str], formats: Sequence[str]) -> Iterator[tuple[list[str], str]]:
        """Each format as a whole, then each region alone, those with most work first."""
        by_work = sorted(searched, key=lambda name: -self._regions[name].share)
        for value in formats:
            names = self._having(by_work, value)
            if names and not any(value in self._regions[name].losses for name in names):
                yield names, value
        for value in formats:
            for name in self._having(by_work, value):
                if self._needs_its_own_run(name, value, is_likeliest=value == formats[0]):
                    yield [name], value

    def _needs_its_own_run(self, name: str, value: str, is_likeliest: bool) -> bool:
        """The likeliest format is never given up, as one region may account for all its loss."""
        region = self._regions[name]
        if value not in region.losses:
            return True
        if value not in region.measured_with:
            return False
        share = self._share(name, value)
        is_hopeless = _MIN_HOPELESS_SHARE * region.measured_with[value] < share < math.inf
        if is_hopeless and not is_likeliest:
            return False
        return not _is_harmless(share)

    def _worth_splitting(self, shares: dict[str, float], runs: int) -> str | None:
        room = min(MAX_SEARCHED_REGIONS + 1 - len(shares), runs)
        for name in sorted(shares, key=lambda name: -shares[name]):
            if shares[name] > _MIN_SHARE_OF_EPSILON and self._is_divisible(name, room):
                return name
        return None

    def _is_divisible(self, name: str, most_parts: int) -> bool:
        region = self._regions[name]
        is_large = region.share >= _MIN_SHARE_OF_WORK * len(region.parts)
        return is_large and 0 < len(region.parts) <= most_parts

    def _share_alone(self, name: str, value: str) -> float:
        """0 where it cannot be measured."""
        if value in self._regions[name].formats and self._measure([name], value):
            return self._share(name, value)
        return 0.0

    def _share(self, name: str, value: str) -> float:
        """Of ε, for the loss that the region has on record, and 0 where it has none."""
        losses = self._regions[name].losses.get(value)
        if losses is None:
            return 0.0
        share = self._judge.share(losses)
        return math.inf if math.isnan(share) else share

    def _having(self, names: Sequence[str], value: str) -> list[str]:
        return [name for name in names if value in self._regions[name].formats]

    def _measure(self, names: Sequence[str], value: str) -> bool:
        """Record the loss with all these regions converted. False where that cannot be run."""
        if value in self._unrunnable:
            return False
        try:
            losses = self._judge.losses(dict.fromkeys(names, value))
        except (BuildError, EngineError):
            # The reference runtime lacks some of a GPU's types.
            if len(names) == 1:
                self._unrunnable.add(value)
            return False
        for name in names:
            region = self._regions[name]
            region.losses[value] = losses
            region.measured_with.pop(value, None)
            if len(names) > 1:
                region.measured_with[value] = len(names)
        return True


def affordable_runs(model: CalibratedModel, judge: Judge, seconds: float) -> int:
    weight_bytes = sum(path.stat().st_size for path in model.folder.glob("*.bin"))
    seconds_per_run = (
        _SECONDS_PER_MODEL
        + model.node_count * _SECONDS_PER_NODE
        + weight_bytes * _SECONDS_PER_WEIGHT_BYTE
        + model.multiplications * judge.samples * _SECONDS_PER_MULTIPLICATION
    )
    return int(min(seconds, MAX_SECONDS) / seconds_per_run)


def _is_harmless(share_of_epsilon: float) -> bool:
    # No loss at all says little: it may be that none of a few answers has changed.
    return 0 < share_of_epsilon <= _MAX_HARMLESS_SHARE
