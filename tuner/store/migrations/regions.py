"""The region names in older files that no signature leads to, as today's regions."""

from collections.abc import Collection

from tuner.backends.families import PRECISION
from tuner.execution.protocol import Job
from tuner.measure.job_queue import answer_of
from tuner.measure.service import Measurer
from tuner.precision.region import CALIBRATION
from tuner.settings import Settings
from tuner.store.region_names import regions_within
from tuner.store.rules import Rules

_FIRST_REGIONS = "tuner.store.migrations.first_regions:run"


def successors(names: Collection[str], rules: Rules, measurer: Measurer[Settings]) -> dict[str, tuple[str, ...]]:
    """For each of these knobs that only an earlier release had, the regions that hold its operators now.

    The second release kept the first's names for the same operators, so one listing serves the files of both.
    """
    stored = [name for name in names if name.startswith(PRECISION) and name != CALIBRATION.name]
    model = measurer.settings.model
    if rules.are_current or not stored or model is None:
        return {}
    request = {"model": str(model), "on_cpu": measurer.settings.traits.on_cpu}
    outcome = measurer.run(Job(_FIRST_REGIONS, request, {str(model): measurer.files[str(model)]}))
    measurer.executor.discard(outcome)
    first = answer_of(outcome, dict[str, list[str]])

    regions = measurer.prepared.regions
    known = {region.name for region in regions}
    found = {}
    for name in stored:
        # The second release added underscores to a name of its own that the first had given to other operators.
        own_name = name.rstrip("_")
        if name in first:
            found[name] = regions_within(first[name], regions)
        elif own_name in first and own_name in known and name not in known:
            found[name] = (own_name,)
    return found
