"""The prepared samples on disk. Each file is a line of JSON that lists its tensors, then their bytes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.files import write_error
from tuner.core.tensors import Tensors
from tuner.data.elements import Array, bytes_of, dtype_named, family


@dataclass(frozen=True)
class References:
    """One sample's expected outputs."""

    tensors: Tensors
    from_default: tuple[str, ...] = ()
    """The outputs whose reference is whatever the default route gives."""
    unshaped: tuple[str, ...] = ()
    """Those read from raw bytes whose shape only a run can tell. They are stored flat."""


def write_inputs(folder: Path, index: int, inputs: Mapping[str, Array]) -> None:
    write_tensors(folder / f"{index}.inputs", inputs, {})


def read_inputs(folder: Path, index: int) -> Tensors:
    return read_tensors(folder / f"{index}.inputs")[0]


def write_references(folder: Path, index: int, references: References) -> None:
    header = {"from_default": references.from_default, "unshaped": references.unshaped}
    write_tensors(folder / f"{index}.references", references.tensors, header)


def read_references(folder: Path, index: int) -> References:
    tensors, header = read_tensors(folder / f"{index}.references")
    return References(tensors, tuple(header["from_default"]), tuple(header["unshaped"]))


def write_labels(folder: Path, index: int, labels: Mapping[str, Array]) -> None:
    write_tensors(folder / f"{index}.labels", labels, {})


def read_labels(folder: Path, index: int) -> Tensors:
    return read_tensors(folder / f"{index}.labels")[0]


def write_tensors(path: Path, tensors: Mapping[str, Array], header: dict[str, Any]) -> None:
    entries, blocks = [], []
    for name, tensor in tensors.items():
        array = np.asarray(tensor, order="C")
        entries.append({"name": name, "dtype": array.dtype.name, "shape": array.shape})
        if family(array.dtype) == "text":
            entries[-1]["text"] = [str(item) for item in array.flat]
        else:
            blocks.append(bytes_of(array))
    try:
        with path.open("wb") as file:
            file.write(json.dumps(header | {"tensors": entries}).encode() + b"\n")
            file.writelines(blocks)
    except OSError as error:
        raise write_error(path, error) from None


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    tensors = {}
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            for entry in header["tensors"]:
                if "text" in entry:
                    array = np.array(entry["text"], dtype=object).reshape(entry["shape"])
                else:
                    array = np.empty(entry["shape"], dtype_named(entry["dtype"]))
                    if file.readinto(bytes_of(array)) != array.nbytes:
                        raise ValueError("it is cut short")
                tensors[entry["name"]] = array
    except (OSError, ValueError) as error:
        raise TunerError(f"Cannot read the prepared sample {path}: {error}. Run the command again.") from None
    return tensors, header
