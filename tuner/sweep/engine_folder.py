"""Delivering a recorded program's engine as a folder: each model under its own name, with the files that lay beside it.

Every file passes the write gate. A list in the folder says which of the small files a later delivery may replace.
"""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

import msgspec

from tuner.core.errors import TunerError
from tuner.core.files import replacing, sha256, starts_with, write_text
from tuner.core.write_gate import Destination, FileKind, StoredPath, WriteGate
from tuner.data.recording.reader import RecordedModel
from tuner.execution.protocol import FileSet
from tuner.measure.options import recorded_models
from tuner.measure.service import EngineFiles
from tuner.settings import Settings
from tuner.settings.paths import output_paths
from tuner.store.reading import HEADER_START
from tuner.store.rows import Trial
from tuner.subject.recorded.manifest import MANIFEST, plan_name, read_manifest
from tuner.sweep.file_kinds import engine_of

_FLAG = "--saveEngine"
_LIST = ".tuner-files.json"
_MAX_SMALL_BYTES = 64 << 20
"""The largest tokenizers take about half of this."""
_MAX_ALIKE = 32
"""More files of one suffix than this are data, and no part of a model."""
_OTHER_MODELS = (".onnx", ".onnx_data", ".data", ".ort", ".plan", ".engine", ".weights", ".safetensors")


class _Delivered(msgspec.Struct):
    """The list in the folder."""

    tuner_files: dict[str, str]
    """SHA-256 by name."""


class EngineFolder:
    """Making it refuses a folder that could not take the files."""

    def __init__(
        self,
        gate: WriteGate,
        path: Path,
        settings: Settings,
        surveyed: Mapping[str, FileSet],
        stored: StoredPath | None,
    ) -> None:
        if os.path.lexists(path) and not path.is_dir():
            raise TunerError(f"With a recording, {_FLAG} names a folder, and {path} is a file. Choose another path.")
        self.path = path
        self._gate, self._stored = gate, stored
        self._models = [model for model in recorded_models(settings) if str(model.file) in surveyed]
        self._surveyed = surveyed
        opens = settings.traits.opens
        self._drops_in = any(opens and opens(model.file) for model in self._models if model.is_called)
        self._engine_kind = engine_of(settings.backend)
        self._copy_kind = FileKind("one that the tuner saved there", self._is_listed)

        not_small = {Path(files.folder, name) for files in surveyed.values() for name in files.hashes}
        not_small.update(output_paths(settings).values())
        self._small = _small_files(self._models, not_small)
        gate.protect(self._small.values())
        self._claim()

    @property
    def paths(self) -> list[Path]:
        """Those that it may write, but for weight files."""
        names = [self._engine_name(model) for model in self._models]
        return [self.path / name for name in (*names, *self._small, _LIST)]

    def deliver(self, engine: EngineFiles) -> dict[str, str]:
        """Gives the files' digests by name. All are copied before any takes its place: they were checked together."""
        sources = {name: (file, sha256(file)) for name, file in self._small.items() if file.is_file()}
        engines = self._engine_sources(engine, sources)
        with ExitStack() as arriving:
            # They take their places in the reverse order, so a model never names weights that are not there.
            for name, (file, digest) in [*engines.items(), *sources.items()]:
                if _holds(self.path / name, digest):
                    continue
                kind = self._model_kind if name in engines else self._copy_kind
                copy = arriving.enter_context(replacing(self._destination(name, kind).approved()))
                if name in self._small:
                    copy.chmod(file.stat().st_mode & 0o666 | 0o600)
                shutil.copyfile(file, copy)
                if sha256(copy) != digest:
                    raise TunerError(f"{file} has changed since it was checked. Use --continue.")
        digests = {name: digest for name, (_, digest) in (sources | engines).items()}
        listing = self._destination(_LIST, _LIST_KIND).approved()
        write_text(listing, msgspec.json.encode(_Delivered(digests)).decode())
        return digests | {_LIST: sha256(listing)}

    def _engine_sources(self, engine: EngineFiles, others: dict[str, tuple[Path, str]]) -> dict[str, tuple[Path, str]]:
        """Each model's file with its digest. Their weight files are added to `others`."""
        manifest, built = engine
        parts = read_manifest(manifest)
        engines = {}
        for model in self._models:
            if model.name in parts:
                files, main, weights = built, parts[model.name].engine, parts[model.name].weights
            elif self._drops_in:  # the program opens it, and no recorded request calls it
                files, main = self._surveyed[str(model.file)], model.file.name
                weights = tuple(name for name in files.hashes if name != main)
            else:
                continue
            engines[self._engine_name(model)] = Path(files.folder, main), files.hashes[main]
            for name in weights:
                others[str(Path(model.name).parent / name)] = Path(files.folder, name), files.hashes[name]
        return engines

    @property
    def _model_kind(self) -> FileKind:
        def recognises(path: Path) -> bool:
            return self._engine_kind.recognises(path) or self._is_listed(path)

        return FileKind(self._engine_kind.name, recognises)

    def _claim(self) -> None:
        for model in self._models:
            path = self.path / self._engine_name(model)
            # A model that was never called is copied as it is, and so may be there already.
            if model.is_called or not _holds(path, self._surveyed[str(model.file)].hashes[model.file.name]):
                self._gate.claim(_FLAG, path, self._model_kind, self._stored)
        for name, file in self._small.items():
            if not (self.path / name).is_file() or not _holds(self.path / name, sha256(file)):
                self._gate.claim(_FLAG, self.path / name, self._copy_kind, self._stored)
        self._gate.claim(_FLAG, self.path / _LIST, _LIST_KIND, self._stored)

    def _destination(self, name: str, kind: FileKind) -> Destination:
        return Destination(self._gate, _FLAG, self.path / name, kind, self._stored)

    def _engine_name(self, model: RecordedModel) -> str:
        if self._drops_in:
            return model.name
        return plan_name(model.name)

    def _is_listed(self, path: Path) -> bool:
        return sha256(path) in _listed(self.path).values()


