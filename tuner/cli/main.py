"""The `tuner` command: finds the subcommand, and turns expected errors into a line and an exit code."""

import io
import pkgutil
import signal
import sys
from typing import Any

import click

from tuner.core.errors import TunerError
from tuner.core.own_packages import own_packages
from tuner.core.system import require_posix
from tuner.core.text import printable

COMMANDS = {
    "record": "Keep what a Python program sends through ONNX Runtime.",
    "run": "Tune a model, a recording or a workload.",
    "knobs": "List the knobs of a back end and a model.",
    "report": "Rank the routes in a tuning cache.",
    "check": "Check in CI that saved routes still hold.",
    "doctor": "Try our assumptions about TensorRT on this GPU.",
    "workload": "List, export or solve the bundled workloads.",
    "bubble": "Work out a pipeline's bubble and efficiency.",
}
BAD_INPUT, INTERRUPTED = 2, 130


class _LazyGroup(click.Group):
    """Imports only the command that runs, which keeps `tuner --help` quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"tuner.cli.{cmd_name}:command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tuner")
def group() -> None:
    """Find the fastest build route whose outputs stay within ε, for TensorRT or ONNX Runtime."""


def execute(arguments: list[str]) -> int:
    from routes.errors import RouteError
    from workloads.errors import WorkloadError

    try:
        return group.main(arguments, prog_name="tuner", standalone_mode=False) or 0
    except click.ClickException as error:
        if isinstance(error, click.exceptions.NoArgsIsHelpError):
            error.show()
        else:
            click.UsageError(printable(error.format_message()), getattr(error, "ctx", None)).show()
        return BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except (TunerError, RouteError, WorkloadError) as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
    return _fail(message)


def _fail(message: str) -> int:
    click.echo("error: " + printable(message), err=True)
    return BAD_INPUT


def _stop_on_signals() -> None:
    """SIGTERM and a hang-up stop the tuner as Ctrl-C does. A second signal does not cut short its tidying up."""

    def stop(number: int, frame: object) -> None:
        for each in stopping:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    stopping = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        stopping.append(signal.SIGHUP)
    for each in stopping:
        signal.signal(each, stop)


class _Output(io.FileIO):
    """A standard stream whose failure does not stop the work. What follows the failure is dropped."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)


def _reopen(name: str, descriptor: int) -> _Output | None:
    """Put an `_Output` under `sys.stdout` or `sys.stderr`, unless that was closed."""
    stream = getattr(sys, name)
    if stream is None:
        return None
    output = _Output(descriptor, "w", closefd=False)
    # A terminal that cannot show ε must not cost the user a result.
    text = io.TextIOWrapper(io.BufferedWriter(output), stream.encoding, "backslashreplace", line_buffering=True)
    setattr(sys, name, text)
    return output


def main() -> None:
    try:
        require_posix()
    except TunerError as error:
        sys.exit(_fail(str(error)))
    results = _reopen("stdout", 1)
    _reopen("stderr", 2)
    _stop_on_signals()
    with own_packages():
        code = execute(sys.argv[1:])
    if results:
        sys.stdout.flush()
        # A reader that has gone, as `head` does, has what it wanted.
        if results.failure and not isinstance(results.failure, BrokenPipeError):
            _fail(f"Cannot write to standard output: {results.failure.strerror}. Free some space, or redirect it.")
            code = code or BAD_INPUT
    sys.exit(code)
