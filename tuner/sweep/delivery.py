"""Claiming every path that `tuner run` writes before it builds, and writing to them afterwards."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import replacing, sha256
from tuner.core.progress import Progress
from tuner.core.write_gate import ANY_FILE, Destination, FileKind, StoredPath, WriteGate
from tuner.execution.protocol import FileSet
from tuner.graph.wire_format import is_onnx_file
from tuner.measure.options import recorded_models
from tuner.measure.service import EngineFiles, Measurer
from tuner.settings import Settings
from tuner.settings.paths import code_to_load, output_paths, paths_read
from tuner.settings.table import FLAGS
from tuner.store import writing
from tuner.store.folder import CacheFolder
from tuner.store.history import History
from tuner.store.reading import read_cache
from tuner.store.rows import Delivered
from tuner.sweep import file_kinds, ownership
from tuner.sweep.engine_folder import EngineFolder

ENGINE, NUMBERED, MODEL, ROUTE = "--saveEngine", "--saveAllEngines", "--saveModel", "--saveRoute"
RAW, TIMING_CACHE = "--dumpRawBindingsToFile", "--timingCacheFile"


class Delivery:
    """The outputs of one invocation. Making it refuses any path that could not take its file."""

    _history: History

    def __init__(
        self, measurer: Measurer[Settings], given: Collection[str], cache: Path, resumed: History | None
    ) -> None:
        """`given` names the settings that the user gave. The others are those of `resumed`."""
        self._settings, self._work = measurer.settings, measurer.work
        self._model = measurer.files.get(str(self._settings.model))
        self._typed = {f"--{FLAGS[name].name}" for name in given}
        self._cache, self._resumed = cache, resumed
        self._gate = WriteGate()
        self._protect_inputs(measurer.files)
        self._gate.claim("--tuningCacheFile", cache, ANY_FILE)
        self._destinations: dict[str, Destination] = {}
        self._folder: EngineFolder | None = None
        for flag, path in output_paths(self._settings).items():
            if flag == ENGINE and self._settings.recording:
                self._folder = EngineFolder(self._gate, path, self._settings, measurer.files, self._stored(flag, flag))
            else:
                self._destinations[flag] = self._gate.claim(flag, path, self._kind(flag), self._stored(flag, flag))
        self._check_numbered_engines()
        self._check_raw_tensors()
        self._check_weights_beside_model()
        self._check_room(measurer.files)

    def begin(self, history: History) -> None:
        """Record the files that the user has told this sweep to replace, so that it still may once it is resumed."""
        self._history = history
        for flag in (ENGINE, MODEL, ROUTE):
            if flag in self._destinations and flag in self._typed:
                self._record_consent(flag, [self._destinations[flag].path])
        if self._folder and ENGINE in self._typed:
            self._record_consent(ENGINE, self._folder.paths)
        if ENGINE in self._typed:
            self._record_consent(NUMBERED, self._numbered_in_the_way())

    def save_engine(self, engine: EngineFiles) -> None:
        if self._folder:
            self._record(ENGINE, self._folder.path, self._folder.deliver(engine))
            return
        destination = self._destinations[ENGINE]
        self._record(ENGINE, destination.path, deliver(engine, destination))

    def save_numbered(self, number: int, engine: EngineFiles) -> None:
        path = self._destinations[ENGINE].path
        deliver(engine, self._numbered(path.with_name(f"{path.name}.iter{number}")))

    def save_model(self, model: EngineFiles) -> None:
        main, files = model
        if main.is_relative_to(self._work):  # or else it is the user's model, which the route leaves unchanged
            file_kinds.mark_as_saved(main)
            files = replace(files, hashes={**files.hashes, main.name: sha256(main)})
        destination = self._destinations[MODEL]
        self._record(MODEL, destination.path, deliver((main, files), destination, self._saved_weights))

    def save_route(self, write: Callable[[Path], None]) -> None:
        path = self._destinations[ROUTE].approved()
        write(path)
        self._record(ROUTE, path, _digests([path]))

    def destination(self, flag: str) -> Destination:
        return self._destinations[flag]

    def raw_tensor(self, name: str) -> Destination:
        return Destination(self._gate, RAW, Path.cwd() / name, file_kinds.RAW_TENSOR)

    def _protect_inputs(self, surveyed: Mapping[str, FileSet]) -> None:
        settings, folder = self._settings, CacheFolder(self._cache)
        if settings.warm_start and settings.warm_start.resolve() == self._cache:
            settings = replace(settings, warm_start=None)  # it is read before it is set aside
        for path in paths_read(settings):
            if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder.path)):
                raise TunerError(f"{path} is in the cache's own folder, which is tidied. Copy it elsewhere first.")
        self._gate.protect(paths_read(settings))
        for flag, file in {"--config": settings.config, "--tuneBuildRouteFile": settings.tune_build_route_file}.items():
            if file:
                self._gate.protect([file], f"the {flag}")
        protect_surveyed(self._gate, surveyed)
        self._gate.reserve(folder.root)

    def _kind(self, flag: str) -> FileKind:
        kinds = {
            ENGINE: file_kinds.engine_of(self._settings.backend),
            MODEL: FileKind("a model that the tuner saved", self._is_saved_model),
            ROUTE: file_kinds.ROUTE_FILE,
            TIMING_CACHE: ANY_FILE,
            **file_kinds.EXPORTS,
        }
        return kinds[flag]

    def _stored(self, flag: str, recorded_as: str) -> StoredPath | None:
        """None for a path that the user gave."""
        if self._resumed is None or flag in self._typed:
            return None
        return StoredPath(self._cache.parent, partial(self._is_own, self._resumed, flag, recorded_as), flag)

    @staticmethod
    def _is_own(history: History, flag: str, recorded_as: str, file: Path) -> bool:
        if flag == TIMING_CACHE:  # sweeps share it, and only add to it
            return True
        return ownership.is_own(history, recorded_as, file) and not ownership.is_superseded(history, flag)

    def _is_saved_model(self, path: Path) -> bool:
        """A model that no route changed is saved byte for byte, and so has no mark."""
        if file_kinds.is_saved_model(path):
            return True
        if not is_onnx_file(path):
            return False
        digest = sha256(path)
        if self._model and digest in self._model.hashes.values():
            return True
        if MODEL not in self._typed or self._earlier is None:
            return False
        recorded = ownership.recorded_digests(self._earlier, MODEL)
        if recorded is not None:
            return digest in recorded
        # A sweep that has delivered without a record can vouch only for the path.
        has_delivered = any(result.winner is not None for result in self._earlier.results)
        return has_delivered and self._earlier.settings.save_model == self._settings.save_model

    @cached_property
    def _earlier(self) -> History | None:
        """The sweep that is in the cache, whether it is to be resumed or replaced."""
        try:
            return self._resumed or read_cache(self._cache)
        except TunerError:
            return None

    @cached_property
    def _saved_weights(self) -> set[str]:
        """The digests of the weight files that an earlier --saveModel put beside its model."""
        if MODEL not in self._typed or self._earlier is None:
            return set()
        return ownership.recorded_digests(self._earlier, MODEL) or set()

    def _numbered(self, path: Path) -> Destination:
        return Destination(self._gate, NUMBERED, path, self._kind(ENGINE), self._stored(ENGINE, NUMBERED))

    def _numbered_in_the_way(self) -> list[Path]:
        """The files and other outputs that have the name of an engine still to be built."""
        engine = self._settings.save_engine
        if not (engine and self._settings.save_all_engines):
            return []
        first = self._resumed.next_iter if self._resumed else 0
        pattern = re.compile(re.escape(engine.name) + r"\.iter(0|[1-9][0-9]*)")
        paths = self._named_like(engine.parent, pattern)
        return [path for path in paths if int(path.suffix.removeprefix(".iter")) >= first]

    def _named_like(self, folder: Path, pattern: re.Pattern[str]) -> list[Path]:
        paths = set(folder.glob("*"))
        for output in (self._cache, *output_paths(self._settings).values()):
            if os.path.realpath(output.parent) == os.path.realpath(folder):
                paths.add(folder / output.name)
        return sorted(path for path in paths if pattern.fullmatch(path.name))

    def _check_numbered_engines(self) -> None:
        engine = self._settings.save_engine
        if engine and self._settings.save_all_engines:
            # A stored path outside the cache's folder would create files there.
            self._gate.check(self._numbered(engine.with_name(f"{engine.name}.iterN")))
        for path in self._numbered_in_the_way():
            self._gate.check(self._numbered(path))

    def _check_raw_tensors(self) -> None:
        """Their names are known only once the engine has run, so any name of that form is checked."""
        if self._settings.dump_raw_bindings_to_file:
            for path in self._named_like(Path.cwd(), file_kinds.RAW_TENSOR_NAME):
                self._gate.check(self.raw_tensor(path.name))

    def _check_weights_beside_model(self) -> None:
        """They keep their names if the winner leaves the model unchanged."""
        model, destination = self._settings.model, self._destinations.get(MODEL)
        if model and self._model and destination:
            for weights in _weight_files((model, self._model), destination, self._saved_weights):
                weights.approved()

    def _check_room(self, surveyed: Mapping[str, FileSet]) -> None:
        models = [surveyed[str(model.file)] for model in recorded_models(self._settings)]
        if self._model:
            models.append(self._model)
        size = sum(Path(files.folder, name).stat().st_size for files in models for name in files.hashes)
        # The cache's folder holds at least the default's engine and a candidate's.
        _require_room("--tuningCacheFile", self._cache, 2 * size)
        for flag, path in output_paths(self._settings).items():
            _require_room(flag, path, size if flag in (ENGINE, MODEL) else 0)

    def _record_consent(self, flag: str, paths: list[Path]) -> None:
        files = _digests(paths)
        known = ownership.recorded_digests(self._history, flag) or set()
        if not known.issuperset(files.values()):
            writing.append(self._history, Delivered(flag=flag, path=str(paths[0]), files=files))

    def _record(self, flag: str, path: Path, files: dict[str, str]) -> None:
        if set(files.values()) != ownership.recorded_digests(self._history, flag):
            writing.append(self._history, Delivered(flag=flag, path=str(path), files=files))


def protect_surveyed(gate: WriteGate, surveyed: Mapping[str, FileSet]) -> None:
    """The files that settings name only in part: a model's weights, and the samples in a folder."""
    for named, files in surveyed.items():
        if Path(named).is_dir():
            gate.protect_folder(Path(files.folder), files.hashes)
        else:
            gate.protect(Path(files.folder, name) for name in files.hashes)


