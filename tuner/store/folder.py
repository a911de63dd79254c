"""The folder beside a cache: its lock, the engines worth keeping, and a sweep's preparation and working files.

It may have come from somebody else, or be a link to a folder with other things in it. So only what has the names and
the contents that we give it is ever deleted.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256, write_error
from tuner.execution.protocol import FileSet
from tuner.store.rows import Trial
from tuner.subject.recorded.manifest import PART_FILE

_ENGINE_FOLDER = re.compile(r"iter(0|[1-9][0-9]*)")
_WEIGHTS_FILE = re.compile(r"[0-9a-f]{32}\.weights")
_FURTHER_FILE = re.compile(rf"{PART_FILE}|{_WEIGHTS_FILE.pattern}")
_ENGINE_FILE = re.compile(rf"engine\.\w+|{_FURTHER_FILE.pattern}")
_WORK = ".tuner-work"
PREPARED = "prepared.tuner-kept"


class CacheFolder:
    """`<cache>.engines`."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        self.root = cache.with_name(cache.name + ".engines")
        self.path = self.root
        if self.root.is_symlink():
            # A link may lead to another sweep's engines, which look just like ours.
            self.path = self.root / f"tuner-{hashlib.sha256(os.fsencode(cache)).hexdigest()[:16]}"

    @property
    def prepared(self) -> Path:
        """Where a sweep's preparation is kept until the sweep is complete."""
        return self.path / PREPARED

    @contextmanager
    def claimed(self) -> Iterator[Path]:
        """Hold the cache for this process, and yield an empty working folder. The lock dies with its owner."""
        import filelock

        lock_file = self.path / "lock"
        if self.path.is_symlink() or lock_file.is_symlink() or (lock_file.exists() and lock_file.stat().st_size):
            raise TunerError(f"{lock_file} is not the tuner's own. Move it, or give another --tuningCacheFile.")
        lock = filelock.FileLock(lock_file)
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
            yield Path(tempfile.mkdtemp(_WORK, "", self.path))
        finally:
            self._clear_work()
            with contextlib.suppress(OSError):
                if not self._stored():
                    lock_file.unlink()
                    self.path.rmdir()
            lock.release()

    def engine_folder(self, trial: Trial) -> Path:
        own = self.path / f"iter{trial.iter}"
        # Engines that were moved behind a link are read there, and left there.
        return own if own.exists() else self.root / own.name

    def make_room(self, trial: Trial) -> Path:
        """Where that trial's engine is to go. Nothing is there."""
        folder = self.path / f"iter{trial.iter}"
        if _is_ours(folder):
            shutil.rmtree(folder)
        if os.path.lexists(folder):
            raise TunerError(f"{folder} is not the tuner's own, and is in the way. Move it, and --continue.")
        return folder

    def engine(self, trial: Trial) -> Path:
        return self.engine_folder(trial) / (trial.engine or "")

    def file_set(self, trial: Trial) -> FileSet:
        return FileSet(str(self.engine_folder(trial)), trial.engine_files)

    def numbers(self) -> list[int]:
        """The trials whose engines may be here."""
        numbers = set()
        for folder in {self.root, self.path}:
            for path in folder.iterdir():
                match = _ENGINE_FOLDER.fullmatch(path.name)
                if match:
                    numbers.add(int(match[1]))
        return sorted(numbers)

    def holds(self, trial: Trial) -> bool:
        """Whether the very files of that trial are here."""
        folder, files = self.engine_folder(trial), trial.engine_files
        # The others are delivered under their own names, which must not make them code, as `.pth` would.
        others = files.keys() - {trial.engine}
        if trial.engine not in files or not all(map(_FURTHER_FILE.fullmatch, others)):
            return False
        try:
            return _is_ours(folder) and all(sha256(folder / name) == sha for name, sha in files.items())
        except OSError:
            return False

    def keep_only(self, trials: Collection[int]) -> None:
        for number, path in self._stored().items():
            if number not in trials:
                shutil.rmtree(path, ignore_errors=True)

    def set_aside(self) -> Path:
        """Move the cache and its engines to the first free numbered name."""
        aside = self._first_free_name()
        aside.path.mkdir()
        for path in self._stored().values():
            shutil.move(path, aside.path / path.name)
        self.cache.rename(aside.cache)
        return aside.cache

    def _first_free_name(self) -> "CacheFolder":
        number = 1
        while True:
            other = CacheFolder(self.cache.with_name(f"{self.cache.stem}.{number}{self.cache.suffix}"))
            if not os.path.lexists(other.cache) and not os.path.lexists(other.root):
                return other
            number += 1

    def _stored(self) -> dict[int, Path]:
        folders = {number: self.path / f"iter{number}" for number in self.numbers()}
        return {number: folder for number, folder in folders.items() if _is_ours(folder)}

    def _clear_work(self) -> None:
        for folder in self.path.glob(f"*{_WORK}"):
            shutil.rmtree(folder, ignore_errors=True)


def _is_ours(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    return all(_ENGINE_FILE.fullmatch(path.name) and path.is_file() for path in folder.iterdir())
