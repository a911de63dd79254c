"""`tuner record`."""

import os
import shlex
import signal
from pathlib import Path

import click

from tuner.core.errors import TunerError
from tuner.core.flag_kinds import Size
from tuner.core.text import printable
from tuner.data.recording import overview
from tuner.data.recording.program import record, remove_empty
from tuner.data.recording.reader import read_models, read_requests

_NOTHING_RECORDED = (
    "Nothing was recorded. The program must run a model through Python's onnxruntime package, "
    "in an interpreter that reads PYTHONPATH: not with -I, -E or -S."
)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", required=True, metavar="DIR", help="A new folder for the recording.")
@click.option(
    "--maxSize",
    "max_size",
    default="1G",
    metavar="SIZE",
    help="Beyond this size, keep a random sample of the requests. Default: 1G.",
)
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND...")
def command(out: str, max_size: str, program: tuple[str, ...]) -> int:
    """Run a Python program unchanged, and keep what it sends through ONNX Runtime.

    \b
    tuner record --out calls -- python transcribe.py clips/*.wav
    tuner run --recording calls --tunePrecision --saveEngine whisper-tuned
    """
    folder = Path(out).expanduser()
    was_there = folder.exists()
    code = record(program, folder, _read_size(max_size))
    try:
        lines = _summarise(folder, was_there)
    except (TunerError, OSError) as error:  # the exit code is still the program's
        lines = [str(error)]
    for line in lines:
        click.echo(printable(f"tuner record: {line}"), err=True)
    if code < 0:
        _end_by(-code)
        return 128 - code
    return code


def _read_size(text: str) -> int:
    try:
        size = Size().read(text, Path)
    except TunerError as error:
        raise TunerError(f"--maxSize {error}") from None
    return size or 2**62


def _summarise(folder: Path, was_there: bool) -> list[str]:
    requests = list(read_requests(folder))
    gaps = overview.describe_gaps(folder)
    if not requests:
        # The command can then be run again as it is.
        remove_empty(folder.resolve(), keep_folder=was_there)
        return [_NOTHING_RECORDED, *gaps]
    megabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    return [
        f"{folder} ({megabytes:.1f} MB) holds {overview.describe_calls(read_models(folder), requests)}.",
        overview.describe_links(requests),
        *gaps,
        f"To tune it: tuner run --recording {shlex.quote(str(folder))} --tunePrecision --saveEngine tuned",
    ]


def _end_by(number: int) -> None:
    """End as the program did, so that a shell or a supervisor sees the same."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
