"""The timing cache that routes share when --timingCacheFile asks for it."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from tuner.backends.trt.library import Library
from tuner.core.errors import TunerError
from tuner.core.files import replacing


class SharedTimingCache:
    """A file that cannot be used is never overwritten: it may be another GPU's, or no timing cache at all."""

    def __init__(self, library: Library, config: Any, path: Path) -> None:
        self._library, self._config, self._path = library, config, path
        self._notes: tuple[str, ...] = ()
        self._cache = self._read()
        if self._cache is not None and not config.set_timing_cache(self._cache, ignore_mismatch=False):
            self._give_up("it comes from another GPU or TensorRT")
            self._cache = None

    def save(self) -> tuple[str, ...]:
        """Merges with what other workers have written meanwhile, and gives the notes."""
        if self._cache is None:
            return self._notes
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._path}.tuner-lock"):
                latest = self._read()
                if latest is None or not self._cache.combine(latest, ignore_mismatch=False):
                    self._give_up("it was replaced during the build")
                    return self._notes
                with replacing(self._path) as partial:
                    partial.write_bytes(self._cache.serialize())
        except (OSError, TunerError) as error:
            return (*self._notes, f"The timing cache {self._path} was not updated: {error}")
        return self._notes

    def _read(self) -> Any:
        try:
            data = self._path.read_bytes()
        except FileNotFoundError:
            data = b""
        except OSError as error:
            self._give_up(str(error.strerror))
            return None
        with self._library.logging() as log:
            cache = self._config.create_timing_cache(data)
        if cache is None or log.errors:
            self._give_up(log.reason)
            return None
        return cache

    def _give_up(self, reason: str) -> None:
        self._notes = self._notes or (
            f"The timing cache {self._path} cannot be used ({reason}), so builds start with an empty one. "
            "The file is untouched: delete it to start a new one.",
        )
