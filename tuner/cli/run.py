"""`tuner run`."""

import sys
from contextlib import closing

import click

from tuner.core.flag import Flag
from tuner.core.flag_kinds import Switch
from tuner.core.plain import to_json
from tuner.core.progress import Progress
from tuner.core.text import printable
from tuner.settings import Settings
from tuner.settings.arguments import FILE_ONLY, read_arguments
from tuner.settings.gathering import gather
from tuner.settings.table import FLAGS

_MOST_NEEDED = {
    "model": "The ONNX model to tune.",
    "recording": "Or a whole program, from `tuner record`.",
    "loadInputs": "Real inputs: a folder with an .npz file for each sample.",
    "tunePrecision": "Also search int8 and other formats, region by region.",
    "accuracyAlgorithm": "How outputs are compared: top1, kl, cos, detection and others. "
    "With --tunePrecision, each output has a default that suits it.",
    "accuracyThreshold": "ε, the largest loss that you accept.",
    "saveEngine": "Write the winning engine here.",
    "saveRoute": "Write the winner's route, for `tuner check` in CI.",
    "tuningTimeOut": "End within this time, with the best so far.",
    "continue": "Go on with a sweep that was stopped.",
    "shapes": "The input shapes to time, if there are no samples.",
    "dryRun": "Show the plan and its time, and build nothing.",
}
_SHORT_METAVARS = {"loadInputs": "DIR", "accuracyAlgorithm": "LOSS"}
_SECTIONS = {
    "model": "What to tune",
    "tuneBuildRoutes": "Routes",
    "maxTrials": "Budgets",
    "tuningCacheFile": "The cache",
    "saveEngine": "Results",
    "shapes": "Shapes and samples",
    "accuracyAlgorithm": "Accuracy",
    "objective": "Objective and timing",
    "devices": "Many devices",
    "tunePrecision": "Precision",
    "percentile": "About the engine",
    "customOps": "ONNX Runtime",
    "device": "TensorRT",
}
_AFTER = {
    "knobFile": ("--helpBuildRoute[=KNOB]", "Print the knobs as JSON."),
    "loadRefOutputs": ("--refPair N", "The --loadInputs and --loadRefOutputs that follow are sample N."),
}


class _TrtexecCommand(click.Command):
    """Takes its words as they come, since trtexec's flags depend on their order."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {"-h", "--help"} & set(args):
            click.echo(ctx.get_help())
            ctx.exit()
        ctx.params["words"] = args
        return []

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {"What most sweeps need": _most_needed(), **flag_sections()}
        for title, listed in sections.items():
            with formatter.section(title):
                formatter.write_dl(listed, col_max=34)


def flag_sections() -> dict[str, list[tuple[str, str]]]:
    """Every flag with its help, by the title of its section. `--help` and docs/flags.md both show these."""
    sections: dict[str, list[tuple[str, str]]] = {}
    rows: list[tuple[str, str]] = []
    for flag in FLAGS.values():
        if flag.name in _SECTIONS:
            rows = sections[_SECTIONS[flag.name]] = []
        if flag.name not in FILE_ONLY:
            names = "--model, --onnx" if flag.name == "model" else f"--{flag.name}"
            rows.append((_with_value(names, flag), flag.help))
        if flag.name in _AFTER:
            rows.append(_AFTER[flag.name])
    return sections


def _most_needed() -> list[tuple[str, str]]:
    """Each is listed again, in full, in its own section."""
    by_name = {flag.name: flag for flag in FLAGS.values()}
    rows = []
    for name, text in _MOST_NEEDED.items():
        rows.append((_with_value(f"--{name}", by_name[name], _SHORT_METAVARS.get(name)), text))
    return rows


def _with_value(names: str, flag: Flag, metavar: str | None = None) -> str:
    if isinstance(flag.kind, Switch):
        return names
    return f"{names} {metavar or flag.kind.metavar}"


def open_progress() -> Progress:
    if not sys.stderr.isatty():
        return Progress()
    from tuner.cli.live_progress import LiveProgress

    return LiveProgress()


@click.command(cls=_TrtexecCommand)
def command(words: list[str]) -> int:
    """Build an engine for each route through a compiler's knobs, check it, time it, and deliver the fastest.

    \b
    tuner run --model x.onnx --loadInputs samples --tunePrecision --saveEngine best.onnx
    tuner run --model x.onnx --tuneBuildRoutes '-kgen:tiling=[0|1|2] -copy_ppg=*' --saveEngine best.plan
    """
    arguments = read_arguments(words)
    given = gather(arguments.plain, arguments.config, prefix="--")
    settings = Settings(**given)
    with closing(open_progress()) as progress:
        for note in arguments.notes:
            progress.note(note)
        if arguments.help_build_route is not None:
            from tuner.cli.knobs import find_knobs

            text, code = find_knobs(settings, arguments.help_build_route, progress, exact=True).to_json(), 0
        elif settings.dry_run:
            text, code = _dry_run(settings, progress), 0
        else:
            from tuner.reports.summary import summarise
            from tuner.reports.summary_text import summary_text
            from tuner.sweep.run import run_sweep

            summary = summarise(run_sweep(given, progress))
            text = to_json(summary, indent=2) if settings.json else summary_text(summary)
            if summary.engine_run and not settings.json:
                from tuner.reports.engine_text import engine_text

                text += "\n\n" + engine_text(summary.engine_run, settings)
            code = 1 if summary.verdict == "failed" else 0
    click.echo(text)
    return code


def _dry_run(settings: Settings, progress: Progress) -> str:
    from routes.expression_edits import write_term
    from tuner.reports.dry_run_text import plan_sentences
    from tuner.sweep.dry_run import dry_run

    found = dry_run(settings, progress)
    if settings.json:
        return to_json(found, indent=2)
    for sentence in plan_sentences(found, settings):
        progress.say(sentence)
    if found.search == "adaptive":
        lines = [f"{found.count} routes over {len(found.knobs)} knobs; adaptive builds at most {found.budget}"]
        lines += [write_term(name, values) for name, values in found.knobs.items()]
    else:
        shown = f", of which the first {len(found.routes)} are shown" if len(found.routes) < found.count else ""
        lines = [f"{found.count} route{'s' * (found.count != 1)}{shown}"]
        lines += [f"[{index}]:{route}" for index, route in enumerate(found.routes)]
    return "\n".join(map(printable, lines))
