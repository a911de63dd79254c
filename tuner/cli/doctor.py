"""`tuner doctor`."""

import platform
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import click

from tuner.backends.doctor import ASSUMPTIONS, EXAMINED_BACKENDS, Finding
from tuner.core.plain import from_plain, to_json, to_plain
from tuner.core.progress import Progress
from tuner.core.text import printable
from tuner.execution.protocol import Job
from tuner.measure.messages import Setup
from tuner.measure.service import open_measurer
from tuner.settings import Settings

MAX_SECONDS_EACH = 600
_PACKAGES = re.compile(
    r"tuner|tensorrt.*|cuda.bindings|nvidia.ml.py|polygraphy|onnx|onnxruntime.*|numpy", re.IGNORECASE
)


def examine(settings: Settings) -> Iterator[tuple[str, Finding]]:
    """Each assumption is tried in a process of its own, so that a crash or a hang is a finding too."""
    setup = to_plain(Setup(to_plain(settings), settings.traits.factory))
    with (
        tempfile.TemporaryDirectory(prefix="tuner-") as work,
        open_measurer(settings, Path(work), Progress()) as measurer,
    ):
        for index, name in enumerate(ASSUMPTIONS):
            job = Job(
                "tuner.measure.jobs.doctor:run",
                {"setup": setup, "assumption": name},
                time_limit=MAX_SECONDS_EACH,
                preload=("tuner.measure.jobs.doctor", "tuner.graph.model"),
                verbose=settings.verbose,
            )
            outcome = measurer.run(job)
            if outcome.state == "done":
                finding = from_plain(outcome.result, Finding)
            else:
                finding = Finding("failed", f"The worker that tried it {outcome.error}")
            yield name, finding
            if index == 0 and finding.status == "failed":
                return


def versions() -> dict[str, str]:
    installed = {package.metadata["Name"] or "": package.version for package in metadata.distributions()}
    ours = {name: installed[name] for name in sorted(installed, key=str.lower) if _PACKAGES.fullmatch(name)}
    return {"Python": platform.python_version(), "system": platform.platform(), **ours}


@click.command()
@click.option("--backend", type=click.Choice(EXAMINED_BACKENDS), default=EXAMINED_BACKENDS[0], show_default=True)
@click.option("--device", type=click.IntRange(0), metavar="N", help="The GPU to try. Default: 0.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document in place of the report.")
@click.option("--verbose", is_flag=True, help="Show what TensorRT prints.")
def command(backend: str, device: int | None, as_json: bool, verbose: bool) -> int:
    """Try on this machine's GPU what the tuner assumes of TensorRT, and print a report for a bug report.

    It takes a few minutes. The exit code is 1 if an assumption fails.
    """
    installed, findings = versions(), {}
    if not as_json:
        click.echo(printable(", ".join(f"{name} {version}" for name, version in installed.items())))
    for name, finding in examine(Settings(backend=backend, device=device, verbose=verbose)):
        findings[name] = finding
        if not as_json:
            click.echo(f"{finding.status:8} {name}: {ASSUMPTIONS[name]}\n{'':8} {printable(finding.detail)}")
    counts = Counter(finding.status for finding in findings.values())
    if as_json:
        report = {name: asdict(finding) for name, finding in findings.items()}
        click.echo(to_json({"versions": installed, "assumptions": report}, indent=2))
    else:
        click.echo(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    return int("failed" in counts)
