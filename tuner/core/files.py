"""Reading text as people save it, hashing, and writing so that a crash leaves the old file or the new one."""

import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from routes.text import decode
from tuner.core.errors import TunerError

_PARTIAL = ".tuner-partial"


def read_text(path: Path, what: str, limit: int = 4 << 20) -> str:
    """The text of a user's file, with newlines normalised. `what` names it in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise TunerError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise TunerError(f"The {what} {path} is over the limit of {limit >> 20} MiB. Is it the right file?")
    try:
        text = "".join(decode(iter([data])))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TunerError(f"The {what} {path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise TunerError(f"The {what} {path} is binary, not text. Check the path.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def starts_with(path: Path, *marks: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(max(map(len, marks))).startswith(marks)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` once the block has written it whole."""
    target = path.resolve()
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}{_PARTIAL}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target)
        with partial.open("xb") as held:
            with suppress(OSError):  # some file systems have no locks, and there nothing is taken for abandoned
                fcntl.flock(held, fcntl.LOCK_EX)
            yield partial
            sync(partial)
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(target, partial)
            os.replace(partial, target)
        sync(target.parent)
    except OSError as error:
        raise write_error(path, error) from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def _remove_abandoned(target: Path) -> None:
    """What a killed tuner left half written in that folder. A live one holds a lock on its file."""
    for path in target.parent.glob(f".*{_PARTIAL}"):
        with suppress(OSError):
            if path.is_file():
                with path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def check_writable(path: Path, flag: str) -> None:
    """Refuse now a path that could not be written hours later. Missing folders are made when it is written."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise TunerError(f"{flag} {path} is not a regular file. Give the name of a file.")
    folder = next(parent for parent in target.parents if parent.exists())
    _remove_abandoned(target)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TunerError(f"Cannot write {flag} {path}: {error.strerror}. Choose another path.") from None


def write_error(path: Path, error: OSError) -> TunerError:
    return TunerError(f"Cannot write {path}: {error.strerror or error}. Free some space or choose another path.")
