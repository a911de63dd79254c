"""`tuner workload solve NAME FILE`: each workload's own solver, on the best known route or a tuned one."""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner.backends.options import BACKEND_NAMES
from tuner.core.errors import TunerError
from tuner.core.files import replacing
from tuner.core.plain import Plain, to_json
from tuner.core.text import printable
from tuner.core.write_gate import Destination, WriteGate

if TYPE_CHECKING:
    from tuner.cli.workload_engines import EngineBuilder
    from workloads.protocol import Array

_NOT_CONVERGED = 1
_OUT = click.option("--out", type=Path, metavar="FILE.npz", help="Write the resulting arrays here.")


@click.group(options_metavar="", subcommand_metavar="NAME FILE [OPTIONS]")
def solve() -> None:
    """Solve your own instance, with the best known formulation or a tuned route."""


def _solver(name: str) -> Callable[[Callable[..., Plain]], click.Command]:
    """Makes a command of a function from a file and engines to a result, adding the flags that all solvers share."""

    def register(function: Callable[..., Plain]) -> click.Command:
        @solve.command(name)
        @click.argument("file", type=Path)
        @click.option("--setBuildRoute", "route", metavar="ROUTE", help="Build the engines with this route.")
        @click.option("--tuningCacheFile", "cache", type=Path, metavar="FILE", help="Use this sweep's winner.")
        @click.option(
            "--backend", type=click.Choice(BACKEND_NAMES), default="auto", help="Default: the cache's, or auto."
        )
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
        @functools.wraps(function)
        def run(file: Path, route: str | None, cache: Path | None, backend: str, as_json: bool, **own: Any) -> int:
            from tuner.cli.workload_engines import open_engines

            if own.get("out"):
                own["out"] = _claim_out(own["out"], file, cache)
            with open_engines(name, backend, route, cache, _say) as engines:
                result = function(file, engines, **own) | {"backend": engines.backend_name, "route": str(engines.route)}
            click.echo(to_json(result) if as_json else _as_lines(result))
            return 0 if result.get("converged", True) else _NOT_CONVERGED

        return run

    return register


@_solver("knapsack")
@click.option(
    "--method",
    type=click.Choice(["hirschberg", "table", "greedy", "ilp"]),
    default="hirschberg",
    help="All but greedy seek the optimum. Default: hirschberg.",
)
def _knapsack(file: Path, engines: EngineBuilder, method: str) -> Plain:
    """The best items within a capacity. FILE: Pisinger's or kplib's text, or a checkpointing budget as .json."""
    from workloads.knapsack import budget, budget_solver, instance, solvers

    given = budget.read_budget(file) if file.suffix.lower() == budget.SUFFIX else instance.read(file)
    # On a CPU, NumPy slides a row in two passes, and the best engine needs three.
    factory = None if engines.is_untuned_cpu and method == "hirschberg" else engines.build
    with _around_highs() if method == "ilp" else nullcontext():
        if isinstance(given, budget.Budget):
            items, optimal = budget_solver.solve_budget(given, factory, engines.route, method)
        else:
            items, optimal = solvers.solve(given, factory, engines.route, method)
    if not optimal and method != "greedy":
        _say("note: this choice fits, but a better one may exist. With fewer digits, the best can be proved.")
    value, weight = _number(given.value_of(items)), _number(given.weight_of(items))
    return {"value": value, "weight": weight, "items": items, "optimal": optimal}


@contextmanager
def _around_highs() -> Iterator[None]:
    """SciPy's solver prints to standard output, and holds up Python's signal handlers for as long as it runs."""
    import ctypes

    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {each: signal.signal(each, signal.SIG_DFL) for each in stopping if callable(signal.getsignal(each))}
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(output, 1)
        os.close(output)
        for each, handler in handlers.items():
            signal.signal(each, handler)


