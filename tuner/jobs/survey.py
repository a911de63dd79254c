"""Listing and hashing the user's files. It runs on the user's own machine, since others may not see them."""

from pathlib import Path

from tuner.errors import TunerError
from tuner.files import sha256
from tuner.model import model_files
from tuner.plain import Plain
from tuner.samples.sources import sample_files
from tuner.settings.forms import read_settings
from tuner.settings.paths import input_paths
from tuner.workers.child import Workplace
from tuner.workers.protocol import FileSet


def run(request: Plain, place: Workplace) -> dict[str, FileSet]:
    place.stage("reading the model and the samples")
    found = {}
    for role, paths in input_paths(read_settings(request, Path("/"))).items():
        for path in paths:
            try:
                found[str(path)] = _file_set(role, path)
            except OSError as error:
                raise TunerError(f"Cannot read the {role} {path}: {error.strerror}. Check the path.") from None
    return found


def _file_set(role: str, path: Path) -> FileSet:
    if role == "model":
        files = model_files(path)
    else:
        files = sample_files(path) if role in ("samples", "references") else [path]
    folder = path if path.is_dir() else path.parent
    return FileSet(str(folder), {str(file.relative_to(folder)): sha256(file) for file in files})
