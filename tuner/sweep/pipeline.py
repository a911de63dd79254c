"""The steps of a sweep, in order.

    share out the budget → the routes owed → whole-model recipes → [hints] → recipes less their worst regions
      → search.ask → [build → check → time] → cache.append → search.tell → …
      → [trim the winner] → [confirm the finalists afresh] → the verdict's row → engine, route file

The bound on the loss has no step: each trial records it, and `History.passes` applies it wherever a route is chosen.

`run.py` has prepared the subject and opened the cache. Each step finds in the history what it has done before, so the
same steps start a sweep and resume one. A new step has its place here:

- what follows from the time or builds at hand goes in `plan`, and `budget.py`;
- routes to build before the search asks for any go in `_routes_owed`;
- a test that finalists must pass before they are timed goes in `lineup.line_up`, and its rule in `rules/`.
"""

from dataclasses import replace
from functools import partial

from routes.route import Route
from routes.space import Space
from tuner.core.errors import OutOfTimeError, TunerError
from tuner.core.progress import Progress
from tuner.measure.service import EngineFiles, Measurer
from tuner.settings import Settings
from tuner.store.history import Entry
from tuner.store.route_file import save_route
from tuner.store.writing import append
from tuner.sweep.budget import Budget, share_builds
from tuner.sweep.delivery import Delivery
from tuner.sweep.exports import run_and_export
from tuner.sweep.pace import with_pace
from tuner.sweep.rules.stopped_checks import worth_completing
from tuner.sweep.search_loop import SearchLoop
from tuner.sweep.space import is_single
from tuner.sweep.state import Sweep
from tuner.sweep.trials import Trials
from tuner.sweep.trim import trim
from tuner.sweep.verdict import decide, decide_single, is_saved, needs_verdict


def plan(settings: Settings, space: Space, trials: Trials, measurer: Measurer[Settings], progress: Progress) -> Sweep:
    """Share out the builds and the time."""
    history = trials.history
    # Routes that share a baseline compare and hash without being spelled out.
    space = replace(space, baseline=history.baseline)
    builds = share_builds(history.header.searching_algorithm, space, settings.max_trials)
    budget = Budget(builds, settings, trials, measurer)
    return Sweep(settings, space, history, trials, budget, measurer, progress)


def run_steps(sweep: Sweep, delivery: Delivery, final_deadline: float) -> None:
    search_is_complete = explore(sweep)
    conclude(sweep, search_is_complete)
    sweep.measurer.deadline = final_deadline  # the steps above were to end earlier, so that this one has time
    write_results(sweep, delivery)


def explore(sweep: Sweep) -> bool:
    """Search, then trim the winner. False where a budget ended that early."""
    history = sweep.history
    owed = _routes_owed(sweep)
    if owed:
        history.search_ended = False
    if history.search_ended and history.result:
        return True
    search = SearchLoop(sweep, owed)
    try:
        if not history.search_ended:
            sweep.trials.verify_standing_winner()  # while there is time, as it may be all there is to deliver
            search.run()
        trim(sweep)
    except OutOfTimeError:
        if not history.entries:
            raise
        return False
    return search.is_complete()


def conclude(sweep: Sweep, search_is_complete: bool) -> None:
    """Confirm the finalists, and record the verdict."""
    if not needs_verdict(sweep):
        return
    if is_single(sweep.settings) or sweep.space.reachable == 1:
        append(sweep.history, with_pace(sweep, decide_single(sweep)))
    else:
        append(sweep.history, with_pace(sweep, decide(sweep, search_is_complete)))


def write_results(sweep: Sweep, delivery: Delivery) -> None:
    settings, history = sweep.settings, sweep.history
    assert history.result
    if history.result.winner is None:
        return
    if history.earlier_winner is not None:
        sweep.progress.note("The earlier winner has not been measured again, so the saved files are left as they are.")
        return
    winner = history.by_iter[history.result.winner]
    sweep.progress.begin("Writing the results")
    if settings.save_engine and (sweep.trials.can_deliver(winner) or not is_saved(sweep, winner)):
        delivery.save_engine(_checked_engine(sweep, winner))
    if settings.save_model:
        delivery.save_model(sweep.measurer.export(winner.route))
    if settings.save_route and history.result.verdict == "unconfirmed" and history.has_tried_nothing:
        sweep.progress.note("No route is saved, as none but the default was tried.")
    elif settings.save_route:
        delivery.save_route(partial(save_route, history, sweep.space, sweep.measurer.prepared.regions))
    if settings.asks_about_engine or settings.load_engine:
        engine = _checked_engine(sweep, winner)
        history.engine_run = run_and_export(sweep.measurer, delivery, engine, sweep.trials.time_limit)


def _routes_owed(sweep: Sweep) -> list[Route]:
    """Those that are built before the search is asked for any."""
    history = sweep.history
    routes = []
    if history.default is None:
        routes.append(history.baseline)
    routes += history.waiting
    routes += [entry.route for entry in worth_completing(history)]
    if sweep.settings.retry_failed:
        routes += [entry.route for entry in history.entries.values() if entry.failed]
    return routes


def _checked_engine(sweep: Sweep, winner: Entry) -> EngineFiles:
    """Only an earlier run's winner can lack one."""
    if not sweep.trials.can_deliver(winner):
        raise TunerError(
            f"Trial {winner.trial.iter} is still the winner, but this run was cut short before it could restore and "
            "check that engine. No other engine was saved in its place. Use --continue."
        )
    return sweep.trials.engine(winner)
