"""Turning one process's calls into requests. An input that equals an earlier output is kept as a link to it."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .writer import Writer, new_request_id

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Model = dict[str, str]
    """Its line in the list of models."""

_MAX_INLINE_BYTES = 256
"""A smaller tensor, such as a token, stays in its call's line. A file of its own would take a whole disk block."""
_REMEMBERED_OUTPUTS = 100_000
"""About 40 MB of checksums. That is the last step of a thousand streams at once, each with a hundred caches."""
_FOLD_WORDS = 509
"""A prime, so that swapping the rows or beams of a tensor moves its words to other columns."""


@dataclass
class _Request:
    """Calls that links join."""

    id: int
    first_call: int
    is_kept: bool = True
    merged_into: _Request | None = None

    def root(self) -> _Request:
        request = self
        while request.merged_into:
            request = request.merged_into
        return request


@dataclass(frozen=True)
class _Output:
    """Where a tensor came from."""

    request: _Request
    call: int
    name: str


@dataclass
class Inputs:
    """A call's inputs, taken before it runs, since it may write its outputs over them."""

    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    request: _Request | None = None
    """The request that its links lead to."""
    checksums: set[bytes] = field(default_factory=set)


class Recorder:
    """Links never cross processes, so each process has one of these."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._lock = threading.RLock()
        self._outputs: OrderedDict[bytes, _Output] = OrderedDict()
        self._calls = 0
        self._called: set[str] = set()

    def add_model_file(self, path: str) -> Model:
        path = os.path.abspath(path)
        key = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        relative = os.path.relpath(path, self._writer.folder)
        model = {"key": key, "name": os.path.basename(path), "path": path, "relative": relative}
        with self._lock:
            self._writer.add_model(model)
        return model

    def add_model_bytes(self, content: bytes) -> Model:
        key = hashlib.sha256(content).hexdigest()[:16]
        model = {"key": key, "name": f"model-{key[:8]}.onnx"}
        with self._lock:
            self._writer.add_model(model, content)
        return model

    def add_problem(self, text: str) -> None:
        with self._lock:
            self._writer.add_problem(text)

    def take_inputs(self, arrays: Mapping[str, NDArray[Any]]) -> Inputs:
        inputs = Inputs()
        found = {name: self._find_source(array, inputs) for name, array in arrays.items()}
        with self._lock:
            owner = _oldest([source.request for source in found.values() if source])
            for name, source in found.items():
                if source and owner and self._join(source.request.root(), owner):
                    link = {"call": source.call, "output": source.name}
                    inputs.entries[name] = {**_describe(arrays[name]), "link": link}
        inputs.request = owner
        if owner and not owner.is_kept:
            return inputs
        for name, array in arrays.items():
            if name not in inputs.entries:
                inputs.entries[name] = {**_describe(array), **_encode(array, inputs.files)}
        return inputs

    def add_call(self, model: Model, inputs: Inputs, outputs: Mapping[str, Any], milliseconds: float) -> None:
        """`outputs` are those that the program asked for. Only their checksums are kept, and only in memory."""
        checksums = {}
        results = []
        for name, output in outputs.items():
            checksum = _checksum(output)
            if checksum in inputs.checksums:
                continue  # it only hands an input back
            results.append(name)
            if checksum:
                checksums[checksum] = name
        with self._lock:
            if model["key"] not in self._called:
                self._writer.add_model({**model, "is_called": True})
                self._called.add(model["key"])
            number = self._calls
            self._calls += 1
            request = (inputs.request or _Request(new_request_id(), number)).root()
            for checksum, name in checksums.items():
                self._remember(checksum, _Output(request, number, name))
            if request.is_kept:
                call = {
                    "call": number,
                    "model": model["key"],
                    "ms": round(milliseconds, 4),
                    "inputs": inputs.entries,
                    "outputs": results or list(outputs),
                }
                request.is_kept = False  # where writing fails, later calls would link to one that is missing
                request.is_kept = self._writer.add_call(request.id, call, inputs.files)

    def _find_source(self, array: NDArray[Any], inputs: Inputs) -> _Output | None:
        checksum = _checksum(array)
        if checksum is None:
            return None
        inputs.checksums.add(checksum)
        with self._lock:
            source = self._outputs.get(checksum)
            if source is None or _is_blank(array):
                return None
            self._outputs.move_to_end(checksum)
        return source

    def _remember(self, checksum: bytes, output: _Output) -> None:
        self._outputs[checksum] = output
        self._outputs.move_to_end(checksum)
        if len(self._outputs) > _REMEMBERED_OUTPUTS:
            self._outputs.popitem(last=False)

    def _join(self, request: _Request, owner: _Request) -> bool:
        """Make one request of two that a call reads from. False where the first is no longer there to link to."""
        if request is owner:
            return True
        if not request.is_kept or not self._writer.merge(request.id, owner.id):
            request.is_kept = False
            return False
        request.merged_into = owner
        return True


def _oldest(requests: list[_Request]) -> _Request | None:
    """The one that gives its name to a merged request. That must not depend on the names, or the sample is biased."""
    oldest = None
    for request in requests:
        root = request.root()
        if oldest is None or root.first_call < oldest.first_call:
            oldest = root
    return oldest


def _checksum(array: Any) -> bytes | None:
    """None for what is never linked. Integers, such as a chosen token, are replayed as they were recorded.

    A decoder passes many megabytes of caches at each step, and a hash of them would take longer than the step.
    Adding up their words in columns runs at the speed of memory. The shape is left out, so a reshaped output links too.
    """
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.size == 0:
        return None
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    folded = len(data) - len(data) % (8 * _FOLD_WORDS)
    digest = hashlib.sha256(f"{array.dtype.char}{array.size}".encode())
    if folded:
        digest.update(np.add.reduce(data[:folded].view(np.uint64).reshape(-1, _FOLD_WORDS), axis=0).data)
    digest.update(data[folded:].data)
    return digest.digest()[:16]


def _is_blank(array: NDArray[Any]) -> bool:
    """A tensor of zeros or ones, as a new stream starts from, equals an earlier output only by chance."""
    first = array.flat[0]
    return bool(first in (0, 1) and array.flat[array.size - 1] == first and (array == first).all())


def _describe(array: NDArray[Any]) -> dict[str, Any]:
    if array.dtype.kind in "OUS":
        return {"dtype": "text", "shape": array.shape}
    return {"dtype": _type_name(array.dtype), "shape": array.shape}


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _type_name(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, which takes as long as a small tensor's checksum."""
    return dtype.name


def _encode(array: NDArray[Any], files: dict[str, bytes]) -> dict[str, Any]:
    """How a call's line gives this tensor. A large one is added to `files`."""
    if array.dtype.kind in "OUS":
        return {"text": array.astype(str).ravel().tolist()}
    if array.nbytes <= _MAX_INLINE_BYTES:
        return {"base64": base64.b64encode(array.tobytes()).decode()}
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    content = buffer.getvalue()
    name = hashlib.sha256(content).hexdigest()[:32] + ".npy"
    files[name] = content
    return {"file": name}
