"""`tuner report`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.core.plain import to_json
from tuner.core.text import printable
from tuner.core.write_gate import Destination, WriteGate
from tuner.data.options import ALGORITHM
from tuner.settings.forms import read_given, relative_to

if TYPE_CHECKING:
    from tuner.store.history import History


@click.command()
@click.argument("cache")
@click.option("--accuracyThreshold", "accuracyThreshold", metavar="EPS", help="Pick again under this ε, with no build.")
@click.option("--accuracyAlgorithm", "accuracyAlgorithm", metavar=ALGORITHM.metavar, help="Pick again under this loss.")
@click.option("--accuracyOver", "accuracyOver", metavar="worst|mean|p95", help="Pick again, by this statistic.")
@click.option("--html", metavar="FILE", help="Also write one self-contained page with charts.")
@click.option("--csv", metavar="FILE", help="Also write the trials as a table.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document in place of the text.")
def command(cache: str, html: str | None, csv: str | None, as_json: bool, **rule: str | None) -> int:
    """Rank the routes in a tuning cache, and group the failures by reason.

    The sweep may be finished, interrupted or running, and the cache may be trtexec's. It is never changed.
    """
    from tuner.reports.page import write_page
    from tuner.reports.repick import pick_again
    from tuner.reports.report import SweepReport
    from tuner.reports.report_text import report_text
    from tuner.reports.trial_table import write_csv
    from tuner.store.reading import collector_paused, read_cache

    locate = relative_to(Path.cwd())
    given = read_given(rule, locate, prefix="--")
    with collector_paused():
        history = read_cache(locate(cache))
        paths = {flag: locate(text) for flag, text in {"--html": html, "--csv": csv}.items() if text is not None}
        destinations = _claim_outputs(history, paths)
        is_changed = pick_again(
            history, given["accuracy_algorithm"], given["accuracy_threshold"], given["accuracy_over"]
        )
        report = SweepReport(history, is_changed)
        writers = {"--html": write_page, "--csv": write_csv}
        for destination in destinations:
            writers[destination.flag](report, destination.approved())
            click.echo(printable(f"Wrote {destination.path}."), err=True)
        click.echo(to_json(report.fields(), indent=2) if as_json else report_text(report))
    return 1 if report.summary.verdict == "failed" else 0


def _claim_outputs(history: "History", paths: dict[str, Path]) -> list[Destination]:
    from tuner.measure.options import input_paths
    from tuner.settings.paths import output_paths, paths_read
    from tuner.sweep.file_kinds import REPORTS

    gate = WriteGate()
    gate.protect(paths_read(history.settings))
    for role, inputs in input_paths(history.settings).items():
        gate.protect(inputs, f"the sweep's {role}")
    for flag, path in output_paths(history.settings).items():
        gate.protect([path], f"the sweep's {flag}")
    gate.protect([history.path], "the tuning cache")
    return [gate.claim(flag, path, REPORTS[flag]) for flag, path in paths.items()]
