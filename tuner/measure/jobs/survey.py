"""Listing and hashing the user's files. It runs on the user's own machine, since others may not see them."""

from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.plain import Plain, from_plain
from tuner.data.samples.sources import sample_files
from tuner.execution.protocol import FileSet
from tuner.execution.worker import JobContext
from tuner.graph.model import model_files
from tuner.graph.sniffing import is_onnx_file
from tuner.measure.options import MeasureOptions, input_paths


def run(request: Plain, context: JobContext) -> dict[str, FileSet]:
    context.begin("reading the model and the samples")
    found = {}
    for role, paths in input_paths(from_plain(request, MeasureOptions)).items():
        for path in paths:
            try:
                found[str(path)] = _file_set(role, path)
            except OSError as error:
                raise TunerError(f"Cannot read the {role} {path}: {error.strerror}. Check the path.") from None
    return found


def _file_set(role: str, path: Path) -> FileSet:
    if role == "model" or (role == "engine" and path.is_file() and is_onnx_file(path)):
        files = model_files(path)
    else:
        files = sample_files(path) if role in ("samples", "references", "labels") else [path]
    if odd := next((file for file in files if file.exists() and not file.is_file()), None):
        raise TunerError(f"The {role} {odd} is not a regular file. Save it in one.")
    folder = path if path.is_dir() else path.parent
    return FileSet(str(folder), {str(file.relative_to(folder)): sha256(file) for file in files})
