"""Running the user's program with the recorder in it."""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from tuner.core.errors import TunerError
from tuner.data.recording.layout import (
    FOLDER_VARIABLE,
    FORMAT,
    FORMAT_VERSION,
    HEADER,
    MODELS,
    OWN_MODELS,
    PROBLEMS,
    REQUESTS,
    TENSORS,
    USAGE,
)
from tuner.data.recording.reader import Header

_STARTUP = Path(__file__).with_name("startup")
_HEX = "[0-9a-f]"
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def record(command: Sequence[str], folder: Path, max_bytes: int) -> int:
    """Gives the program's exit code, or the negated number of the signal that ended it."""
    if shutil.which(command[0]) is None:
        raise TunerError(f"Cannot run {command[0]}. Give the whole command, as in: -- python program.py")
    folder = folder.resolve()
    create(folder, max_bytes)
    environment = dict(os.environ)
    environment[FOLDER_VARIABLE] = str(folder)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return _wait(subprocess.Popen(command, env=environment, close_fds=False))


def create(folder: Path, max_bytes: int) -> None:
    """It will hold users' data, so only its owner may enter it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TunerError(f"--out {folder} exists and is not an empty folder. Choose another, or delete it first.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    for name in (REQUESTS, TENSORS):
        (folder / name).mkdir(mode=0o700)
    (folder / HEADER).touch(mode=0o600)
    (folder / HEADER).write_bytes(msgspec.json.encode(Header(FORMAT, FORMAT_VERSION, max_bytes)) + b"\n")


def remove_empty(folder: Path, *, keep_folder: bool) -> None:
    """Undo a recording that holds no call. Whatever the program itself has written in the folder stays."""
    own = [folder / name for name in (HEADER, MODELS, PROBLEMS, USAGE)]
    own += (folder / REQUESTS).glob(f"{_HEX * 16}.jsonl")
    own += (folder / TENSORS).glob(f"{_HEX * 32}.npy*")
    own += (folder / OWN_MODELS).glob(f"model-{_HEX * 8}.onnx*")
    for path in own:
        path.unlink(missing_ok=True)
    folders = [folder / name for name in (REQUESTS, TENSORS, OWN_MODELS)]
    if not keep_folder:
        folders.append(folder)
    for path in folders:
        with suppress(OSError):  # it is not empty, or was never made
            path.rmdir()


def _wait(program: "subprocess.Popen[bytes]") -> int:
    """A signal that is meant to stop us is the program's to handle."""

    def pass_on(number: int, frame: object) -> None:
        # A terminal has sent its keys to the program too, and a second Ctrl-C would cut short its tidying up.
        if number not in _FROM_KEYBOARD or not _is_in_foreground():
            program.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        return program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
