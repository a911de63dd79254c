"""One invocation of `tuner run`: find the cache, take its lock, prepare the subject, and run `pipeline.py`."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import OutOfTimeError, TunerError
from tuner.core.progress import Progress
from tuner.core.text import megabytes
from tuner.measure.kept_preparation import KeptPreparation
from tuner.measure.service import Measurer, open_measurer
from tuner.settings import Settings
from tuner.settings.forms import Given, read_given
from tuner.settings.gathering import check_combination, resolve_backend
from tuner.settings.table import FLAGS
from tuner.store.folder import CacheFolder
from tuner.store.history import History
from tuner.store.rows import Prior
from tuner.store.writing import stored_settings
from tuner.subject.kinds import kind_of
from tuner.sweep import existing_cache
from tuner.sweep.budget import final_deadline, verdict_deadline
from tuner.sweep.delivery import Delivery, announce_stored, needing_consent
from tuner.sweep.existing_cache import ExistingCache
from tuner.sweep.new_sweep import start_sweep
from tuner.sweep.pipeline import plan, run_steps
from tuner.sweep.resumed_sweep import resume_sweep
from tuner.sweep.rules.standing import is_open
from tuner.sweep.space import is_single, search_name
from tuner.sweep.trials import Trials


def run_sweep(given: Given, progress: Progress, prior: Prior | None = None) -> History:
    """`prior` guides a new sweep as --warmStart does."""
    started = time.monotonic()
    asked = Settings(**given)
    if asked.load_engine:
        check_combination(asked)
    path = existing_cache.cache_path(asked)
    if is_single(asked) and not asked.tuning_cache_file:
        # One build must not displace the sweep that found its route.
        with tempfile.TemporaryDirectory(prefix="tuner-") as folder:
            history = _Invocation(given, Path(folder).resolve() / path.name, None, progress, started).run()
            history.is_temporary = True
            return history
    foreign = existing_cache.foreign_history(path, asked)
    if foreign:
        path = existing_cache.continuation_of(path)
        progress.note(f"trtexec's cache is left as it is. The sweep goes on in {path}.")
    invocation = _Invocation(given, path, foreign, progress, started, prior)
    try:
        return invocation.run()
    except KeyboardInterrupt:
        invocation.say_how_to_resume()
        raise


def _was_cut_short(history: History) -> bool:
    """By the time limit, so that --continue has more to do."""
    result = history.result
    if history.settings.tuning_time_out is None or result is None:
        return False
    return not result.complete or is_open(result)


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
        self._given = given
        self._asked = Settings(**given)
        self._folder = CacheFolder(path)
        self._kept = KeptPreparation(self._folder.prepared)
        self._foreign = foreign
        self._progress = progress
        self._started = started
        self._prior = prior
        self._trials: Trials | None = None

    def run(self) -> History:
        folder, progress = self._folder, self._progress
        if folder.cache.is_dir():
            raise TunerError(f"--tuningCacheFile {folder.cache} is a folder. Give the name of a file.")
        with folder.claimed() as work:
            self._recall_command()
            earlier = existing_cache.find_existing(folder.cache, self._asked, self._foreign)
            settings = self._settings(earlier.continued)
            if earlier.continued:
                announce_stored(settings, self._given, progress)
            if self._asked.overwrite or earlier.is_finished:
                self._kept.discard()
            was_kept = self._kept.size() > 0
            try:
                with open_measurer(settings, work, progress, verdict_deadline(settings, self._started)) as measurer:
                    history = self._sweep(settings, earlier, measurer)
            except OutOfTimeError:
                self._say_what_is_kept()
                raise
            except Exception:
                # A command that is refused leaves nothing behind, and takes nothing away.
                has_no_cache = bool(self._kept.command) or not folder.cache.exists()
                if has_no_cache and not was_kept:
                    self._kept.discard()
                raise
            if _was_cut_short(history):
                self._say_what_is_kept()
            else:
                self._kept.discard()
        return history

    def _sweep(self, settings: Settings, earlier: ExistingCache, measurer: Measurer[Settings]) -> History:
        folder, progress = self._folder, self._progress
        delivery = Delivery(measurer, self._given, folder.cache, earlier.continued)
        # What a cache asks for must not come back as if the user had asked for it.
        self._kept.begin({} if earlier.continued else stored_settings(self._asked))
        measurer.kept = self._kept
        if earlier.resumed:
            history = earlier.resumed
            space = resume_sweep(settings, history, measurer, progress)
        else:
            history, space = start_sweep(settings, folder, earlier, self._prior, measurer, progress)
            self._kept.forget_command()
            settings = measurer.settings
        delivery.begin(history)
        self._trials = Trials(settings, history, folder, delivery, measurer, progress)
        sweep = plan(settings, space, self._trials, measurer, progress)
        run_steps(sweep, delivery, final_deadline(settings, self._started))
        return history

    def _recall_command(self) -> None:
        """A sweep that ended while it was preparing has no cache to give its settings."""
        command = self._kept.command
        if not (command and self._asked.resume) or kind_of(self._asked) or self._foreign:
            return
        if self._folder.cache.exists():
            raise TunerError(
                f"The last sweep ended while it was preparing, and {self._folder.cache} still holds an older one. "
                "Run the last command again. To go on with the older sweep, give its whole command with --continue."
            )
        recalled = read_given(command, Path)
        for name in ("save_engine", "save_model", "save_route"):
            path, flag = recalled.get(name), f"--{FLAGS[name].name}"
            if path and name not in self._given and self._kept.is_newer_than_command(path):
                raise TunerError(
                    f"The stored {flag} would replace {path}, which has changed since this sweep began. "
                    f"Give {flag} yourself, with the path that you mean."
                )
        self._given = recalled | self._given
        self._asked = Settings(**self._given)

    def _say_what_is_kept(self) -> None:
        size = self._kept.size()
        has_older_cache = self._kept.command and self._folder.cache.exists()
        if size and not has_older_cache:
            self._progress.say(
                f"What has been prepared from the model and the samples ({megabytes(size)}) is kept for --continue "
                f"in {self._kept.folder}."
            )

    def say_how_to_resume(self) -> None:
        self._progress.close()
        if self._trials:
            self._say_best_so_far(self._trials)
        if self._trials or (self._asked.resume and self._folder.cache.exists()):
            cache = self._folder.cache
            command = existing_cache.resume_command(cache, self._asked, needing_consent(self._asked, cache))
            self._progress.say(f"Interrupted. To resume: {command}")
        else:
            self._progress.say(
                "Interrupted before the first build. Run the same command again, and it goes on preparing."
            )

    def _say_best_so_far(self, trials: Trials) -> None:
        winner = trials.standing_winner
        best = trials.leader or trials.history.passing_default
        if winner and trials.has_engine(winner):
            self._progress.say(f"The winner that was confirmed earlier stands: {self._folder.engine(winner.trial)}")
        elif best and trials.has_engine(best):
            self._progress.say(f"Best engine so far, not yet confirmed: {self._folder.engine(best.trial)}")

    def _settings(self, earlier: History | None) -> Settings:
        settings = self._asked
        if earlier:
            settings = existing_cache.resumed_settings(earlier, self._given)
        # A stored --atol stays with the recorded l0 losses when the sweep goes on under another algorithm.
        check_combination(replace(settings, atol=self._asked.atol, rtol=self._asked.rtol))
        backend, announcement = resolve_backend(settings)
        self._progress.say(announcement)
        if settings.knob_file:
            self._progress.note("--knobFile is for --dryRun and `tuner knobs`. A sweep uses TensorRT's live list.")
        return replace(settings, backend=backend, tuning_search=search_name(settings))
