"""Reading a recording, which may be anyone's. Importing this does not load NumPy."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from tuner.core.errors import TunerError
from tuner.data.recording.layout import FORMAT, FORMAT_VERSION, HEADER, MODELS, OWN_MODELS, REQUESTS, TENSORS
from tuner.graph.wire_format import is_onnx_file

T = TypeVar("T")
_Count = Annotated[int, Meta(ge=0)]
_FileName = Annotated[str, Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00-\x1f]{1,255}\Z")]
_PathText = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]
_MAX_CALL_MS = 1e12
"""Some thirty years. Sums of such times stay finite."""
_MAX_DEPTH = 2
"""Of the folders between models that belong together and the one that holds them all, as in onnx/encoder/."""
_ORT_FORMAT = b"ORTM"
"""The second word of a file in ONNX Runtime's own format."""


class Header(msgspec.Struct):
    """What marks a folder as a recording."""

    format: str
    format_version: int
    max_bytes: int = 0


class ModelEntry(msgspec.Struct):
    """A model that the program opened."""

    key: str
    name: _FileName
    path: _PathText = ""
    """Empty for a model that was opened from memory."""
    relative: _PathText = ""
    """From the recording, so that the two can be moved together."""
    is_called: bool = False


class Link(msgspec.Struct):
    """An output of an earlier call in the same request."""

    call: _Count
    output: str


class Input(msgspec.Struct):
    """One input of a call. It has a link, or its values in one of three forms."""

    dtype: Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]*\Z")]
    shape: tuple[_Count, ...]
    link: Link | None = None
    file: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\.npy\Z")] | None = None
    base64: bytes | None = None
    text: list[str] | None = None


class Call(msgspec.Struct):
    """One run of one model."""

    call: _Count
    """Its number, which rises within a request."""
    model: str
    ms: Annotated[float, Meta(ge=0, le=_MAX_CALL_MS)]
    """What it took in the recorded program."""
    inputs: dict[str, Input]
    outputs: tuple[str, ...]
    """Those that the program asked for."""


Request = tuple[Call, ...]
"""Calls that links join, in the order in which they ran."""


@dataclass(frozen=True)
class RecordedModel:
    """A model of the program, and where it is now."""

    key: str
    file: Path
    name: str
    """Its path in a folder of tuned models. That is its file's name, unless the models lie in several folders."""
    was_file: bool
    is_called: bool
    label: str
    """Its name as a word, by which knobs and outputs tell the models apart."""


def read_models(folder: Path) -> list[RecordedModel]:
    """Raises TunerError where the folder is no recording, or a model that it calls is gone."""
    _check_header(folder)
    entries = {entry.key: entry for entry in _read_lines(folder / MODELS, ModelEntry)}
    names = _distinct_names(list(entries.values()), folder)
    file_names = [entry.name for entry in entries.values()]
    labels = _labels(names if _has_twins(file_names) else file_names)
    models = []
    for entry, name, label in zip(entries.values(), names, labels, strict=True):
        file = _find(entry, name, folder)
        # One that is never called is copied unread, so a recording must not get to name just any file.
        if file and (entry.is_called or _is_model(file)):
            models.append(RecordedModel(entry.key, file, name, bool(entry.path), entry.is_called, label))
        elif entry.is_called:
            raise TunerError(
                f"The recorded program opened {entry.path or name}, which is not there now. "
                f"Put it back, or put it at {folder / OWN_MODELS / name}."
            )
    return sorted(models, key=lambda model: model.name)


def read_requests(folder: Path) -> Iterator[Request]:
    """In a random order that is always the same, so that the first few are a fair sample."""
    keys = {entry.key for entry in _read_lines(folder / MODELS, ModelEntry) if entry.is_called}
    for path in sorted((folder / REQUESTS).glob("*.jsonl")):
        calls = sorted(_read_lines(path, Call), key=lambda call: call.call)
        _check_calls(calls, keys, path)
        if calls:
            yield tuple(calls)


