"""From the settings to the precision knobs of a run, with everything prepared that its routes can ask for."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from routes.expression import literal_names, named_knobs
from routes.knobs import Knobs
from tuner.backends.families import BACKEND_FAMILIES
from tuner.backends.options import BackendOptions
from tuner.backends.precision import PrecisionTraits
from tuner.core.errors import BuildError, TunerError
from tuner.precision.formats import FLAGS, FORMATS, Formats, offered
from tuner.precision.listing import Listing
from tuner.precision.preparation import Preparation, Samples
from tuner.precision.region import CALIBRATION, Region, with_named
from tuner.precision.rewriting import assign, rewrite
from tuner.precision.sensitivity import Judge, Sensitivity

_TYPICAL = "int8"
"""The format that decides which regions are split, and that shows which of a compiler's knobs conversion brings in."""


@dataclass
class Offer:
    """The precision knobs of one run."""

    knobs: Knobs = field(default_factory=Knobs)
    searched: list[str] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def may_name_regions(settings: BackendOptions) -> bool:
    names = literal_names(settings.expression)
    return settings.tune_precision or not all(
        name.lower().startswith(BACKEND_FAMILIES) and "|" not in name for name in names
    )


class Offering:
    """Lists the knobs on being made. `prepare` does the rest, and is needed only where `is_used`."""

    def __init__(self, model: Path, traits: PrecisionTraits, settings: BackendOptions) -> None:
        self._model, self._traits, self._settings = model, traits, settings
        self._expression = re.sub(r"(?<!\S)#.*", "", settings.expression)
        self._named = [name for name in FORMATS if re.search(rf"[=\[|]\s*{name}\b", self._expression, re.IGNORECASE)]
        self._notes: list[str] = []
        self.listing = Listing(model, traits, self._formats())
        self._regions = list(self.listing.regions.values())
        self._searched = [each.name for each in self._regions if each.is_listed and each.formats]
        operators = self.listing.network.operators.values()
        self._clips = any(way.clips for row in self.listing.formats.values() for way in assign(row, operators))
        self.has_regions = bool(self._searched)
        self.is_named = bool(named_knobs(self._expression, self._knobs()))
        self.is_used = settings.tune_precision or self.is_named

    def why_none(self) -> str:
        if any(region.is_listed for region in self._regions):
            return f"No operator of {self._model.name} can be had in {' or '.join(self.listing.formats)}."
        return f"{self._model.name} has nothing to convert: {self.listing.why_none()}."

    def offer(self) -> Offer:
        searched = self._searched + [CALIBRATION.name] * self._clips if self._settings.tune_precision else []
        notes = self._notes + self.listing.notes if self.is_used else []
        notes += [self.why_none()] if self.is_used and not self.has_regions else []
        return Offer(self._knobs(), searched, self._regions, notes)

    def prepare(self, samples: Samples, folder: Path, judge: Judge | None) -> None:
        is_open = self._settings.tune_precision or re.search(r"=\[?\*", self._expression)
        wanted = [name for name in self.listing.formats if is_open or name in self._named]
        prepared = Preparation(self.listing, wanted, samples, folder)
        refusals, self._regions = prepared.plan.refusals, prepared.regions
        usable = [name for name in wanted if name not in refusals]
        if refused := [name for name in refusals if name in self._named or not usable]:
            raise TunerError(refusals[refused[0]])
        self._notes += [*prepared.notes, *(f"Not searched: {reason}" for reason in refusals.values())]
        self._searched = [each.name for each in self._regions if each.is_listed and each.formats]
        self._clips &= any(way.clips for name in usable for way in self.listing.formats[name])
        if judge and self._settings.tune_precision:
            # The regions that the expression names are searched as it says.
            own = set(named_knobs(self._expression, self._knobs()))
            sensitivity = Sensitivity(prepared, self.listing.formats, judge)
            order = sorted(usable, key=lambda name: name != _TYPICAL)
            free = sensitivity.refine([name for name in self._searched if name not in own], order)
            self._searched = [name for name in self._searched if name in own] + free
            self._regions = list(sensitivity.regions.values())

    def uncalibrated(self, prepared: Path, folder: Path) -> list[Path]:
        """As `typical`, with no samples."""
        if _TYPICAL in self.listing.formats:
            Preparation(self.listing, [_TYPICAL], tuple, prepared)
        return self.typical(prepared, folder)

    def typical(self, prepared: Path, folder: Path) -> list[Path]:
        """The model with every region converted, where that can be had."""
        route = {each.name: _TYPICAL for each in self._regions if each.is_listed and _TYPICAL in each.formats}
        try:
            return [rewrite(self._model, prepared, self._traits, route, folder)] if route else []
        except BuildError:
            return []

    def _knobs(self) -> Knobs:
        by_name = {region.name: region for region in self._regions}
        knobs = Knobs([*(by_name[name].knob for name in self._searched), *[CALIBRATION] * self._clips])
        return with_named(knobs, self._regions, self._expression)

    def _formats(self) -> Formats:
        formats, flags = offered(self._traits), self._settings.format_flags
        if not (self._settings.tune_precision or self._named or "*" in self._expression):
            return formats
        limits, missing = self._traits.device(), {}
        for name in FORMATS:
            lacking = [
                limits.lacks[way.element.name] for way in formats.get(name, ()) if way.element.name in limits.lacks
            ]
            if lacking or name not in formats:
                missing[name] = lacking[0] if lacking else "this back end does not run it"
        usable = [name for name in formats if name not in missing]
        others = f"Choose from {', '.join(usable)}."
        for name in self._named:
            if name in missing and "precision" in self._expression.lower():
                raise TunerError(f"The route asks for {name}, but {missing[name]}. {others}")
        self._notes += limits.notes
        if flags and "--best" not in flags:
            idle = [
                f"{flag} asks for {FLAGS[flag][0]}, but {missing[FLAGS[flag][0]]}."
                for flag in flags
                if FLAGS[flag][0] in missing
            ]
            if len(idle) == len(flags):
                raise TunerError(f"{idle[0]} Give --tunePrecision to search {', '.join(usable)}.")
            self._notes += idle
            usable = [name for name in usable if name in self._named or any(name in FLAGS[flag] for flag in flags)]
        return {name: formats[name] for name in usable}
