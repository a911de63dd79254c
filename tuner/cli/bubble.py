"""`tuner bubble`: the share of a pipeline's time that its devices spend idle."""

import re
from fractions import Fraction
from pathlib import Path

import click

from tuner.core.errors import TunerError
from tuner.core.plain import to_json
from tuner.core.text import printable
from workloads.bubble import Pipeline

_DECIMAL = re.compile(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?")
_MAX_STAGES = 100_000


@click.command("bubble")
@click.option("--stages", type=click.IntRange(1, _MAX_STAGES), metavar="P", help="The number of equal stages.")
@click.option("--stageTimes", "times", metavar="MS,MS,...", help="Each stage's time for one microbatch.")
@click.option(
    "--tuningCacheFile",
    "caches",
    type=Path,
    multiple=True,
    metavar="FILE",
    help="Take a stage's time from its sweep's winner. Repeat it for each stage.",
)
@click.option("--microbatches", type=click.IntRange(1, 10**15), metavar="M", help="The number of microbatches.")
@click.option("--targetEfficiency", "target", metavar="SHARE", help="Find the microbatches for this: 0.9 or 90%.")
@click.option(
    "--interleave",
    type=click.IntRange(1, _MAX_STAGES),
    default=1,
    metavar="V",
    help="Chunks of the model on each device. Default: 1.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(
    stages: int | None,
    times: str | None,
    caches: tuple[Path, ...],
    microbatches: int | None,
    target: str | None,
    interleave: int,
    as_json: bool,
) -> None:
    """Work out a pipeline's bubble and efficiency, or the microbatches that a target efficiency needs."""
    if (microbatches is None) == (target is None):
        raise TunerError("Give either --microbatches M or --targetEfficiency SHARE.")
    measured = _stage_times(stages, times, caches)
    pipeline = Pipeline(measured or [Fraction(1)] * (stages or 0), interleave)
    count = microbatches or pipeline.microbatches_for(_share(target or ""))
    efficiency = pipeline.efficiency(count)
    total = float(pipeline.total_time(count)) if measured else None
    if as_json:
        result = {
            "bubble": float(1 - efficiency),
            "efficiency": float(efficiency),
            "stages": len(pipeline.stage_times),
            "microbatches": count,
            "interleave": interleave,
            "efficiency_limit": float(pipeline.efficiency_limit()),
            "stage_times_ms": [float(time) for time in measured] or None,
            "total_time_ms": total,
        }
        click.echo(to_json(result))
        return
    click.echo(f"stages: {len(pipeline.stage_times)}\nmicrobatches: {count}")
    click.echo(f"bubble: {float(1 - efficiency):.1%}\nefficiency: {float(efficiency):.1%}")
    if measured:
        click.echo(
            f"stage times: {', '.join(f'{float(time):.4g}' for time in measured)} ms\ntotal time: {total:.6g} ms"
        )
    if pipeline.efficiency_limit() < 1:
        slowest = measured.index(max(measured)) + 1
        click.echo(
            f"Stage {slowest} is the slowest, and keeps efficiency below {float(pipeline.efficiency_limit()):.1%}."
        )


def _stage_times(stages: int | None, typed: str | None, caches: tuple[Path, ...]) -> list[Fraction]:
    """Empty where only the number of stages is known."""
    if typed is not None and caches:
        raise TunerError("Give the stages' times with --stageTimes or with --tuningCacheFile, not both.")
    times = [_cached_time(cache) for cache in caches] if typed is None else list(map(_typed_time, typed.split(",")))
    if not times and stages is None:
        raise TunerError(
            "Describe the pipeline with --stages P, --stageTimes MS,MS,... or a --tuningCacheFile a stage."
        )
    if times and stages not in (None, len(times)):
        raise TunerError(f"--stages is {stages}, but {len(times)} stage times are given. Give one for each stage.")
    return times


def _typed_time(text: str) -> Fraction:
    if not _DECIMAL.fullmatch(text.strip()) or not Fraction(text):
        raise TunerError(f"--stageTimes takes numbers above 0 between commas, such as 1.5,2,2; not {text!r}.")
    return Fraction(text)


def _cached_time(cache: Path) -> Fraction:
    from tuner.cli.workload_engines import winner_of
    from tuner.store.reading import read_cache

    time = winner_of(read_cache(cache), lambda line: click.echo(printable(line), err=True)).time_ms
    if not time:
        raise TunerError(f"{cache} has no timed winner. Tune that stage without --skipInference.")
    return Fraction(time)


def _share(text: str) -> Fraction:
    number = text.strip().removesuffix("%").strip()
    share = Fraction(number) / (100 if "%" in text else 1) if _DECIMAL.fullmatch(number) else 0
    if not 0 < share <= 1:
        raise TunerError(f"--targetEfficiency takes a share above 0 and up to 1, such as 0.9 or 90%; not {text!r}.")
    return Fraction(share)