def _graph_solver(name: str, layers: tuple[str, str], summary: str) -> None:
    @click.option(
        "--layer", type=click.Choice(layers), help=f"Default: the one whose inputs FILE holds, or {layers[0]}."
    )
    @click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Seeds features that FILE lacks.")
    @_OUT
    def run_layer(file: Path, engines: EngineBuilder, layer: str | None, seed: int, out: Destination | None) -> Plain:
        import numpy as np

        from workloads.graph.graph_file import read
        from workloads.graph.problem import one_layer

        given = read(file, layers)
        if given.unread:
            _say(f"note: {name} does not read these arrays in {file}: {', '.join(given.unread)}.")
        problem = one_layer(given, layers, layer, seed)
        [(layer, output)] = engines.build(problem.graph(engines.route))(problem.inputs).items()
        if not np.isfinite(output).all():
            raise TunerError(f"The {layer} layer overflows float32 on the features in {file}. Scale them down.")
        _save(out, {"output": output, "nodes": given.labels, **({} if given.inputs else problem.inputs)})
        return {
            "layer": layer,
            "nodes": given.structure.nodes,
            "edges": given.structure.edges,
            "features": "file" if given.inputs else "generated",
            "output_norm": float(np.linalg.norm(output.astype(np.float64))),
        }

    run_layer.__doc__ = f"{summary} FILE: a text list of edges, or an .npz that may hold the features too."
    _solver(name)(run_layer)


_graph_solver("graph-attention", ("gatv2", "dot"), "One attention layer over a graph.")
_graph_solver("graph-conv", ("sum", "mean"), "The sum or mean over each node's neighbours.")


@_solver("transport")
@click.option("--eta", type=float, metavar="E", help="The entropic regularisation. Default: the file's array eta.")
@click.option("--method", type=click.Choice(["splr", "sinkhorn"]), default="splr", help="Default: splr.")
@click.option("--tolerance", type=float, default=1e-8, metavar="X", help="The gradient norm to reach. Default: 1e-8.")
@click.option(
    "--maxIterations",
    "max_iterations",
    type=click.IntRange(1, 10**9),
    default=10_000,
    metavar="N",
    help="Default: 10000.",
)
@click.option(
    "--reuseAnalysis",
    "reuse",
    type=click.IntRange(min=1),
    default=10,
    metavar="S",
    help="Iterations that share a symbolic analysis; 1 turns that off. Default: 10.",
)
@click.option("--noCandidates", "no_candidates", is_flag=True, help="Compute no Sinkhorn candidates during analyses.")
@_OUT
def _transport(
    file: Path,
    engines: EngineBuilder,
    eta: float | None,
    method: str,
    tolerance: float,
    max_iterations: int,
    reuse: int,
    no_candidates: bool,
    out: Destination | None,
) -> Plain:
    """The entropic optimal plan. FILE: an .npz with costs M and marginals a and b."""
    from workloads.transport import instance, solvers

    options = solvers.Options(method, tolerance, max_iterations, reuse, candidates=not no_candidates)
    given = instance.read(file, eta)
    solution = solvers.solve(given.instance, engines.build, engines.route, options)
    if out:
        _save(out, {"plan": given.full_plan(solution.plan)})
    if not solution.converged:
        _say(f"warning: the gradient norm is not yet {tolerance:g}. Raise --maxIterations or --eta.")
    return {key: getattr(solution, key) for key in ("cost", "gradient_norm", "iterations", "converged")}


def _say(line: str) -> None:
    click.echo(printable(line), err=True)


def _claim_out(out: Path, file: Path, cache: Path | None) -> Destination:
    from tuner.sweep.file_kinds import SOLUTION

    gate = WriteGate()
    gate.protect([file])
    if cache:
        gate.protect([cache])
    return gate.claim("--out", out, SOLUTION)


def _save(out: Destination | None, arrays: dict[str, Array]) -> None:
    import numpy as np

    if out:
        with replacing(out.approved()) as partial, partial.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **arrays)


def _number(exact: Fraction) -> int | float:
    return int(exact) if exact.denominator == 1 else float(exact)


def _as_lines(result: Plain) -> str:
    def spelled(value: object) -> str:
        if isinstance(value, list):
            return " ".join(map(str, value)) or "none"
        return f"{value:.12g}" if isinstance(value, float) else printable(str(value)) or "default"

    return "\n".join(f"{key.replace('_', ' ')}: {spelled(value)}" for key, value in result.items())