def is_saved_at(path: Path, trial: Trial) -> bool:
    """Whether that file or folder is the trial's engine."""
    if trial.engine != MANIFEST:
        return _holds(path, trial.engine_hash)
    wanted = {digest for name, digest in trial.engine_files.items() if name != MANIFEST}
    there = {digest for name, digest in _listed(path).items() if digest in wanted and _holds(path / name, digest)}
    return wanted == there


def files_in(folder: Path, settings: Settings) -> FileSet:
    """Those of a delivered folder that its engines consist of."""
    names = [name for name in _listed(folder) if name.endswith(".weights") and ".." not in Path(name).parts]
    for model in recorded_models(settings):
        names += [model.name, plan_name(model.name)]
    return FileSet(str(folder), {name: sha256(folder / name) for name in names if (folder / name).is_file()})


def _listed(folder: Path) -> dict[str, str]:
    if not (folder / _LIST).is_file():
        return {}
    try:
        return msgspec.json.decode((folder / _LIST).read_bytes(), type=_Delivered).tuner_files
    except (OSError, ValueError):
        return {}


_LIST_KIND = FileKind("the tuner's list of files", lambda path: starts_with(path, b'{"tuner_files"'))


def _small_files(models: Collection[RecordedModel], excluded: Collection[Path]) -> dict[str, Path]:
    """By their names in the folder. Of two with one name, the first counts."""
    found: dict[str, Path] = {}
    for model in models:
        if not model.was_file:
            continue
        beside = [path for path in sorted(model.file.parent.iterdir()) if _lies_beside(path, model.file)]
        alike = Counter(path.suffix for path in beside)
        for path in beside:
            if path not in excluded and alike[path.suffix] <= _MAX_ALIKE and _is_small_file(path):
                found.setdefault(str(Path(model.name).with_name(path.name)), path)
    return found


def _lies_beside(path: Path, model: Path) -> bool:
    """A download cache links a model and its files into one folder. Any other link may lead to anything."""
    return not path.is_symlink() or Path(os.path.realpath(path)).parent == Path(os.path.realpath(model)).parent


def _is_small_file(path: Path) -> bool:
    if path.name.startswith(".") or path.suffix.lower() in _OTHER_MODELS:
        return False
    if not path.is_file() or not os.access(path, os.R_OK) or path.stat().st_size > _MAX_SMALL_BYTES:
        return False
    return not starts_with(path, HEADER_START)


def _holds(path: Path, digest: str | None) -> bool:
    return path.is_file() and sha256(path) == digest
