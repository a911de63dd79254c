"""`tuner check`."""

from collections.abc import Sequence
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

import click

from tuner.cli.run import open_progress
from tuner.core.errors import TunerError
from tuner.core.files import check_writable, write_text
from tuner.core.text import printable
from tuner.core.write_gate import Destination, WriteGate
from tuner.settings.forms import read_given, relative_to

_FILE = click.Path(path_type=Path, readable=False)


def _tolerance(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = -1.0
    share = number / 100 if "%" in text or number >= 1 else number
    if not 0 <= share < 1:
        raise TunerError(f"--tolerance takes a share below 100%, such as 5% or 0.05, not {text!r}.")
    return share


@click.command()
@click.argument("files", metavar="ROUTE_FILE...", nargs=-1, required=True, type=_FILE)
@click.option("--tolerance", default="5%", callback=_tolerance, metavar="SHARE", help="Allowed slowdown. Default: 5%.")
@click.option("--against", multiple=True, type=_FILE, metavar="ENGINE", help="The engine last shipped. One per file.")
@click.option("--saveEngine", "save", multiple=True, type=_FILE, metavar="FILE", help="Keep an engine that passes.")
@click.option("--strict", is_flag=True, help="Exit with 1 where the check cannot tell.")
@click.option("--retune", is_flag=True, help="After a regression, run a short search from the recorded route.")
@click.option("--update", is_flag=True, help="Rewrite the route file with what --retune finds.")
@click.option("--maxTrials", "maxTrials", metavar="N", help="The most routes that --retune tries. Default: 24.")
@click.option("--tuningTimeOut", "tuningTimeOut", metavar="SECONDS", help="The time for each --retune.")
@click.option("--trialTimeOut", "trialTimeOut", metavar="SECONDS", help="The time for one build.")
@click.option("--device", metavar="N", help="The GPU to use. Default: 0.")
@click.option("--junit", type=_FILE, metavar="FILE", help="Also write JUnit XML.")
@click.option("--markdown", type=_FILE, metavar="FILE", help="Also write Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document in place of the text.")
@click.option("--verbose", is_flag=True, help="Show what the back end prints.")
def command(
    files: tuple[Path, ...],
    tolerance: float,
    against: tuple[Path, ...],
    save: tuple[Path, ...],
    strict: bool,
    retune: bool,
    update: bool,
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    **flags: object,
) -> int:
    """Rebuild the routes that `tuner run --saveRoute` recorded, and check that they are still accurate and fast.

    Exits with 0 for a pass or an inconclusive check, 1 for any regression, else 2 if a file could not be checked.
    """
    from tuner.check.findings import exit_code
    from tuner.check.run import CheckOptions, check_file
    from tuner.reports import check_report

    for name, given in {"update": update, **{name: flags[name] for name in ("maxTrials", "tuningTimeOut")}}.items():
        if given and not retune:
            raise TunerError(f"--{name} is for the search that follows a regression. Give --retune too.")
    for flag, paths in {"--against": against, "--saveEngine": save}.items():
        if paths and len(paths) != len(files):
            raise TunerError(f"Give {flag} once for each route file, in their order: {len(files)}, not {len(paths)}.")
    overrides = read_given({name: value for name, value in flags.items() if value}, relative_to(Path.cwd()), "--")
    options = CheckOptions(tolerance, overrides, retune, update, strict)
    destinations = _claim_outputs({"--junit": junit, "--markdown": markdown}, files, against, save, update)

    with closing(open_progress()) as progress:
        reports = [check_file(*paths, options, progress) for paths in zip_longest(files, against, save)]
    click.echo(check_report.as_json(reports) if as_json else check_report.as_text(reports))
    for reason in (reason for report in reports for reason in report.reasons if reason.verdict == "error"):
        click.echo(f"error: {printable(reason.message)}", err=True)
    if junit:
        write_text(destinations["--junit"].approved(), check_report.as_junit(reports, strict))
    if markdown:
        write_text(destinations["--markdown"].approved(), check_report.as_markdown(reports))
    return exit_code(reports, strict)


def _claim_outputs(
    reports: dict[str, Path | None], files: Sequence[Path], against: Sequence[Path], save: Sequence[Path], update: bool
) -> dict[str, Destination]:
    """For all the route files, before the first is checked. Returns where the reports go, by flag."""
    from tuner.check.run import delivers_folder, files_read
    from tuner.sweep.file_kinds import ANY_ENGINE, REPORTS

    gate = WriteGate()
    gate.protect(against)
    for file in files:
        gate.protect(files_read(file))
        if update and file.is_file():
            check_writable(file, "--update")
    for file, engine in zip(files, save, strict=False):
        if not delivers_folder(file):  # a folder's files are claimed once they are known
            gate.claim("--saveEngine", engine, ANY_ENGINE)
    destinations = {}
    for flag, path in reports.items():
        if path:
            destinations[flag] = gate.claim(flag, path, REPORTS[flag])
    return destinations