def deliver(source: EngineFiles, destination: Destination, own_weights: Collection[str] = ()) -> dict[str, str]:
    """Copy a file with its weight files, and return their digests by the names that they now have.

    The weights go first and keep their names, so the main file never names one that is not there. `own_weights` are
    the digests of those that may be replaced.
    """
    main, files = source
    beside = destination.path.resolve().parent
    is_there = _holds(destination.path, files.hashes[main.name])
    if not is_there:
        destination.approved()
    for weights in _weight_files(source, destination, own_weights):
        _copy(files, str(weights.path.relative_to(beside)), weights.approved())
    if not is_there:
        _copy(files, main.name, destination.approved())
    delivered = dict(files.hashes)
    delivered[destination.path.name] = delivered.pop(main.name)
    return delivered


def _weight_files(source: EngineFiles, destination: Destination, own: Collection[str]) -> list[Destination]:
    """Those that are not yet beside the destination."""
    main, files = source
    kind = FileKind("a weight file that the tuner saved", lambda path: sha256(path) in own)
    missing = []
    for name, digest in files.hashes.items():
        path = destination.path.resolve().parent / name
        if name != main.name and not _holds(path, digest):
            missing.append(Destination(destination.gate, f"{destination.flag}'s weight file", path, kind))
    return missing


