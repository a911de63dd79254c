"""Writing a model or an engine where the user asked, and refusing beforehand a place that cannot take it."""

import glob
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import OverwriteGuard, check_writable, replacing, sha256
from tuner.core.progress import Progress
from tuner.execution.protocol import FileSet
from tuner.graph.sniffing import is_onnx_file
from tuner.settings import Settings
from tuner.settings.paths import code_to_load, output_paths
from tuner.store.folder import CacheFolder
from tuner.store.route_file import is_route_file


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
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(CacheFolder(cache).root)):
            raise TunerError(f"{flag} {path} is in the cache's own folder, which is tidied. Choose another path.")
        check_writable(path, flag)
        # The cache's folder holds at least the default's engine and a candidate's.
        _check_room(path, flag, {"--tuningCacheFile": 2 * size, "--saveEngine": size, "--saveModel": size}.get(flag, 0))


def announce_stored(settings: Settings, given: Collection[str], progress: Progress) -> None:
    """Show what a cache asks for that this command did not, and refuse to let it replace a file of another kind."""
    unasked = replace(settings, **{name: getattr(Settings(), name) for name in given})
    if unasked.model:
        progress.say(f"From the cache: it reads {unasked.model}")
    for code in code_to_load(unasked):
        progress.say(f"From the cache: it loads {code}")
    for flag, path in output_paths(unasked).items():
        progress.say(f"From the cache: it writes {flag} {path}")
    engines = [unasked.save_engine] if unasked.save_engine else []
    if engines and settings.save_all_engines:
        engines += engines[0].parent.glob(f"{glob.escape(engines[0].name)}.iter[0-9]*")
    stored: list[tuple[str, Path | None, str, Callable[[Path], bool]]] = [
        *(("--saveEngine", path, "an engine", settings.traits.is_engine) for path in engines),
        ("--saveModel", unasked.save_model, "an ONNX model", is_onnx_file),
        ("--saveRoute", unasked.save_route, "a route file", is_route_file),
    ]
    for flag, file, kind, is_of_kind in stored:
        if file and file.is_file() and file.stat().st_size and not is_of_kind(file):
            raise TunerError(
                f"The cache's {flag} would replace {file}, which is not {kind}. "
                f"Give {flag} yourself, with that path if you mean it."
            )


def needing_consent(settings: Settings) -> list[str]:
    """The flags to give again on resuming, as their files exist and `announce_stored` might spare them."""
    paths = output_paths(settings).items()
    return [f"{flag}={path}" for flag, path in paths if flag.startswith("--save") and os.path.exists(path)]


def _check_room(path: Path, flag: str, needed: int) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    free = shutil.disk_usage(folder).free
    if free <= needed:
        raise TunerError(
            f"{flag} {path} needs about {needed / 1e6:.1f} MB, and its disk has {free / 1e6:.1f} MB free. "
            "Free some space or choose another path."
        )
