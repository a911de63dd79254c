"""All that `tuner report` knows of a sweep. The text, the JSON, the page and the table are views of it."""

import math
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context, Decimal
from functools import cached_property

from routes.effects import Effect, knob_effects
from tuner.core.plain import Plain, to_plain
from tuner.reports.failures import group_failures
from tuner.reports.ranking import Ranked, has_one_rule, pareto_front, rank
from tuner.reports.repick import confirm_command, has_losses
from tuner.reports.summary import summarise
from tuner.store.history import History
from tuner.sweep.resuming import continuation_of, resume_command

MAX_OFFERS = 5
_WORTH_OFFERING = 1.02


@dataclass(frozen=True)
class Offer:
    """What a looser ε would buy."""

    epsilon: float
    route: Ranked


class SweepReport:
    """A sweep's summary, ranking and failures."""

    def __init__(self, history: History, picked_again: bool = False) -> None:
        self.history, self.picked_again = history, picked_again
        self.summary = summarise(history)
        if history.is_foreign and (continuation := continuation_of(history.path)).is_file():
            note = f"This sweep was continued in {continuation}, which has the later results."
            self.summary = replace(self.summary, notes=(*self.summary.notes, note))
        self.routes = rank(history)
        self.front = pareto_front(self.routes)
        self.failures = group_failures(self.routes)
        picked = None if self.summary.route is None else history.baseline.derive(self.summary.route)
        self.pick = next((each for each in self.routes if picked is not None and each.route == picked), None)
        self.has_one_rule = has_one_rule(history.gate)
        is_unchecked = not has_losses(history) and history.header.reference in (None, "none")
        self.rule = None if is_unchecked else history.gate.describe()

    @property
    def next_step(self) -> tuple[str, str] | None:
        """What a command would do, and the command, where there is no verdict from fresh timings."""
        history = self.history
        if self.picked_again and history.entries:
            return ("To build and confirm this pick", confirm_command(history)) if self.pick else None
        if history.result:
            return None
        command = resume_command(history.path, history.settings)
        if history.is_foreign:
            return "To finish and confirm it, in a file beside trtexec's", command
        return "The sweep has not ended. If it is no longer running, resume it", command

    @cached_property
    def effects(self) -> list[Effect]:
        """The largest first, whether it helps or harms."""
        found = knob_effects((each.route, each.trial.ratio, 0.0) for each in self.routes)
        return sorted(found, key=lambda effect: -abs(math.log(effect.speedup)))

    @cached_property
    def all_changes(self) -> list[tuple[str, str]]:
        """Those that never ran, then by effect, since a search may change dozens of knobs that do nothing."""
        timed = [(effect.knob, effect.value) for effect in self.effects]
        failed = {change for each in self.routes if not each.speed for change in each.route.changes.items()}
        return [*sorted(failed.difference(timed)), *timed]

    @cached_property
    def places(self) -> dict[Ranked, list[int]]:
        """Where each route's changes are in `all_changes`. A long sweep has a million, and numbers are quick."""
        place = {change: at for at, change in enumerate(self.all_changes)}.__getitem__
        return {each: sorted(map(place, each.route.changes.items())) for each in self.routes}

    def changes(self, route: Ranked) -> list[str]:
        return ["=".join(self.all_changes[place]) for place in self.places[route]]

    @property
    def offers(self) -> list[Offer]:
        """Routes on the front that miss ε and are clearly faster than any that is more accurate."""
        offers: dict[float, Offer] = {}
        best = max((each.speed or 0.0 for each in self.routes if each.passes), default=0.0)
        for each in self.front if self.has_one_rule else ():
            if not each.passes and each.speed and each.worst and each.speed > best * _WORTH_OFFERING:
                epsilon = float(Context(2, ROUND_CEILING).plus(Decimal(repr(each.worst))))
                offers[epsilon], best = Offer(epsilon, each), each.speed
        found = list(offers.values())
        return found if len(found) <= MAX_OFFERS else [*found[: MAX_OFFERS - 1], found[-1]]

    def fields(self) -> Plain:
        """For --json."""
        front = set(self.front)
        ranking = [
            {
                "iter": each.trial.iter,
                "status": each.status,
                "passes": each.passes,
                "changes": " ".join(map("=".join, each.route.changes.items())),
                "speedup": each.speedup,
                "time_ms": each.trial.gpu_time,
                "loss": each.loss,
                "pareto": each in front,
            }
            for each in self.routes
        ]
        unchecked = {} if self.rule else {"algorithm": None, "epsilon": None}
        step = self.next_step
        added = {"ranking": ranking, "failures": self.failures, "next_command": step[1] if step else None}
        return {**to_plain(self.summary), **unchecked, **added}
