"""All that `tuner report` knows of a sweep. The text, the JSON, the page and the table are views of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from routes.effects import Effect, knob_effects
from tuner.core.plain import Plain, to_plain
from tuner.reports.failures import group_failures
from tuner.reports.ranking import Ranked, has_one_rule, pareto_front, rank
from tuner.reports.repick import confirm_command, has_losses
from tuner.reports.summary import summarise
from tuner.settings.paths import code_to_load
from tuner.store.history import Entry, History
from tuner.store.rows import Trial
from tuner.sweep.existing_cache import continuation_of, resume_command
from tuner.sweep.rules.stopped_checks import worth_completing


class SweepReport:
    """A sweep's summary, ranking and failures."""

    def __init__(self, history: History, picked_again: bool = False) -> None:
        self.history, self.picked_again = history, picked_again
        self.routes = rank(history)
        self.front = pareto_front(self.routes)
        self.summary = summarise(history, self.routes, picked_again)
        self.code = code_to_load(history.settings)
        if history.is_foreign and (continuation := continuation_of(history.path)).is_file():
            note = f"This sweep was continued in {continuation}, which has the later results."
            self.summary = replace(self.summary, notes=(*self.summary.notes, note))
        stopped = worth_completing(history)
        if stopped:
            self.summary = replace(self.summary, notes=(*self.summary.notes, _unfinished_checks(stopped)))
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
            has_pick = self.pick or worth_completing(history)
            return ("To build and confirm this pick", confirm_command(history)) if has_pick else None
        if history.result or history.is_from_torch:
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
    def gain_label(self) -> str:
        return "Smaller by" if self.history.settings.goal.of_size else "Speed-up"

    @property
    def loss_name(self) -> str:
        """What the ranking holds against ε."""
        return "Bound" if self.history.settings.bounds_loss else "Loss"

    @property
    def loss_axis(self) -> str:
        label = self.history.gate.loss_label if self.has_one_rule else "largest loss as a share of its ε"
        if self.history.settings.bounds_loss:
            return f"bound on the {label}"
        return label

    @property
    def why_not_first(self) -> str | None:
        """Why the pick is not the route that leads the ranking."""
        history, result, pick = self.history, self.history.result, self.pick
        if pick is None or result is None or (first := self.routes[0]) is pick or not first.passes:
            return None
        lead = f"Trial {first.trial.iter} leads the ranking"
        fresh = next((each for each in result.finalists if _same_engine(history.by_iter[each.iter].trial, first)), None)
        if _same_engine(pick.trial, first):
            return f"{lead}, and is the same engine as the pick."
        if self.summary.confirmed_earlier:
            return f"{lead}, but has not been confirmed better than the pick, which was confirmed earlier."
        if result.verdict == "unconfirmed":
            return f"{lead}, but no gain has been confirmed."
        if result.under_load and (knob := history.settings.traits.load_knob(first.route.changes)):
            return f"{lead}, but the machine was busy, and {knob} may win only then."
        if fresh:
            low, high = fresh.interval
            simpler = ", and the pick has fewer changes" * (len(pick.route.changes) < len(first.route.changes))
            timed = f"{lead}, but timed afresh it gave {fresh.speedup:.3f}× ({low:.3f} to {high:.3f})"
            return f"{timed}{simpler}." if pick.route.changes else f"{timed}, which is no confirmed gain."
        if not pick.route.changes:
            return f"{lead}, but no route was confirmed better than the default."
        if pick.route.changes.items() < first.route.changes.items():
            return f"{lead}. The pick is that route without the changes whose absence did not show."
        return f"{lead}, by less than the search's timings can tell, and the pick has fewer changes."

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
                "engine_bytes": each.trial.engine_bytes,
                "loss": each.loss,
                "loss_bound": each.loss_bound,
                "samples_not_run": each.samples_not_run,
                "pareto": each in front,
            }
            for each in self.routes
        ]
        unchecked = {} if self.rule else {"algorithm": None, "epsilon": None}
        step = self.next_step
        added = {"ranking": ranking, "failures": self.failures, "next_command": step[1] if step else None}
        return {**to_plain(self.summary), **unchecked, **added, "why_not_first": self.why_not_first, "code": self.code}


def _unfinished_checks(stopped: Sequence[Entry]) -> str:
    trials = ", ".join(str(entry.trial.iter) for entry in stopped)
    return (
        f"Faster routes may pass too, but their checks were stopped under another rule (trials: {trials}). "
        "--continue under this rule completes them."
    )


def _same_engine(trial: Trial, route: Ranked) -> bool:
    return trial.iter == route.trial.iter or (bool(trial.identity) and trial.identity == route.trial.identity)
