"""Which files a --loadInputs or --loadRefOutputs path stands for."""

import re
from pathlib import Path

from tuner.core.errors import TunerError

_DATA_SET = re.compile(r"test_data_set_\d+")
_DATA_SET_FILE = re.compile(r"(input|output)_(\d+)\.pb")
_SUFFIXES = (".npz", ".npy", ".json")


def sample_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder that would be read, in a stable order."""
    return [file for item in folder_items(path) for file in (_data_set_files(item) if item.is_dir() else [item])]


def folder_items(path: Path) -> list[Path]:
    """The sample files or ONNX data set folders at a path, with sample 2 before sample 10."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise TunerError(f"The sample {path} {problem}. Check the path; one with a colon in it needs quotes.")
    entries = _entries(path)
    if data_sets := [entry for entry in entries if _DATA_SET.fullmatch(entry.name) and entry.is_dir()]:
        return data_sets
    if _data_set_files(path):
        return [path]
    for suffix in _SUFFIXES:
        if files := [entry for entry in entries if entry.suffix.lower() == suffix and not entry.is_dir()]:
            return [item for file in files for item in folder_items(file)]
    raise TunerError(
        f"The folder {path} holds no samples. Fill it with .npz, .npy or .json files, or test_data_set_N folders."
    )


def numbered_files(data_set: Path, role: str) -> dict[int, Path]:
    """A data set's `input_N.pb` or `output_N.pb` files, by N."""
    matches = ((_DATA_SET_FILE.fullmatch(file.name), file) for file in _entries(data_set))
    return {int(match[2]): file for match, file in matches if match and match[1] == role}


def _data_set_files(folder: Path) -> list[Path]:
    return [file for role in ("input", "output") for file in numbered_files(folder, role).values()]


def _entries(folder: Path) -> list[Path]:
    def natural(entry: Path) -> tuple[list[str], str]:
        parts = re.split("([0-9]+)", entry.name)
        return [part.zfill(40) if at % 2 else part for at, part in enumerate(parts)], entry.name

    try:
        # Hidden files include the `._name.npz` companions that macOS writes.
        return sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural)
    except OSError as error:
        raise TunerError(f"Cannot read the folder {folder}: {error.strerror}. Check the path.") from None
