"""Writes one formulation of a workload as a plain model, with samples as the raw bytes that trtexec reads."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import yaml
from onnx import GraphProto, helper

from tuner.core.errors import TunerError
from tuner.core.files import replacing, starts_with
from tuner.core.write_gate import FileKind, WriteGate
from tuner.graph.wire_format import is_onnx_file
from workloads.protocol import Problem, Tensors

MODEL, CONFIG = "model.onnx", "tuner.yaml"
# trtexec fails a loss that equals its threshold, so integers, which must be equal, get one between 0 and 1.
_EXACT = {"accuracyAlgorithm": "lInf", "accuracyThreshold": 0.5}
_FLOAT_ERROR = 1e-4
_KINDS = {
    ".onnx": FileKind("an ONNX model", is_onnx_file),
    ".yaml": FileKind("an export's settings", lambda path: starts_with(path, f"model: {MODEL}".encode())),
    ".bin": FileKind("a tensor's bytes", lambda path: path.suffix == ".bin"),
}


def refuse_occupied(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise TunerError(f"--out {folder} is a file. Give the name of a folder.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise TunerError(f"--out {folder} is not empty. Choose another folder, or add --overwrite.")


def write_export(problem: Problem, route: Mapping[str, str], folder: Path, data: Path | None) -> list[str]:
    """Returns the flags that name the files, relative to the folder. `problem` was read from `data`."""
    model, samples = problem.graph(route), problem.samples()
    types = {info.name: helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type) for info in model.graph.output}
    references = [
        {name: array.astype(types[name]) for name, array in problem.reference(sample).items()} for sample in samples
    ]
    # A sweep gives every formulation the same inputs, but an export is of one.
    read = set(_names_read(model.graph))
    for info in [info for info in model.graph.input if info.name not in read]:
        model.graph.input.remove(info)
    samples = [{name: array for name, array in sample.items() if name in read} for sample in samples]
    contents = {MODEL: model.SerializeToString()}
    files = {
        "loadInputs": [_add_raw(contents, f"input{number}", tensors) for number, tensors in enumerate(samples)],
        "loadRefOutputs": [_add_raw(contents, f"output{number}", tensors) for number, tensors in enumerate(references)],
    }
    accuracy = _accuracy(references)
    contents[CONFIG] = yaml.safe_dump({"model": MODEL, **files, **accuracy}, sort_keys=False).encode()
    _write_all(contents, folder, data)
    flags = [f"--onnx={MODEL}"]
    for number in range(len(samples)):
        flags += [f"--refPair={number}"] if len(samples) > 1 else []  # trtexec refuses it for a single pair.
        flags += [f"--{flag}={lists[number]}" for flag, lists in files.items()]
    return flags + [f"--{flag}={value}" for flag, value in accuracy.items()]


def _names_read(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g)


def _accuracy(references: list[Tensors]) -> Mapping[str, object]:
    """trtexec has no relative loss, so the bound is a share of the largest expected value."""
    arrays = [array for tensors in references for array in tensors.values()]
    if all(array.dtype.kind == "i" for array in arrays):
        return _EXACT
    largest = max(float(np.abs(array).max()) for array in arrays) or 1.0
    return {"accuracyAlgorithm": "lInf", "accuracyThreshold": float(f"{_FLOAT_ERROR * largest:.1e}")}


def _add_raw(contents: dict[str, bytes], stem: str, tensors: Tensors) -> str:
    for name, array in tensors.items():
        contents[f"{stem}_{name}.bin"] = array.tobytes()
    return ",".join(f"{name}:{stem}_{name}.bin" for name in tensors)


def _write_all(contents: dict[str, bytes], folder: Path, data: Path | None) -> None:
    """Nothing is written unless everything can be."""
    gate = WriteGate()
    if data:
        gate.protect([data])
    destinations = {}
    for name in contents:
        destinations[name] = gate.claim("--out", folder / name, _KINDS[Path(name).suffix])
    for name, destination in destinations.items():
        with replacing(destination.approved()) as partial:
            partial.write_bytes(contents[name])
