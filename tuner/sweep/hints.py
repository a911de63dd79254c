"""What to expect of single values before they are built, from the graph, the default's profile and the back end."""

from tuner.measure.messages import Prepared
from tuner.store.history import History

_USUAL_SAVING = 0.4
"""Of a region's time, by any format. The search soon learns better."""
_MAX_LOSS = 1e6


def gather_hints(history: History, prepared: Prepared) -> dict[str, dict[str, float]]:
    costs = prepared.offer.build_costs
    hints = {f"{name}={value}": {"cost": cost} for name, values in costs.items() for value, cost in values.items()}
    measured = history.default.trial.parts if history.default else {}
    whole_of = {part: region for region in prepared.regions for part in region.parts}
    for region in (region for region in prepared.regions if region.name in history.baseline):
        for value in region.formats:
            hint = hints.setdefault(f"{region.name}={value}", {})
            if not history.settings.goal.of_size:
                hint["saving"] = _USUAL_SAVING * measured.get(region.name, region.share)
            if value in region.losses:
                hint["loss"] = min(history.gate.share(region.losses[value]), _MAX_LOSS)
            elif (whole := whole_of.get(region.name)) and value in whole.losses:
                hint["loss"] = min(history.gate.share(whole.losses[value]), _MAX_LOSS) / len(whole.parts)
    return hints
