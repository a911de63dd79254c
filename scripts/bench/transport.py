"""Time to a gradient norm of 1e-8: our solver beside POT's methods, as the solve alone and as the whole command.

python scripts/bench/transport.py [--ablations]        (needs the `bench` extra)

Each solver runs in a new process, which is ended at the time cap. Every plan is judged here, in float64.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from whole_command import SOLVE, in_turns

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.workloads.transport_problems import uniform_costs
from tuner.cli.workload_engines import open_engines
from workloads.transport.instance import Instance, line_densities
from workloads.transport.solvers import Options, solve

TOLERANCE, UNLIMITED = 1e-8, 10**7
MAX_RUNS, ENOUGH_SECONDS = 5, 1.0
POT_COMMAND = """
import sys, numpy, ot
given = dict(numpy.load(sys.argv[1]))
plan = ot.sinkhorn(given["a"], given["b"], given["M"], float(given["eta"]), numItermax=10**7, stopThr=1e-8)
print(numpy.vdot(plan, given["M"]))
"""


def colours(rows, columns, eta):
    """Problem III: two palettes, each of five clusters in the colour cube, with uneven weights, at squared distance."""
    random = np.random.default_rng(2025)
    x, y = (random.random((5, 3))[random.integers(5, size=n)] + random.normal(0, 0.1, (n, 3)) for n in (rows, columns))
    cost = np.square(x[:, None] - y).sum(2)
    return Instance(cost / cost.max(), *(random.dirichlet(np.full(n, 2.0)) for n in (rows, columns)), eta)


PROBLEMS = {"I": uniform_costs, "II": line_densities, "III": colours}


def ours(route=None, **options):
    def run(instance):
        with open_engines("transport", "onnxruntime", route, None) as engines:
            return solve(instance, engines.build, engines.route, Options(max_iterations=UNLIMITED, **options)).plan

    return run


def pot(method):
    def run(instance):
        import ot

        return ot.sinkhorn(instance.a, instance.b, instance.cost, instance.eta, method, UNLIMITED, TOLERANCE)

    return run


def regot_splr(instance):
    import regot

    cost = np.asfortranarray(instance.cost)
    return regot.sinkhorn_splr(cost, instance.a, instance.b, instance.eta, tol=TOLERANCE, max_iter=100_000).plan


PEERS = {
    f"POT `{method}`": pot(method)
    for method in ("sinkhorn", "sinkhorn_stabilized", "sinkhorn_log", "sinkhorn_epsilon_scaling")
}
ABLATIONS = {
    "Ours, `passes=fused`": ours("-workload:passes=fused"),
    "Ours, `--reuseAnalysis 1`": ours(reuse=1),
    "Ours, `--noCandidates`": ours(candidates=False),
    "Ours, `--method sinkhorn`": ours(method="sinkhorn"),
    "`regot` SPLR": regot_splr,
}
SOLVERS = {"Ours": ours(), **PEERS, **ABLATIONS}


def timed(solver, problem, shape, eta, pipe):
    warnings.simplefilter("ignore")
    instance = PROBLEMS[problem](*shape, eta=eta)
    while True:
        pipe.send("started")
        start = time.perf_counter()
        plan = SOLVERS[solver](instance)
        seconds = time.perf_counter() - start
        gradient = np.concatenate([plan.sum(1) - instance.a, plan.sum(0) - instance.b])
        pipe.send((seconds, float(np.linalg.norm(gradient)), float((plan * instance.cost).sum())))


def measure(context, solver, case, cap):
    """The median seconds, the norm and the cost, or None past the cap."""
    here, there = context.Pipe(duplex=False)
    process = context.Process(target=timed, args=(solver, *case, there))
    process.start()
    there.close()
    times = []
    try:
        while len(times) < MAX_RUNS and sum(times) < ENOUGH_SECONDS:
            here.recv()
            if not here.poll(cap):
                return None
            seconds, norm, cost = here.recv()
            times.append(seconds)
    finally:
        process.kill()
        process.join()
    return statistics.median(times), norm, cost


def row(context, solvers, case, cap):
    results = {solver: measure(context, solver, case, None if solver == "Ours" else cap) for solver in solvers}
    converged = {solver: result for solver, result in results.items() if result and result[1] <= 2 * TOLERANCE}
    seconds, _, cost = converged["Ours"]
    assert all(abs(result[2] - cost) < 1e-6 for result in converged.values()), converged
    cells = [
        f"{result[0]:.2f}" if solver in converged else f"stops at {result[1]:.0e}" if result else f"over {cap:g}"
        for solver, result in results.items()
    ]
    if PEERS.keys() <= results.keys():
        best = min((converged[peer][0] for peer in PEERS if peer in converged), default=None)
        cells.append(f"{best / seconds:.1f}×" if best else f"over {cap / seconds:.1f}×")
    print(f"| {case[0]} | {case[2]:g} | {' | '.join(cells)} |", flush=True)


def whole_commands(shape, eta, rounds):
    print("\n| Whole command | Ours, s | POT `sinkhorn`, s | Ratio | Ours, MB | POT, MB |\n|---|---|---|---|---|---|")
    for name, problem in PROBLEMS.items():
        instance = problem(*shape, eta=eta)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "instance.npz")
            np.savez(path, M=instance.cost, a=instance.a, b=instance.b, eta=eta)
            commands = [[*SOLVE, "transport", path, "--json"], [sys.executable, "-c", POT_COMMAND, path]]
            own, peer = in_turns(commands, rounds)
        assert abs(json.loads(own.output)["cost"] - float(peer.output)) < 1e-6
        times = f"{own.seconds:.2f} | {peer.seconds:.2f} | {peer.seconds / own.seconds:.1f}×"
        print(f"| {name} | {times} | {own.megabytes:.0f} | {peer.megabytes:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(2000, 1500))
    parser.add_argument("--etas", type=float, nargs="+", default=(1e-3, 1e-4))
    parser.add_argument("--cap", type=float, default=5, help="seconds for each solver")
    parser.add_argument("--rounds", type=int, default=3, help="of the whole commands; 0 leaves them out")
    parser.add_argument("--ablations", action="store_true", help="compare with our other settings and regot instead")
    arguments = parser.parse_args()
    os.environ["POT_BACKEND_DISABLE_PYTORCH"] = "1"  # POT would otherwise import PyTorch where it is installed.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ot", "regot", "tuner.backends.ort.backend", "workloads.transport.problem"])
    solvers = ["Ours", *(ABLATIONS if arguments.ablations else PEERS)]
    columns = ["Problem", "η", *solvers, *([] if arguments.ablations else ["Ratio"])]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for eta in arguments.etas:
        for problem in PROBLEMS:
            row(context, solvers, (problem, arguments.shape, eta), arguments.cap)
    if arguments.rounds and not arguments.ablations:
        whole_commands(arguments.shape, arguments.etas[0], arguments.rounds)


if __name__ == "__main__":
    main()
