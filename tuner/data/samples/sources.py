"""Which files a --loadInputs or --loadRefOutputs path stands for."""

import re
from collections import defaultdict
from pathlib import Path

from tuner.core.errors import TunerError

_DATA_SET = re.compile(r"test_data_set_\d+")
_DATA_SET_FILE = re.compile(r"(input|output)_(\d+)\.pb")
_SUFFIXES = (".npz", ".npy", ".json")
_SINGLE_TENSOR_SUFFIXES = (".bin", ".pb", ".raw")
"""These are read only when they are named, but in a folder they would be samples that go unread."""
_JSON_START_BYTES = 4096


def sample_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder that would be read, in a stable order."""
    files = []
    for item in folder_items(path):
        if item.is_dir():
            files += _data_set_files(item)
        else:
            files.append(item)
    return files


def folder_items(path: Path) -> list[Path]:
    """The sample files or ONNX data set folders at a path, with sample 2 before sample 10."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise _not_a_file(path)
    kinds = _items_by_kind(path)
    if not kinds:
        raise TunerError(
            f"The folder {path} holds no samples. Fill it with .npz, .npy or .json files, or test_data_set_N folders."
        )
    if len(kinds) > 1:
        found = " and ".join(f"{len(items)} {kind}" for kind, items in kinds.items())
        raise TunerError(
            f"The folder {path} mixes {found}, so it is not clear which are the samples. Keep one kind in it, or give "
            "each kind a folder and a flag of its own."
        )
    (items,) = kinds.values()
    for item in items:
        if not item.is_file() and not item.is_dir():
            raise _not_a_file(item)
    return items


def _not_a_file(path: Path) -> TunerError:
    problem = "is not a regular file" if path.exists() else "does not exist"
    return TunerError(f"The sample {path} {problem}. Check the path; one with a colon in it needs quotes.")


def _items_by_kind(folder: Path) -> dict[str, list[Path]]:
    """Files that cannot be samples, such as a README or the pictures that they were made from, are left out."""
    kinds: dict[str, list[Path]] = defaultdict(list)
    for entry in _entries(folder):
        suffix = entry.suffix.lower()
        if entry.is_dir():
            if _DATA_SET.fullmatch(entry.name):
                kinds["test_data_set_N"].append(entry)
        elif _DATA_SET_FILE.fullmatch(entry.name):
            kinds["ONNX data set"] = [folder]
        elif suffix in (*_SUFFIXES, *_SINGLE_TENSOR_SUFFIXES):
            kinds[suffix].append(entry)
    if kinds.keys() <= set(_SINGLE_TENSOR_SUFFIXES):
        return {}
    if len(kinds) > 1 and ".json" in kinds and not any(map(_is_polygraphys, kinds[".json"])):
        del kinds[".json"]
    return kinds


def _is_polygraphys(path: Path) -> bool:
    """Any other JSON file beside the samples describes them."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return b'"array"' in file.read(_JSON_START_BYTES)
    except OSError:
        return True


def numbered_files(data_set: Path, role: str) -> dict[int, Path]:
    """A data set's `input_N.pb` or `output_N.pb` files, by N."""
    files = {}
    for entry in _entries(data_set):
        match = _DATA_SET_FILE.fullmatch(entry.name)
        if match and match[1] == role:
            files[int(match[2])] = entry
    return files


def _data_set_files(folder: Path) -> list[Path]:
    return [*numbered_files(folder, "input").values(), *numbered_files(folder, "output").values()]


def _entries(folder: Path) -> list[Path]:
    try:
        # Hidden files include the `._name.npz` companions that macOS writes.
        visible = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise TunerError(f"Cannot read the folder {folder}: {error.strerror}. Check the path.") from None
    return sorted(visible, key=_natural_order)


def _natural_order(entry: Path) -> tuple[list[str], str]:
    parts = re.split("([0-9]+)", entry.name)
    parts[1::2] = [number.zfill(40) for number in parts[1::2]]
    return parts, entry.name
