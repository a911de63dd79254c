"""Listing and hashing the user's files. It runs on the user's own machine, since others may not see them."""

from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.plain import Plain, from_plain
from tuner.data.recording.reader import recording_files
from tuner.data.samples.sources import sample_files
from tuner.execution.protocol import FileSet
from tuner.execution.worker import JobContext
from tuner.graph.model import model_files
from tuner.graph.wire_format import is_onnx_file
from tuner.measure.options import MeasureOptions, input_paths, recorded_models

MAX_UNCHECKED_BYTES = 64 << 20
"""A smaller file is hashed in a moment, so its reader is soon enough to refuse it."""


def run(request: Plain, context: JobContext) -> dict[str, FileSet]:
    context.begin("reading the model and the samples")
    found = {}
    settings = from_plain(request, MeasureOptions)
    by_role = input_paths(settings)
    for model in recorded_models(settings):
        # One that the program only opens is copied as it is, whatever its format.
        by_role.setdefault("model" if model.is_called else "engine", []).append(model.file)
    for role, paths in by_role.items():
        for path in paths:
            try:
                found[str(path)] = _file_set(role, path, settings)
            except OSError as error:
                raise TunerError(f"Cannot read the {role} {path}: {error.strerror}. Check the path.") from None
    return found


def _file_set(role: str, path: Path, settings: MeasureOptions) -> FileSet:
    files = _files_of(role, path)
    for file in files:
        if file.exists() and not file.is_file():
            raise TunerError(f"The {role} {file} is not a regular file. Save it in one.")
    for file in files:
        if file.stat().st_size > MAX_UNCHECKED_BYTES:
            _check_limits(role, file, settings)
    folder = path
    if not path.is_dir():
        folder = path.parent
    hashes = {str(file.relative_to(folder)): sha256(file) for file in files}
    return FileSet(str(folder), hashes)


def _files_of(role: str, path: Path) -> list[Path]:
    """A model comes with its weights, and a folder of samples stands for the files in it."""
    if role == "model":
        return model_files(path)
    if role == "engine" and path.is_file() and is_onnx_file(path):
        return model_files(path)
    if role == "recording":
        return recording_files(path)
    if role in ("samples", "references", "labels"):
        return sample_files(path)
    return [path]


def _check_limits(role: str, file: Path, settings: MeasureOptions) -> None:
    """From its size and headers, so that a file past a limit is not hashed first."""
    from tuner.data.samples import formats, labels
    from tuner.subject.workload import check_data

    if role == "workload data":
        check_data(settings)
    elif role == "labels":
        labels.read_labels(file)
    elif role in ("samples", "references"):
        formats.check_limits(file)
