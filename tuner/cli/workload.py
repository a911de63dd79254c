"""`tuner workload`: list, export and solve the bundled workloads."""

from pathlib import Path

import click

from tuner.cli.workload_solve import solve
from tuner.core.plain import to_json
from tuner.core.text import printable
from workloads import catalog
from workloads.protocol import DEFAULT_SIZE


@click.group("workload", commands=[solve])
def command() -> None:
    """List, export or solve the bundled workloads. `tuner run --workload NAME` tunes one."""


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def list_workloads(as_json: bool) -> None:
    """List the workloads, with their sizes and knobs."""
    workloads = [catalog.get(name) for name in catalog.NAMES]
    if as_json:
        entries = [
            {
                "name": workload.name,
                "summary": workload.summary,
                "sizes": workload.sizes,
                "knobs": {
                    knob.name: {"values": knob.values, "default": knob.default} for knob in workload.formulations
                },
            }
            for workload in workloads
        ]
        click.echo(to_json({"workloads": entries}, indent=2))
        return
    for workload in workloads:
        click.echo(
            f"{workload.name}: {workload.summary}\n  sizes: {', '.join(workload.sizes)} (default {DEFAULT_SIZE})"
        )
        for knob in workload.formulations:
            click.echo(f"  {knob.name}={knob.allowed} (default {knob.default})\n      {knob.help}")


@command.command()
@click.argument("name")
@click.option("--out", type=Path, required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--size", metavar="NAME", help=f"The size of the seeded data. Default: {DEFAULT_SIZE}.")
@click.option("--data", type=Path, metavar="FILE", help="Your own instance.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Seeds generated data. Default: 0.")
@click.option("--setBuildRoute", "route", default="", metavar="ROUTE", help="The formulation, as -workload: knobs.")
@click.option("--overwrite", is_flag=True, help="Write into a folder that is not empty.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def export(
    name: str, out: Path, size: str | None, data: Path | None, seed: int, route: str, overwrite: bool, as_json: bool
) -> None:
    """Write a workload's model, inputs and references for `tuner run` and trtexec."""
    import shlex

    from tuner.cli.workload_engines import single_route
    from tuner.cli.workload_export import CONFIG, refuse_occupied, write_export

    workload = catalog.get(name)
    formulation = single_route(route, workload.knobs())
    refuse_occupied(out, overwrite)
    flags = write_export(workload.problem(size, data, seed), formulation, out, data)
    if as_json:
        click.echo(to_json({"folder": str(out), "config": str(out / CONFIG), "flags": flags}, indent=2))
        return
    click.echo(printable(f"Exported {name} to {out}. Tune it:"))
    click.echo(printable(f"  tuner run --config {shlex.quote(str(out / CONFIG))}"))
    click.echo(f"Or, in that folder, give these flags to `tuner run` or to trtexec:\n  {shlex.join(flags)}")
