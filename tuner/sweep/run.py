"""One invocation of `tuner run`, from what the user gave to the history that holds its verdict."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from routes import Knobs, parse
from routes.space import Space
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.measure import fingerprint
from tuner.measure.service import Measurer, open_measurer
from tuner.settings import Settings
from tuner.settings.forms import Given
from tuner.settings.gathering import check_combination, resolve_backend
from tuner.store import trtexec, writing
from tuner.store.folder import CacheFolder
from tuner.store.history import History
from tuner.store.rows import Adjusted, Prior
from tuner.sweep import pipeline, resuming
from tuner.sweep.budget import final_deadline, verdict_deadline
from tuner.sweep.delivery import Delivery, announce_stored, needing_consent
from tuner.sweep.renewal import renew
from tuner.sweep.space import Plan, check_size, is_single, plan_search, search_name
from tuner.sweep.trials import Trials


def run_sweep(given: Given, progress: Progress, prior: Prior | None = None) -> History:
    """`prior` guides a new sweep as --warmStart does."""
    started = time.monotonic()
    asked = Settings(**given)
    if asked.load_engine:
        check_combination(asked)
    path = resuming.cache_path(asked)
    if is_single(asked) and not asked.tuning_cache_file:
        # One build must not displace the sweep that found its route.
        with tempfile.TemporaryDirectory(prefix="tuner-") as folder:
            history = _Invocation(given, Path(folder).resolve() / path.name, None, progress, started).run()
            history.is_temporary = True
            return history
    foreign = resuming.foreign_history(path, asked)
    if foreign:
        path = resuming.continuation_of(path)
        progress.note(f"trtexec's cache is left as it is. The sweep goes on in {path}.")
    invocation = _Invocation(given, path, foreign, progress, started, prior)
    try:
        return invocation.run()
    except KeyboardInterrupt:
        invocation.say_how_to_resume()
        raise


class _Invocation:
    """Starts or resumes the sweep of one cache, and finishes it."""

    def __init__(
        self,
        given: Given,
        path: Path,
        foreign: History | None,
        progress: Progress,
        started: float,
        prior: Prior | None = None,
    ) -> None:
        self._given, self._asked, self._foreign = given, Settings(**given), foreign
        self._folder = CacheFolder(path)
        self._progress, self._started, self._prior = progress, started, prior
        self._trials: Trials | None = None

    def run(self) -> History:
        if self._folder.cache.is_dir():
            raise TunerError(f"--tuningCacheFile {self._folder.cache} is a folder. Give the name of a file.")
        with self._folder.claimed() as work:
            earlier = resuming.find_existing(self._folder.cache, self._asked, self._foreign)
            settings = self._settings(earlier.resumed or earlier.imported)
            if earlier.resumed or earlier.imported:
                announce_stored(settings, self._given, self._progress)
            with open_measurer(settings, work, self._progress, verdict_deadline(settings, self._started)) as measurer:
                delivery = Delivery(measurer, self._given, self._folder.cache, earlier.resumed or earlier.imported)
                if earlier.resumed:
                    history, space = self._resume(settings, measurer, earlier.resumed)
                else:
                    history, space = self._start(settings, measurer, earlier)
                delivery.begin(history)
                self._trials = Trials(settings, history, self._folder, delivery, measurer, self._progress)

                sweep = pipeline.plan(settings, space, self._trials, measurer, self._progress)
                search_is_complete = pipeline.explore(sweep)
                pipeline.conclude(sweep, search_is_complete)
                measurer.deadline = final_deadline(settings, self._started)
                pipeline.write_results(sweep, delivery)
        return history

    def say_how_to_resume(self) -> None:
        self._progress.close()
        if self._trials:
            self._say_best_so_far(self._trials)
        if self._trials or (self._asked.resume and self._folder.cache.exists()):
            cache = self._folder.cache
            command = resuming.resume_command(cache, self._asked, needing_consent(self._asked, cache))
            self._progress.say(f"Interrupted. To resume: {command}")
        else:
            self._progress.say("Interrupted before the first build. Run the same command again.")

    def _say_best_so_far(self, trials: Trials) -> None:
        winner = trials.standing_winner
        best = trials.leader or trials.history.passing_default
        if winner and trials.has_engine(winner):
            self._progress.say(f"The winner that was confirmed earlier stands: {self._folder.engine(winner.trial)}")
        elif best and trials.has_engine(best):
            self._progress.say(f"Best engine so far, not yet confirmed: {self._folder.engine(best.trial)}")

    def _settings(self, earlier: History | None) -> Settings:
        settings = resuming.resumed_settings(earlier, self._given) if earlier else self._asked
        # A stored --atol stays with the recorded l0 losses when the sweep goes on under another algorithm.
        check_combination(replace(settings, atol=self._asked.atol, rtol=self._asked.rtol))
        backend, announcement = resolve_backend(settings)
        self._progress.say(announcement)
        if settings.knob_file:
            self._progress.note("--knobFile is for --dryRun and `tuner knobs`. A sweep uses TensorRT's live list.")
        return replace(settings, backend=backend, tuning_search=search_name(settings))

    def _start(
        self, settings: Settings, measurer: Measurer[Settings], earlier: resuming.ExistingCache
    ) -> tuple[History, Space]:
        path = self._folder.cache
        rows = trtexec.continued_rows(earlier.imported, settings) if earlier.imported else []
        if self._prior:
            rows.append(self._prior)
        if settings.warm_start:
            rows.append(resuming.prior_row(settings.warm_start, settings))
            if settings.tuning_search != "adaptive":
                self._progress.note("--warmStart guides only the adaptive search. Add --tuningSearch adaptive.")
        measurer.prepare()
        plan = plan_search(settings, measurer.knobs, measurer.prepared.knob_list.searched)
        check_size(settings, plan)
        if earlier.imported and (then := earlier.imported.header.tuner_version) not in ("", measurer.knobs.version):
            raise TunerError(
                f"trtexec made that cache with tuner version {then}, and this TensorRT has {measurer.knobs.version}. "
                "Start a new sweep; --warmStart can learn from the old one."
            )
        header = writing.make_header(
            path, settings, plan.space, plan.expression, measurer.prepared, measurer.fingerprint()
        )
        if earlier.imported:
            header = structs.replace(header, notes=header.notes + earlier.imported.header.notes)
            for note in header.notes:
                self._progress.note(note)
        if earlier.is_finished:
            self._progress.note(f"The earlier sweep is set aside as {self._folder.set_aside()}.")
        return writing.create(path, header, rows), plan.space

    def _reopen(self, settings: Settings, measurer: Measurer[Settings], history: History) -> Space:
        """Prepare as the sweep began, and record any settings that have changed since."""
        measurer.require(history.header.fingerprint)
        measurer.prepare(history.baseline)
        resuming.check_fingerprint(history, measurer.fingerprint(), whole=True)
        driver = measurer.prepared.platform.driver
        if driver != history.header.driver:
            self._progress.note(f"The driver was {history.header.driver} and is now {driver}. Ratios still compare.")
        # A pattern must match the knobs that it did then, whatever has been added since.
        then = Knobs(knob for name, knob in measurer.knobs.items() if name in history.baseline)
        space = parse(history.header.tuning_expr, then)
        if space.baseline != history.baseline:
            raise TunerError(f"The header of {history.path} is damaged: its default route does not fit its expression.")
        stored = writing.stored_settings(settings)
        check_size(settings, Plan(space, history.header.tuning_expr, history.header.searching_algorithm))
        if stored != writing.stored_settings(history.settings):
            history.adjust(settings)
            history.check_recorded()
            writing.append(history, Adjusted(settings=stored, folder=str(history.path.parent)))
        return space

    def _resume(self, settings: Settings, measurer: Measurer[Settings], history: History) -> tuple[History, Space]:
        resuming.check_timed(history)
        resuming.check_fingerprint(history, fingerprint.of_files(settings, measurer.files), whole=False)
        if history.rules.are_current:
            space = self._reopen(settings, measurer, history)
        else:
            space = renew(history, measurer)
        count = len(history.told) + len(history.waiting)
        self._progress.say(f"Continuing {history.path}, which has {count} route{'s' * (count != 1)}.")
        return history, space
