"""What the tuner and its stations, one on each worker, tell each other."""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from tuner.core.own_packages import HOME
from tuner.core.plain import from_plain, to_json
from tuner.execution.protocol import FileSet, Job, Outcome

CHUNK_BYTES = 4 << 20


class WorkerFault(Exception):
    """A worker cannot serve this sweep. The message completes "Worker X is left out: "."""


@dataclass(frozen=True)
class Assignment:
    job: Job
    inputs: dict[str, tuple[str, str]]
    """For each path that the job or its control names: the name of its set of files, and its place in that set."""

    @classmethod
    def of(cls, job: Job) -> "Assignment":
        inputs = {path: (name_of(files), os.path.relpath(path, files.folder)) for path, files in job.inputs.items()}
        return cls(replace(job, inputs={}, control=job.control and replace(job.control, inputs={})), inputs)


@dataclass(frozen=True)
class Claim:
    key: str
    worker: str
    device: str
    """The same for workers that take turns on one."""
    missing: list[str]
    """The sets of files that must be sent before the job can begin."""


@dataclass(frozen=True)
class Report:
    worker: str
    outcome: Outcome | None = None
    fault: str | None = None
    """Why the worker, and not the job, is to blame for there being no outcome."""


def name_of(files: FileSet) -> str:
    """By content, so that the same files travel once under however many paths."""
    return hashlib.sha256(to_json(sorted(files.hashes.items())).encode()).hexdigest()[:32]


def has_failed(outcome: Outcome) -> bool:
    return outcome.state != "done" or (isinstance(outcome.result, dict) and bool(outcome.result.get("error")))


def reason_of(outcome: Outcome) -> str:
    return str(outcome.error or outcome.result["error"])


def with_users_paths(outcome: Outcome, moved: Mapping[str, str]) -> Outcome:
    """Errors and notes must name the user's files, not a worker's copies of them."""
    text = to_json(outcome)
    for path in sorted(moved, key=lambda path: -len(moved[path])):
        text = text.replace(to_json(moved[path])[1:-1], to_json(path)[1:-1])
    return from_plain(json.loads(text), Outcome)


def inside(folder: Path, name: str) -> Path:
    """Names come from another machine, so each is held to its folder."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError(f"the file name {name} leads out of its folder")
    return folder / name


def tuner_version() -> str:
    """With a digest of the code, since two checkouts can differ under one number."""
    digest = hashlib.sha256()
    for package in ("routes", "tuner", "workloads"):
        for path in sorted((HOME / package).rglob("[a-z_]*.py")):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    try:
        number = importlib.metadata.version("tuner")
    except importlib.metadata.PackageNotFoundError:
        number = "0"
    return f"{number}+{digest.hexdigest()[:8]}"