def _digests(paths: list[Path]) -> dict[str, str]:
    """By name or, where two have one name, by path."""
    digests: dict[str, str] = {}
    for path in filter(Path.is_file, paths):
        digests[str(path) if path.name in digests else path.name] = sha256(path)
    return digests


def _holds(path: Path, digest: str) -> bool:
    return path.is_file() and sha256(path) == digest


def _copy(files: FileSet, name: str, target: Path) -> None:
    with replacing(target) as copy:
        shutil.copyfile(Path(files.folder, name), copy)
        if sha256(copy) != files.hashes[name]:
            raise TunerError(f"{Path(files.folder, name)} has changed since it was checked. Use --continue.")


def announce_stored(settings: Settings, given: Collection[str], progress: Progress) -> None:
    """Show what a cache asks for that this command did not."""
    unset = Settings()
    unasked = replace(settings, **{name: getattr(unset, name) for name in given})
    if unasked.model:
        progress.say(f"From the cache: it reads {unasked.model}")
    for model in recorded_models(unasked):
        progress.say(f"From the cache's recording: it reads {model.file}")
    for code in code_to_load(unasked):
        progress.say(f"From the cache: it loads {code}")
    for flag, path in output_paths(unasked).items():
        progress.say(f"From the cache: it writes {flag} {path}")


def needing_consent(settings: Settings, cache: Path) -> list[str]:
    """The flags to give again on resuming, as the cache alone may not create a file outside its folder."""
    flags = []
    for flag, path in output_paths(settings).items():
        is_outside = not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(cache.parent))
        if is_outside and flag in (ENGINE, MODEL, ROUTE, TIMING_CACHE):
            flags.append(f"{flag}={path}")
    return flags


def _require_room(flag: str, path: Path, needed: int) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    free = shutil.disk_usage(folder).free
    if free <= needed:
        raise TunerError(
            f"{flag} {path} needs about {needed / 1e6:.1f} MB, and its disk has {free / 1e6:.1f} MB free. "
            "Free some space or choose another path."
        )
