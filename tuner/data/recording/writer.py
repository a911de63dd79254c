"""Writing a recording's folder from any number of processes, within its limit.

Each request draws a random name, and only the names below a cutoff are kept. When the folder is full the cutoff falls.
What stays is then a uniform sample of whole requests, however long the program runs (bottom-k sampling).
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .layout import HEADER, MODELS, OWN_MODELS, PROBLEMS, REQUESTS, TENSORS, USAGE

MAX_REQUESTS = 10_000
"""Far more than a sweep replays. It keeps a folder of tiny requests quick to list."""
_SHARE_AFTER_EVICTION = 0.9
"""Of the limit. Making room reads every request, so it must not happen at each call."""
_NO_CUTOFF = 2**63
_USAGE_FORMAT = struct.Struct("<3Q")
_TENSOR_FILE = re.compile(rb'"file": "([0-9a-f]+\.npy)"')


@dataclass
class _Usage:
    """What the folder holds."""

    size: int = 0
    requests: int = 0
    cutoff: int = _NO_CUTOFF


def new_request_id() -> int:
    """Not from `random`, whose sequence belongs to the program."""
    return int.from_bytes(os.urandom(8), "big") % _NO_CUTOFF


class Writer:
    """One process's way into the folder. A tensor is written before its call, so a kill leaves no call incomplete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._max_size = json.loads((folder / HEADER).read_bytes())["max_bytes"]

    def add_model(self, description: Mapping[str, Any], content: bytes | None = None) -> None:
        line = _line(description)
        with self._locked():
            if content is not None:
                (self.folder / OWN_MODELS).mkdir(mode=0o700, exist_ok=True)
                _write_whole(self.folder / OWN_MODELS / description["name"], content)
            _append_once(self.folder / MODELS, line)

    def add_problem(self, text: str) -> None:
        with self._locked():
            _append_once(self.folder / PROBLEMS, " ".join(text.split()).encode(errors="replace") + b"\n")

    def add_call(self, request: int, call: Mapping[str, Any], tensors: Mapping[str, bytes]) -> bool:
        """False where the request is left out of the sample, or has filled the folder on its own."""
        line = _line(call)
        path = self._request_file(request)
        with self._locked() as usage:
            if request >= usage.cutoff:
                return False
            size = len(line) + sum(map(len, self._missing(tensors).values()))
            if size > self._max_size:
                _append_once(self.folder / PROBLEMS, b"The inputs of one call are larger than --maxSize.\n")
                return False
            if usage.size + size > self._max_size or usage.requests > MAX_REQUESTS:
                self._evict(usage, request, size)
            missing = self._missing(tensors)
            size = len(line) + sum(map(len, missing.values()))
            if request >= usage.cutoff or usage.size + size > self._max_size:
                return False
            for name, content in missing.items():
                _write_whole(self.folder / TENSORS / name, content)
            if not path.exists():
                usage.requests += 1
            _append(path, line)
            usage.size += size
        return True

    def merge(self, source: int, target: int) -> bool:
        """Move one request's calls into another. False where either has been left out."""
        path = self._request_file(source)
        with self._locked() as usage:
            if source >= usage.cutoff or not path.exists():
                return False
            is_kept = target < usage.cutoff
            if is_kept:
                _append(self._request_file(target), path.read_bytes())
            path.unlink()
            usage.requests -= 1
        return is_kept

    def _missing(self, tensors: Mapping[str, bytes]) -> dict[str, bytes]:
        return {name: content for name, content in tensors.items() if not (self.folder / TENSORS / name).exists()}

    def _evict(self, usage: _Usage, growing: int, needed: int) -> None:
        """Keep the requests with the lowest names that fit, leaving room for one of them to grow."""
        requests = {int(path.stem, 16) for path in (self.folder / REQUESTS).glob("*.jsonl")}
        kept_tensors: set[str] = set()
        reserved = 0
        usage.size = 0
        usage.requests = 0
        for request in sorted(requests | {growing}):
            path = self._request_file(request)
            content = b""
            if request in requests:
                content = path.read_bytes()
            tensors = {name.decode() for name in _TENSOR_FILE.findall(content)} - kept_tensors
            size = len(content) + sum((self.folder / TENSORS / name).stat().st_size for name in tensors)
            if request == growing:
                reserved = needed
            is_full = usage.size + size + reserved > _SHARE_AFTER_EVICTION * self._max_size
            if usage.requests and (is_full or usage.requests >= _SHARE_AFTER_EVICTION * MAX_REQUESTS):
                usage.cutoff = min(usage.cutoff, request)
            if request >= usage.cutoff:
                path.unlink(missing_ok=True)
                continue
            usage.size += size
            usage.requests += 1
            kept_tensors |= tensors
        for path in (self.folder / TENSORS).iterdir():
            if path.name not in kept_tensors:
                path.unlink()

    def _request_file(self, request: int) -> Path:
        return self.folder / REQUESTS / f"{request:016x}.jsonl"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[_Usage]:
        # Opened each time, as a program may close descriptors that it does not know. A fork inherits no such lock.
        descriptor = _open_private(self.folder / USAGE, os.O_RDWR)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
            stored = os.pread(descriptor, _USAGE_FORMAT.size, 0)
            usage = _Usage()
            if stored:
                usage = _Usage(*_USAGE_FORMAT.unpack(stored))
            try:
                yield usage
            finally:
                os.pwrite(descriptor, _USAGE_FORMAT.pack(usage.size, usage.requests, usage.cutoff), 0)
        finally:
            os.close(descriptor)


def has_left_out_requests(folder: Path) -> bool:
    """Whether the limit was reached."""
    path = folder / USAGE
    if not path.is_file() or path.stat().st_size != _USAGE_FORMAT.size:
        return False
    return _Usage(*_USAGE_FORMAT.unpack(path.read_bytes())).cutoff != _NO_CUTOFF


def _line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _open_private(path: Path | str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _append(path: Path, content: bytes) -> None:
    with open(path, "ab", opener=_open_private) as file:
        file.write(content)


def _append_once(path: Path, line: bytes) -> None:
    if not path.exists() or line not in path.read_bytes():
        _append(path, line)


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with open(partial, "wb", opener=_open_private) as file:
        file.write(content)
    partial.replace(path)
