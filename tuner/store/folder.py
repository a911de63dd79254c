"""The folder beside a cache: its lock, the engines worth keeping, and a running sweep's working files."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256, write_error
from tuner.execution.protocol import FileSet
from tuner.store.rows import Trial

_ENGINE = re.compile(r"iter(\d+)")


class CacheFolder:
    """`<cache>.engines`."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        self.path = cache.with_name(cache.name + ".engines")
        self.work = self.path / "work"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the cache for this process, with an empty working folder. The lock dies with its owner."""
        import filelock

        lock = filelock.FileLock(self.path / "lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise TunerError(
                f"Another tuner is using {self.cache}. Wait for it, or give another --tuningCacheFile."
            ) from None
        except OSError as error:
            raise write_error(self.cache, error) from None
        try:
            self._clear_work()
            self.work.mkdir(exist_ok=True)
            yield
        finally:
            self._clear_work()
            with contextlib.suppress(OSError):
                if not self.stored():
                    (self.path / "lock").unlink()
                    self.path.rmdir()
            lock.release()

    def engine_folder(self, trial: Trial) -> Path:
        return self.path / f"iter{trial.iter}"

    def engine(self, trial: Trial) -> Path:
        return self.engine_folder(trial) / (trial.engine or "")

    def file_set(self, trial: Trial) -> FileSet:
        return FileSet(str(self.engine_folder(trial)), trial.engine_files)

    def stored(self) -> dict[int, Path]:
        """Engine folders, by trial."""
        found = ((_ENGINE.fullmatch(path.name), path) for path in self.path.iterdir())
        return {int(match[1]): path for match, path in found if match}

    def holds(self, trial: Trial) -> bool:
        """Whether the very files of that trial are here."""
        folder = self.engine_folder(trial)
        try:
            return bool(trial.engine) and all(sha256(folder / name) == sha for name, sha in trial.engine_files.items())
        except OSError:
            return False

    def keep_only(self, trials: Collection[int]) -> None:
        for number, path in self.stored().items():
            if number not in trials:
                shutil.rmtree(path, ignore_errors=True)

    def set_aside(self) -> Path:
        """Move the cache and its engines to the first free numbered name."""
        names = (self.cache.with_name(f"{self.cache.stem}.{n}{self.cache.suffix}") for n in itertools.count(1))
        aside = next(CacheFolder(name) for name in names if not name.exists())
        aside.path.mkdir(exist_ok=True)
        aside.keep_only(())
        for path in self.stored().values():
            path.rename(aside.path / path.name)
        self.cache.rename(aside.cache)
        return aside.cache

    def _clear_work(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
