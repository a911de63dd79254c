"""`tuner knobs`."""

from dataclasses import replace

import click

from routes import Knobs, RouteError
from routes.expression_edits import write_term
from tuner.backends.choice import TRTEXEC_BACKEND, trtexec_knobs
from tuner.backends.options import BACKEND_NAMES
from tuner.core.errors import TunerError, suggestion
from tuner.core.progress import Progress
from tuner.core.text import printable
from tuner.settings import Settings
from tuner.settings.gathering import gather
from tuner.subject.kinds import kind_of
from tuner.sweep.space import list_knobs


def find_knobs(settings: Settings, pattern: str, progress: Progress, exact: bool = False) -> Knobs:
    """With no back end chosen, a pattern that only TensorRT's knobs match means TensorRT."""
    if pattern and settings.backend == "auto" and not settings.knob_file:
        name = "-" + pattern.strip().removeprefix("-")
        settings = replace(settings, tune_build_routes=write_term(name) if len(name.split()) == 1 < len(name) else None)
    knobs, _ = list_knobs(replace(settings, tune_precision=bool(settings.model or settings.recording)), progress)
    if not pattern:
        return knobs
    if exact and not knobs.named("-" + pattern.removeprefix("-")):
        raise TunerError(f"No knob is named {pattern!r}.{suggestion(pattern, knobs)} `tuner knobs` takes patterns.")
    try:
        return knobs.matching(pattern)
    except RouteError as error:
        if kind_of(settings) or settings.knob_file:
            raise
        if settings.backend == "auto" and _is_trtexecs(pattern):
            return find_knobs(replace(settings, backend=TRTEXEC_BACKEND), pattern, progress)
        raise TunerError(f"{error} Some knobs are listed only with --model or --workload.") from None


def _is_trtexecs(pattern: str) -> bool:
    try:
        return bool(trtexec_knobs().matching(pattern))
    except RouteError:
        return False


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("pattern", default="")
@click.option("--backend", metavar="|".join(BACKEND_NAMES), help="auto takes TensorRT where it is installed.")
@click.option(
    "--model", "--onnx", metavar="FILE", help="List the knobs for this model, its precision regions included."
)
@click.option("--recording", metavar="DIR", help="List the knobs for all the models of this recording.")
@click.option("--workload", metavar="NAME", help="List the knobs for this bundled workload.")
@click.option("--knobFile", "knobFile", metavar="FILE", help="List the knobs in this saved list.")
@click.option("--computeCapability", "computeCapability", metavar="X.Y", help="List the formats of this GPU.")
@click.option("--config", metavar="FILE", help="Take the model and the back end from this YAML file.")
@click.option("--json", "as_json", is_flag=True, help="Print the all_build_routes format.")
def command(pattern: str, config: str | None, as_json: bool, **flags: str | None) -> None:
    """List the knobs of a back end and a model. PATTERN is a name, part of one, or a regular expression."""
    if pattern.startswith("--"):
        raise click.NoSuchOption(pattern)
    given = gather({name: value for name, value in flags.items() if value is not None}, config, prefix="--")
    knobs = find_knobs(Settings(**given), pattern, Progress())
    if as_json:
        click.echo(knobs.to_json())
        return
    for name, knob in knobs.items():
        click.echo(printable(f"{name}={knob.allowed}  (default {knob.default})"))
        if knob.help:
            click.echo(f"    {printable(' '.join(knob.help.split()))}")
