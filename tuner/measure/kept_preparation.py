"""What preparing has made, kept beside the cache for a sweep that is cut short.

References decide which engines pass, and the calibrated graph goes into every engine. So nothing here is used unless
this very folder was made by the tuner where it now is: a copy, which may be anybody's, is deleted unread.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TypeVar

from tuner.core.files import sha256, write_error, write_text
from tuner.core.flag import Role
from tuner.core.own_packages import code_digest
from tuner.core.plain import Plain, from_plain, to_json, to_plain
from tuner.data.options import DataOptions
from tuner.measure.fingerprint import Fingerprint
from tuner.subject.protocol import Preparation

T = TypeVar("T")
_PRIVATE = 0o700
_BUDGETS = ("max_trials", "tuning_time_out", "trial_time_out")


@dataclass(frozen=True)
class Prepared:
    """A whole preparation."""

    preparation: Preparation
    hashes: dict[str, str]
    """Of its files."""
    stored_knobs: tuple[str, ...]
    settings: tuple[str, ...] = ()
    """Once it is kept: the `settings_key` that it was asked under, and the one with what preparing filled in."""

    def suits(self, settings: DataOptions, stored_knobs: Collection[str]) -> bool:
        if settings_key(settings) not in self.settings:
            return False
        if not stored_knobs:
            return not self.stored_knobs
        return set(stored_knobs) <= set(self.preparation.knob_list.parse())


class KeptPreparation:
    """One folder that only its owner can read. Whoever uses it holds the cache's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / "files"
        """The subject's prepared folder."""
        self.runs = folder / "runs"
        """For `KeptRuns`, until preparing is done."""

    @property
    def command(self) -> Plain | None:
        """The stored form of the settings that began the work, until the sweep has a cache to hold them."""
        return self._read("command", Plain)

    def forget_command(self) -> None:
        self._write("command", {})

    def is_newer_than_command(self, path: Path) -> bool:
        """Whether something has been written, moved or linked there since the work began."""
        if not path.exists():
            return False
        changed = max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns)
        return changed > (self.folder / "command.json").stat().st_mtime_ns

    def begin(self, command: Plain) -> None:
        """Make the folder, unless ours is there."""
        if not self._is_ours():
            self.discard()
            try:
                self.folder.mkdir(_PRIVATE)
                (self.folder / "mark").touch()
            except OSError as error:
                raise write_error(self.folder, error) from None
            write_text(self.folder / "seal", self._seal())
        self._write("command", command)

    def use_for(self, files: Fingerprint) -> None:
        """Forget whatever was made from other files, or by another version."""
        sources = files | {"tuner": code_digest()}
        if self._read("sources", Fingerprint) != sources:
            self.forget_whole()
            shutil.rmtree(self.runs, ignore_errors=True)
            self._write("sources", sources)

    def load(self, settings: DataOptions, stored_knobs: Collection[str]) -> Prepared | None:
        """None where none suits, or a file is not as it was written."""
        prepared = self._read("whole", Prepared)
        if prepared is None or not prepared.suits(settings, stored_knobs):
            return None
        with suppress(OSError):
            if all(sha256(self.files / name) == digest for name, digest in prepared.hashes.items()):
                return prepared
        return None

    def save(self, prepared: Prepared) -> None:
        """Its files are in `files`."""
        self._write("whole", prepared)
        shutil.rmtree(self.runs, ignore_errors=True)

    def update(self, preparation: Preparation) -> None:
        """Keep the hints that have been added."""
        prepared = self._read("whole", Prepared)
        if prepared:
            self._write("whole", replace(prepared, preparation=preparation))

    def forget_whole(self) -> None:
        (self.folder / "whole.json").unlink(missing_ok=True)
        shutil.rmtree(self.files, ignore_errors=True)

    def size(self) -> int:
        """In bytes."""
        if not self._is_ours():
            return 0
        return sum(path.stat().st_size for folder in (self.files, self.runs) for path in folder.rglob("*"))

    def discard(self) -> None:
        if self.folder.is_symlink():
            self.folder.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _seal(self) -> str:
        """No copy or archive can give a file its inode and the instant at which that last changed."""
        mark = (self.folder / "mark").lstat()
        return f"{mark.st_ino} {mark.st_ctime_ns} {mark.st_uid} {os.geteuid()}"

    def _is_ours(self) -> bool:
        seal = self.folder / "seal"
        try:
            if self.folder.is_symlink() or not seal.is_file():
                return False
            expected = self._seal().encode()
            return seal.stat().st_size == len(expected) and seal.read_bytes() == expected
        except OSError:
            return False

    def _read(self, name: str, kind: type[T]) -> T | None:
        if not self._is_ours():
            return None
        try:
            return from_plain(json.loads((self.folder / f"{name}.json").read_bytes()), kind)
        except (OSError, ValueError):
            return None

    def _write(self, name: str, value: object) -> None:
        write_text(self.folder / f"{name}.json", to_json(value))


def settings_key(settings: DataOptions) -> str:
    """Of all the settings that a subject is given, but for budgets, outputs and those of one invocation."""
    values = {}
    for field in fields(DataOptions):
        flag = field.metadata["flag"]
        if flag.role is not Role.ONCE and not flag.writes and field.name not in _BUDGETS:
            values[field.name] = to_plain(getattr(settings, field.name))
    return hashlib.sha256(to_json(values).encode()).hexdigest()