def recording_files(folder: Path) -> list[Path]:
    """All that a replay reads, but for the models."""
    files = [folder / HEADER, folder / MODELS]
    return files + sorted((folder / REQUESTS).glob("*.jsonl")) + sorted((folder / TENSORS).glob("*.npy"))


def damaged(path: Path, reason: str) -> TunerError:
    return TunerError(f"The recording is damaged at {path}: {reason}. Record the program again.")


def _check_header(folder: Path) -> None:
    path = folder / HEADER
    if not path.is_file():
        raise TunerError(f"{folder} is not a recording. Give the folder that `tuner record --out` wrote.")
    try:
        header = msgspec.json.decode(path.read_bytes(), type=Header)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    if header.format != FORMAT:
        raise damaged(path, f"its format is not {FORMAT}")
    if header.format_version > FORMAT_VERSION:
        raise TunerError(f"A later version of the tuner made the recording {folder}. Upgrade the tuner.")


def _read_lines(path: Path, kind: type[T]) -> list[T]:
    """A last line with no end is what a kill left of a call, and is passed over."""
    if not path.exists():
        return []
    if not path.is_file():
        raise damaged(path, "it is not a regular file")
    *lines, _ = path.read_bytes().split(b"\n")
    try:
        return [msgspec.json.decode(line, type=kind) for line in lines]
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None


def _check_calls(calls: Sequence[Call], models: set[str], path: Path) -> None:
    earlier: set[int] = set()
    for call in calls:
        if call.model not in models:
            raise damaged(path, f"call {call.call} names a model that {MODELS} lacks")
        if call.call in earlier:
            raise damaged(path, f"call {call.call} is there twice")
        for given in call.inputs.values():
            if given.link and given.link.call not in earlier:
                raise damaged(path, f"call {call.call} reads from a call that did not come before it")
        earlier.add(call.call)


def _distinct_names(entries: Sequence[ModelEntry], folder: Path) -> list[str]:
    """Each model keeps its place among the others, as unet/model.onnx does, since the program looks for it there.

    Models that lie far apart, as in a download cache, have no such place. They keep it only where names would clash.
    """
    file_names = [entry.name for entry in entries]
    folders = [os.path.dirname(os.path.abspath(os.sep + entry.path)) for entry in entries if entry.path]
    names = list(file_names)
    for index, entry in enumerate(entries):
        if entry.path:
            own_folder = os.path.dirname(os.path.abspath(os.sep + entry.path))
            inside = os.path.relpath(own_folder, os.path.commonpath(folders))
            names[index] = os.path.normpath(os.path.join(inside, entry.name))
    if not _has_twins(file_names) and any(name.count(os.sep) > _MAX_DEPTH for name in names):
        return file_names
    if _has_twins(names):
        [(name, _)] = Counter(names).most_common(1)
        raise damaged(folder / MODELS, f"it lists {name} twice")
    return names


def _has_twins(names: Sequence[str]) -> bool:
    return len(set(names)) < len(names)


def _is_model(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(8)[4:] == _ORT_FORMAT or is_onnx_file(path)
    except OSError:
        return False


def _labels(names: Sequence[str]) -> list[str]:
    """A knob may be named in any letter case, so labels differ in more than that."""
    taken: set[str] = set()
    labels = {}
    for name in sorted(names):
        label = re.sub(r"\W+", "_", os.path.splitext(name)[0].removesuffix("/model"), flags=re.ASCII)
        while label.lower() in taken:
            label += "_"
        taken.add(label.lower())
        labels[name] = label
    return [labels[name] for name in names]


def _find(entry: ModelEntry, name: str, folder: Path) -> Path | None:
    places = [folder / OWN_MODELS / name]
    if entry.path:
        places += [Path(os.path.abspath(folder.resolve() / entry.relative)), Path(entry.path)]
    for place in places:
        if place.name == entry.name and place.is_file():
            return place
    return None
