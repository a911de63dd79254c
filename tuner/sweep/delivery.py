"""Writing a model or an engine where the user asked, and refusing beforehand a place that cannot take it."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import OverwriteGuard, check_writable, replacing, sha256
from tuner.execution.protocol import FileSet
from tuner.settings import Settings
from tuner.settings.paths import output_paths
from tuner.store.folder import CacheFolder


def deliver(files: tuple[Path, FileSet], destination: Path) -> None:
    """Weight files go first and keep their names, so the main file never names one that is not there."""
    main, together = files
    for name in sorted(together.hashes, key=lambda name: name == main.name):
        target = destination if name == main.name else destination.resolve().parent / name
        if target.is_file() and sha256(target) == together.hashes[name]:
            continue
        if name != main.name and target.exists():
            raise TunerError(f"{destination} needs a file {target}, and another is there. Choose another folder.")
        with replacing(target) as partial:
            shutil.copyfile(Path(together.folder, name), partial)
            if sha256(partial) != together.hashes[name]:
                raise TunerError(f"{Path(together.folder, name)} has changed since it was checked. Use --continue.")


def check_outputs(settings: Settings, cache: Path, inputs: Mapping[str, FileSet]) -> None:
    """Nothing that the sweep writes may be something that it reads, or something else that it writes."""
    guard = OverwriteGuard()
    guard.protect((Path(files.folder, name) for files in inputs.values() for name in files.hashes), "an input")
    if settings.warm_start and settings.warm_start.resolve() != cache:
        guard.protect([settings.warm_start], "an input")
    model = inputs.get(str(settings.model))
    size = sum(Path(model.folder, name).stat().st_size for name in model.hashes) if model else 0
    for flag, path in {"--tuningCacheFile": cache, **output_paths(settings)}.items():
        guard.claim(flag, path)
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(CacheFolder(cache).path)):
            raise TunerError(f"{flag} {path} is in the cache's own folder, which is tidied. Choose another path.")
        check_writable(path, flag)
        # The cache's folder holds at least the default's engine and a candidate's.
        _check_room(path, flag, {"--tuningCacheFile": 2 * size, "--saveEngine": size, "--saveModel": size}.get(flag, 0))


def _check_room(path: Path, flag: str, needed: int) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    free = shutil.disk_usage(folder).free
    if free <= needed:
        raise TunerError(
            f"{flag} {path} needs about {needed / 1e6:.1f} MB, and its disk has {free / 1e6:.1f} MB free. "
            "Free some space or choose another path."
        )
