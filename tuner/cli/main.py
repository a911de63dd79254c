"""The `tuner` command: finds the subcommand, and turns expected errors into a line and an exit code."""

import io
import pkgutil
import signal
import sys
from typing import Any

import click

from tuner.core.errors import TunerError
from tuner.core.own_packages import own_packages
from tuner.core.text import printable

COMMANDS = {
    "run": "Tune a model or a workload.",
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
    """Standard output. A reader that has gone, as `head` does, changes neither the work nor the exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def main() -> None:
    if sys.stdout is not None:
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(_Output(1, "w", closefd=False)), sys.stdout.encoding)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A terminal that cannot show ε must not cost the user a result.
            stream.reconfigure(errors="backslashreplace")
    _stop_on_signals()
    with own_packages():
        sys.exit(execute(sys.argv[1:]))
