"""The user's sample files, one sample at a time, with each tensor under the model's name for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.shapes import list_names, match_names, unknown_name
from tuner.core.tensors import TensorSpec
from tuner.data.names import brief_names
from tuner.data.options import TensorFile
from tuner.data.samples import formats
from tuner.data.samples.formats import Stored
from tuner.data.samples.sources import folder_items, numbered_files


@dataclass(frozen=True)
class Found:
    """A tensor, with the file that it came from."""

    path: Path
    tensor: Stored | None
    """None for raw bytes, which are read once their shape is known."""


@dataclass
class Loaded:
    """One sample's tensors."""

    source: Path
    tensors: dict[str, Found] = field(default_factory=dict)
    data_set: bool = False
    """Whether the source is an ONNX data set folder, which may hold outputs too."""


class Loader:
    """Reads the files of one flag."""

    def __init__(self, flag: str, role: str, specs: Sequence[TensorSpec], notes: list[str]) -> None:
        self._flag, self._role, self._notes = flag, role, notes
        self._names = [spec.name for spec in specs]

    def samples(self, entries: Sequence[Sequence[TensorFile]]) -> Iterator[Loaded]:
        for files in entries:
            if len(files) == 1 and files[0].name is None:
                for item in folder_items(files[0].path):
                    yield from self._from_item(item)
            elif files:
                yield self._from_files(files)

    def data_set(self, folder: Path) -> Loaded:
        loaded = Loaded(folder, data_set=True)
        for number, path in numbered_files(folder, self._role).items():
            name, array = formats.read_pb(path)
            # Model zoos often leave these names empty, or as they were before an export.
            if name not in self._names and number < len(self._names):
                name = self._names[number]
            self._add(loaded, name or path.name, Found(path, Stored.of(array)))
        return self._without_extras(loaded)

    def _from_item(self, path: Path) -> Iterator[Loaded]:
        if path.is_dir():
            yield self.data_set(path)
        elif formats.format_of(path) in ("npz", "json"):
            for tensors in _bundles(path):
                if list(tensors) == ["arr_0"] and len(self._names) == 1:
                    tensors = {self._names[0]: tensors["arr_0"]}
                found = {name: Found(path, tensor) for name, tensor in tensors.items()}
                yield self._without_extras(Loaded(path, found))
        else:
            yield self._from_files([TensorFile(None, path)])

    def _from_files(self, files: Sequence[TensorFile]) -> Loaded:
        loaded = Loaded(files[0].path)
        named = [(file.name, file.path) for file in files if file.name is not None]
        for name, path in match_names(named, self._names, self._flag, self._role, self._names).items():
            self._add(loaded, name, self._read_one(path, name)[1])
        for file in files:
            if file.name is None:
                self._add_unnamed(loaded, file.path)
        return loaded

    def _add_unnamed(self, loaded: Loaded, path: Path) -> None:
        name, found = self._read_one(path, None)
        if name in self._names:
            self._add(loaded, name, found)
        elif len(self._names) == 1:
            self._add(loaded, self._names[0], found)
        else:
            raise TunerError(
                f"{self._flag} {path} does not say which {self._role} it holds. "
                f"Write NAME:FILE for each of: {list_names(self._names)}."
            )

    def _read_one(self, path: Path, wanted: str | None) -> tuple[str, Found]:
        """One tensor, and the name that its file gives it, if any."""
        if folder_items(path) != [path] or path.is_dir():
            raise TunerError(f"{self._flag} {path} is a folder. Give it alone, without a tensor's name.")
        kind = formats.format_of(path)
        if kind == "pb":
            name, array = formats.read_pb(path)
            return name, Found(path, Stored.of(array))
        if kind == "npy":
            return "", Found(path, formats.open_npy(path))
        if kind == "raw":
            return "", Found(path, None)
        bundles = _bundles(path)
        tensors = next(bundles)
        name = wanted if wanted in tensors else next(iter(tensors), "")
        if next(bundles, None) is not None or (name != wanted and len(tensors) != 1):
            raise TunerError(f"{self._flag} {path} does not hold just one tensor. Give it alone, without a name.")
        return name, Found(path, tensors[name])

    def _add(self, loaded: Loaded, name: str, found: Found) -> None:
        if name in loaded.tensors:
            raise TunerError(
                f"{loaded.tensors[name].path} and {found.path} both hold the {self._role} {name!r} of one sample. "
                f"Repeat {self._flag} for each sample."
            )
        loaded.tensors[name] = found

    def _without_extras(self, loaded: Loaded) -> Loaded:
        """Other tensors are harmless beside a whole sample. Beside part of one, they are probably misspelt."""
        extras = [name for name in loaded.tensors if name not in self._names]
        if not extras:
            return loaded
        if not loaded.tensors.keys() >= set(self._names):
            raise unknown_name(f"The sample {loaded.source}", extras[0], self._role, self._names)
        self._notes.append(f"{self._flag} also holds {brief_names(extras)}. Only the model's {self._role}s are used.")
        loaded.tensors = {name: loaded.tensors[name] for name in self._names}
        return loaded


def _bundles(path: Path) -> Iterator[dict[str, Stored]]:
    if formats.format_of(path) == "npz":
        yield formats.open_npz(path)
        return
    for tensors in formats.read_json(path):
        yield {name: Stored.of(array) for name, array in tensors.items()}
