"""The right answers that --loadLabels gives: one run of integers for an output, dealt out to the samples in order."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.files import read_text
from tuner.core.shapes import unknown_name
from tuner.core.tensors import Shape
from tuner.core.text import shorten
from tuner.data.elements import Array, family
from tuner.data.options import TensorFile
from tuner.data.samples import formats
from tuner.data.samples.sources import folder_items

MAX_LABEL_BYTES = 64 << 20
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?|-?[0-9](\.[0-9]*)?[eE]\+(0[0-9]|1[0-7])")
_NAMES = ("label", "labels")


def load_labels(entries: Sequence[Sequence[TensorFile]], outputs: Sequence[str]) -> dict[str | None, Array]:
    """By output. None is the one that the flag does not name."""
    parts: dict[str | None, list[Array]] = {}
    for file in (file for files in entries for file in files):
        if file.name is not None and file.name not in outputs:
            raise unknown_name("--loadLabels", file.name, "output", outputs)
        parts.setdefault(file.name, []).extend(map(read_labels, folder_items(file.path)))
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def read_labels(path: Path) -> Array:
    kind = formats.format_of(path)
    if kind not in ("npy", "npz"):
        return _read_text(path)
    tensors = formats.open_npz(path) if kind == "npz" else {"labels": formats.open_npy(path)}
    named = [name for name in tensors if name.lower() in _NAMES] or list(tensors)
    if len(named) != 1:
        raise TunerError(f"--loadLabels {path} does not say which of its arrays holds labels. Name it `labels`.")
    tensor = tensors[named[0]]
    if math.prod(tensor.shape) * tensor.dtype.itemsize > MAX_LABEL_BYTES:
        raise TunerError(f"--loadLabels {path} is over the limit of {MAX_LABEL_BYTES >> 20} MiB. Split it in several.")
    array = tensor.read().reshape(-1)
    with np.errstate(invalid="ignore"):
        if family(array.dtype) not in ("bool", "integer", "float") or (array.astype(np.int64) != array).any():
            raise TunerError(f"--loadLabels {path} does not hold whole numbers. Save each answer's class number.")
    return array.astype(np.int64)


def _read_text(path: Path) -> Array:
    """Integers in any layout: lines, a table's only column or the one headed `label`, or a JSON list."""
    text = read_text(path, "labels", MAX_LABEL_BYTES)
    try:
        words = _label_column(text)
    except csv.Error as error:
        raise TunerError(f"--loadLabels {path} is not a whole table: {error}. Save just the labels.") from None
    words = words or re.findall(r'[^\s,;"\[\]]+', re.sub(r'\A\s*"?[A-Za-z_][\w ]*"?[ \t]*\n', "", text))
    if (wrong := next((word for word in words if not _INTEGER.fullmatch(word)), None)) is not None:
        raise TunerError(
            f"--loadLabels {path} holds {shorten(wrong, 40)!r}. Write each answer's class number, one to a line or in "
            "a column headed `label`."
        )
    return np.array([int(Decimal(word)) for word in words], np.int64)


def _label_column(text: str) -> list[str]:
    """Nothing, unless the text is a table of several columns with that one among them."""
    text = text.lstrip("\n")
    if not (separator := re.search("[,;\t]", heading := text.partition("\n")[0])) or "label" not in heading.lower():
        return []
    rows = csv.reader(io.StringIO(text), delimiter=separator[0], skipinitialspace=True)
    columns = [at for at, name in enumerate(next(rows)) if name.strip().lower() in _NAMES]
    return ["".join(row[columns[0] :][:1]).strip() for row in rows if any(row)] if len(columns) == 1 else []


def deal(output: str, labels: Array, shapes: Sequence[Shape], has_scores: bool) -> Iterator[Array]:
    """Each sample's labels. `shapes` are the output's."""
    counts = [math.prod(shape[:-1] if has_scores else shape) for shape in shapes]
    if len(labels) != sum(counts):
        raise TunerError(
            f"--loadLabels gives {len(labels):,} labels, but {output!r} has {sum(counts):,} answers in "
            f"{len(shapes):,} samples. Give one for each, in the samples' order, with -1 where there is none."
        )
    if not (labels >= 0).any():
        raise TunerError("--loadLabels holds only negative numbers, which mean no label. Give class numbers from 0.")
    for shape, own in zip(shapes, np.split(labels, np.cumsum(counts)[:-1]), strict=True):
        if has_scores and own.max(initial=0) >= shape[-1]:
            raise TunerError(
                f"--loadLabels holds the class {own.max()}, but {output!r} has {shape[-1]} classes. Count them from 0."
            )
        yield own
