"""The right answers that --loadLabels gives: one run of integers for an output, dealt out to the samples in order."""

import csv
import io
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from pathlib import Path

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.files import read_text
from tuner.core.shapes import unknown_name
from tuner.core.tensors import Shape
from tuner.core.text import shorten
from tuner.data.accuracy.layout import Scores
from tuner.data.elements import Array, family
from tuner.data.options import TensorFile
from tuner.data.samples import formats
from tuner.data.samples.sources import folder_items

MAX_LABEL_BYTES = 64 << 20
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?|-?[0-9](\.[0-9]*)?[eE]\+(0[0-9]|1[0-7])")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")
_NAMES = ("label", "labels")
_SEPARATORS = ",;\t|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=([^"\r])', re.IGNORECASE)
_WORD = re.compile(r'[^\s,;|"\[\]]+')
_FIELD = re.compile(r"[^,;|\t]*[^\s,;|][^,;|\t]*")
_NUMBER = re.compile(r"[-+]?[0-9.]+([eE][-+]?[0-9]+)?")
_MAX_TITLE_LINES = 20


def load_labels(entries: Sequence[Sequence[TensorFile]], outputs: Sequence[str]) -> dict[str | None, Array]:
    """By output. None is the one that the flag does not name."""
    parts: dict[str | None, list[Array]] = {}
    for file in chain.from_iterable(entries):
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
    lines = read_text(path, "labels", MAX_LABEL_BYTES).split("\n")
    try:
        words = _label_column(lines)
    except csv.Error as error:
        raise TunerError(f"--loadLabels {path} is not a whole table: {error}. Save just the labels.") from None
    if words is None:
        words = _plain_words(lines)
    for word in words:
        if not _INTEGER.fullmatch(word):
            raise TunerError(
                f"--loadLabels {path} holds {shorten(word, 40)!r}. Write each answer's class number, one to a line or "
                "in a column headed `label`."
            )
    _check_thousands(words, path)
    return np.array([int(Decimal(word)) for word in words], np.int64)


def _check_thousands(words: list[str], path: Path) -> None:
    """Among numbers that have no decimal point, 1.000 may be a thousand."""
    if all("." in word for word in words):
        return
    for word in words:
        if _THOUSANDS.fullmatch(word):
            raise TunerError(f"--loadLabels {path} holds {word!r}, which may be thousands. Write it with no point.")


def _label_column(lines: list[str]) -> list[str] | None:
    """None unless the text is a table of several columns with that one among them. A title may stand above it."""
    declared = _DECLARED_SEPARATOR.match(lines[0])
    separators = declared[1] if declared else _SEPARATORS
    found = None
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        # numpy.savetxt writes its header as a comment.
        heading = line.lstrip("# ")
        for separator in separators:
            names = [name.strip().strip('"').lower() for name in heading.split(separator)]
            columns = [column for column, name in enumerate(names) if name in _NAMES]
            if len(names) < 2 or len(columns) != 1:
                continue
            # A title such as "Validation, labels" only looks like a heading: no table of numbers follows it.
            if any(separator in row for row in lines[number + 1 :]):
                found = _column(lines[number + 1 :], separator, columns[0])
                if found and _INTEGER.fullmatch(found[0]):
                    return found
    return found


def _column(lines: list[str], separator: str, column: int) -> list[str]:
    words = []
    for row in csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True):
        word = row[column].strip() if column < len(row) else ""
        # A row of data may start with a hashtag.
        is_comment = bool(row) and row[0].lstrip().startswith("#") and not _INTEGER.fullmatch(word)
        if any(row) and not is_comment:
            words.append(word)
    return words


def _plain_words(lines: list[str]) -> list[str]:
    """All that follows the title, without comments. A spreadsheet's `sep=` line counts as a title."""
    rows = [line.partition("#")[0] for line in lines]
    rows = [row for row in rows if _WORD.search(row)]
    start = 0
    while start < min(len(rows) - 1, _MAX_TITLE_LINES) and _is_title(rows[start]):
        start += 1
        # What follows the column's heading is data, even where it is no number.
        if rows[start - 1].strip(' "' + _SEPARATORS).lower() in _NAMES:
            break
    if start and len(_FIELD.findall(rows[start - 1])) > 1 and len(_FIELD.findall(rows[start])) > 1:
        # That was the heading of a table, and no column is known to hold the labels.
        start -= 1
    return _WORD.findall("\n".join(rows[start:]))


def _is_title(line: str) -> bool:
    return any(not _NUMBER.fullmatch(word) for word in _WORD.findall(line))


def deal(output: str, labels: Array, shapes: Sequence[Shape], scores: Scores | None) -> list[Array]:
    """Each sample's labels. `shapes` are the output's."""
    counts = [_answers_in(shape, scores) for shape in shapes]
    if len(labels) != sum(counts):
        raise TunerError(
            f"--loadLabels gives {len(labels):,} labels, but {output!r} has {sum(counts):,} answers in "
            f"{len(shapes):,} samples. Give one for each, in the samples' order, with -1 where there is none."
        )
    if not (labels >= 0).any():
        raise TunerError("--loadLabels holds only negative numbers, which mean no label. Give class numbers from 0.")
    dealt = np.split(labels, np.cumsum(counts)[:-1])
    if scores is None:
        return dealt
    for shape, own in zip(shapes, dealt, strict=True):
        # A single probability chooses between two classes.
        classes = 2 if scores.axis is None else max(2, shape[scores.axis])
        if own.max(initial=0) >= classes:
            raise TunerError(
                f"--loadLabels holds the class {own.max()}, but {output!r} has {classes} classes. Count them from 0."
            )
    return dealt


def _answers_in(shape: Shape, scores: Scores | None) -> int:
    sizes = list(shape)
    if scores is not None and scores.axis is not None:
        del sizes[scores.axis]
    return math.prod(sizes)
