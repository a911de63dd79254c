"""The way into this package: the precision knobs of one run, with all that its routes can ask for made ready."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from routes.expression import matching_knobs
from routes.knobs import Knob, Knobs
from tuner.backends.precision import PrecisionTraits, Scheme
from tuner.core.errors import BuildError, TunerError
from tuner.precision.calibrated_model import CalibratedModel, Samples, Target
from tuner.precision.conversion import write_model
from tuner.precision.coverage import weight_notes
from tuner.precision.format_choice import choose_formats
from tuner.precision.formats import Formats, assign, supported_formats
from tuner.precision.model_regions import ModelRegions
from tuner.precision.network import Network
from tuner.precision.region import WHOLE_MODEL_KNOBS, Region, with_named
from tuner.precision.request import PrecisionRequest
from tuner.precision.sensitivity import Judge, Sensitivity, affordable_runs
from tuner.precision.unchecked import checked_parts, unchecked_notes

_TYPICAL = "int8"
"""Every back end has it. It decides which regions are split, and shows which compiler knobs conversion brings in."""


@dataclass
class PrecisionKnobs:
    """What precision adds to a run's space."""

    knobs: Knobs = field(default_factory=Knobs)
    searched: list[str] = field(default_factory=list)
    """The knobs that vary even where the expression leaves them out."""
    regions: list[Region] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class PrecisionSpace:
    """Cuts the model into regions on being made. `prepare` does the rest, and is needed only where `is_used`."""

    def __init__(self, model: Path, traits: PrecisionTraits, request: PrecisionRequest) -> None:
        self._model = model
        self._traits = traits
        self._request = request
        self._formats, self._notes = choose_formats(traits, request)
        self._model_regions = ModelRegions(model, traits, self._formats, request.scope)
        self._regions = list(self._model_regions.regions.values())
        self._searched = self._listed_names()
        network = self._model_regions.network
        self._whole_model = _whole_model_knobs(network, self._formats)
        self._listed_whole_model = _whole_model_knobs(network, supported_formats(traits))
        """`tuner knobs` lists these, so a route may name them even where its formats leave them idle."""
        self.has_regions = bool(self._searched)
        if self.has_regions and request.search:
            in_regions = {node for region in self._regions for node in region.nodes}
            self._notes += weight_notes(network, in_regions, converts_ties=Scheme.LOOKUP in traits.schemes)
        self.is_named = bool(self._named_knobs())
        """Whether the request names any of these knobs."""
        self.is_used = request.search or self.is_named

    def why_no_regions(self) -> str:
        if any(region.is_listed for region in self._regions):
            return f"No operator of {self._model.name} can be had in {' or '.join(self._formats)}."
        return f"{self._model.name} has nothing to convert: {self._model_regions.why_none()}."

    def require_regions(self, must_search: bool) -> None:
        """Raises TunerError where the model has none, and they are to be searched or the request names one."""
        if self.has_regions or self.is_named:
            return
        if must_search:
            fix = "Leave out --tunePrecision"
        elif self._request.names_precision:
            fix = "Leave out the -precision: knobs"
        else:
            return
        raise TunerError(f"{self.why_no_regions()} {fix}, or give the model as it was exported in float32.")

    @property
    def is_searched(self) -> bool:
        """Whether routes may differ in some precision knob. One that the user has fixed is their own choice."""
        varied = [term.name for term in self._request.terms if term.varies]
        return self._request.search or bool(varied and matching_knobs(varied, self._all_knobs()))

    def knobs(self) -> PrecisionKnobs:
        """Before `prepare`, the regions are whole and have no hints."""
        found = PrecisionKnobs(self._all_knobs(), regions=self._regions)
        if self._request.search:
            found.searched = self._searched + [knob.name for knob in self._whole_model]
        if self.is_used:
            found.notes = self._notes + self._model_regions.notes
            if not self.has_regions:
                found.notes.append(self.why_no_regions())
        return found

    def prepare(
        self,
        samples: Samples,
        folder: Path,
        judge: Judge | None,
        seconds: float = math.inf,
        target: Target | None = None,
    ) -> None:
        """Calibrate into the folder, from which `write_model` then converts.

        With a judge, also split the lossiest regions, if that is likely to take no more than these seconds.
        """
        calibrated, usable = self._calibrate(samples, folder, target)
        if judge and self._request.search and usable:
            self._split(typical_first(usable)[0], judge, affordable_runs(calibrated, judge, seconds), seconds)

    def typical_models(self, prepared: Path, folder: Path, kept: Path | None = None) -> list[Path]:
        """The model with every region converted, or nothing where that cannot be had."""
        # Stored routes allow every format, and must not bring in knobs that the sweep did not begin with.
        asked = replace(self._request, stored_knobs=())
        if not (asked.takes_any_format or asked.names_format(_TYPICAL)):
            return []
        route = {}
        for region in self._regions:
            if region.is_listed and _TYPICAL in region.formats:
                route[region.name] = _TYPICAL
        if not route:
            return []
        try:
            return [write_model(self._model, prepared, self._traits, route, folder, self._request.scope, kept)]
        except BuildError:
            return []

    def uncalibrated_models(self, prepared: Path, folder: Path) -> list[Path]:
        """As `typical_models`, in place of `prepare` where there are no samples."""
        if _TYPICAL in self._formats:
            CalibratedModel(self._model_regions, [_TYPICAL], samples=tuple, folder=prepared)
        return self.typical_models(prepared, folder)

    def _calibrate(self, samples: Samples, folder: Path, target: Target | None) -> tuple[CalibratedModel, list[str]]:
        """Also gives the formats that turn out to be usable."""
        request = self._request
        wanted = list(self._formats)
        if not request.takes_any_format:
            wanted = [name for name in wanted if request.names_format(name)]
        calibrated = CalibratedModel(self._model_regions, wanted, samples, folder, target)
        refusals = calibrated.plan.refusals
        usable = [name for name in wanted if name not in refusals]
        self._notes += calibrated.notes
        for name, reason in refusals.items():
            if request.names_format(name) or not usable:
                raise TunerError(reason)
            self._notes.append(f"Not searched: {reason}")
        self._regions = calibrated.regions
        self._searched = self._listed_names()
        self._leave_out(calibrated.unchecked)
        self._whole_model = _whole_model_knobs(calibrated.network, {name: self._formats[name] for name in usable})
        return calibrated, usable

    def _leave_out(self, unchecked: Mapping[str, str]) -> None:
        """A search would convert these nodes at no cost that it can see. Only a region that is named may hold them."""
        by_name = {region.name: region for region in self._regions}
        named = self._named_knobs()
        if self._request.search:
            searched = []
            for name in self._searched:
                searched += [name] if name in named else checked_parts(name, by_name, unchecked)
            self._searched = searched
        offered = [by_name[name] for name in (*self._searched, *named) if name in by_name]
        self._notes += unchecked_notes(unchecked, offered)

    def _split(self, value: str, judge: Judge, runs: int, seconds: float) -> None:
        # The regions that the request names are searched as it says, and so are never split.
        named = set(self._named_knobs())
        whole = [name for name in self._searched if name in named]
        divisible = [name for name in self._searched if name not in named]
        sensitivity = Sensitivity(self._regions, judge)
        self._searched = whole + sensitivity.split(divisible, value, runs, seconds)
        self._regions = sensitivity.regions

    def _listed_names(self) -> list[str]:
        return [region.name for region in self._regions if region.is_listed and region.formats]

    def _named_knobs(self) -> list[str]:
        return matching_knobs(self._request.names, self._all_knobs())

    def _all_knobs(self) -> Knobs:
        by_name = {region.name: region for region in self._regions}
        knobs = [by_name[name].knob for name in self._searched]
        knobs += self._whole_model
        return with_named(Knobs(knobs), self._regions, self._request.names, idle=self._listed_whole_model)


def _whole_model_knobs(network: Network, formats: Formats) -> list[Knob]:
    """Those that can change what these formats make of the network."""
    heeded = []
    for rewrites in formats.values():
        for rewrite in assign(rewrites, network.operators.values()):
            heeded += rewrite.knobs(network)
    return [knob for knob in WHOLE_MODEL_KNOBS.values() if knob in heeded]


def typical_first(formats: Iterable[str]) -> list[str]:
    return sorted(formats, key=lambda name: name != _TYPICAL)
