"""Preparing a sweep again from its cache, once it is clear that the stored results still hold."""

from routes.space import Space
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.measure import fingerprint
from tuner.measure.service import Measurer
from tuner.settings import Settings
from tuner.store import writing
from tuner.store.history import History
from tuner.store.rows import Adjusted
from tuner.sweep.existing_cache import check_fingerprint
from tuner.sweep.renewal import renew
from tuner.sweep.space import check_size, stored_plan


def resume_sweep(settings: Settings, history: History, measurer: Measurer[Settings], progress: Progress) -> Space:
    _check_timed(history)
    check_fingerprint(history, fingerprint.of_files(settings, measurer.files), whole=False)
    if history.rules.are_current:
        space = _reopen(settings, history, measurer, progress)
    else:
        space = renew(settings, history, measurer, progress)
    count = len(history.told) + len(history.waiting)
    progress.say(f"Continuing {history.path}, which has {count} route{'s' * (count != 1)}.")
    return space


def _reopen(settings: Settings, history: History, measurer: Measurer[Settings], progress: Progress) -> Space:
    """Prepare as the sweep began, and record any settings that have changed since."""
    measurer.require(history.header.fingerprint)
    measurer.prepare(history.baseline)
    check_fingerprint(history, measurer.fingerprint(), whole=True)
    driver = measurer.prepared.platform.driver
    if driver != history.header.driver:
        progress.note(f"The driver was {history.header.driver} and is now {driver}. Ratios still compare.")
    plan = stored_plan(history, measurer.knobs)
    check_size(settings, plan)
    stored = writing.stored_settings(settings)
    if stored != writing.stored_settings(history.settings):
        history.adjust(settings)
        history.check_recorded()
        writing.append(history, Adjusted(settings=stored, folder=str(history.path.parent)))
    return plan.space


def _check_timed(history: History) -> None:
    """A report can show a route that worked and has no time, but a search cannot compare it."""
    if history.settings.skip_inference:
        return
    for entry in history.entries.values():
        if not entry.failed and entry.trial.ratio is None:
            raise TunerError(
                f"The tuning cache {history.path} is damaged: trial {entry.trial.iter} has no ratio. "
                "Delete its line to go on without it."
            )
