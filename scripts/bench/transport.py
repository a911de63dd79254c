"""Time to a gradient norm of 1e-8 on both test problems: our solver, its two ablations, POT and regot.

python scripts/bench/transport.py        (needs the `bench` extra)

Each solver runs in a new process, which is ended at the time cap. Every plan is judged here, in float64.
"""

import argparse
import multiprocessing
import time
import warnings

import numpy as np
import ot
import regot

from tuner.cli.workload_engines import open_engines
from workloads.transport.instance import line_densities, uniform_costs
from workloads.transport.solvers import Options, solve

TOLERANCE = 1e-8
UNLIMITED = 10**7
PROBLEMS = {"I": uniform_costs, "II": line_densities}


def ours(**options):
    def run(instance):
        with open_engines("transport", "onnxruntime", None, None) as engines:
            solution = solve(instance, engines.build, {}, Options(max_iterations=UNLIMITED, **options))
        return solution.plan, solution.iterations

    return run


def pot(method):
    def run(instance):
        plan, log = ot.sinkhorn(
            instance.a, instance.b, instance.cost, instance.eta, method, UNLIMITED, TOLERANCE, log=True
        )
        return plan, log["niter"]

    return run


def regot_splr(instance):
    cost = np.asfortranarray(instance.cost)
    result = regot.sinkhorn_splr(cost, instance.a, instance.b, instance.eta, tol=TOLERANCE, max_iter=100_000)
    return result.plan, result.niter


SOLVERS = {
    "Our SPLR": ours(),
    "Our SPLR, analysis not reused": ours(reuse=1),
    "Our SPLR, no candidates": ours(candidates=False),
    "Our Sinkhorn": ours(method="sinkhorn"),
    "POT Sinkhorn": pot("sinkhorn"),
    "POT log-domain Sinkhorn": pot("sinkhorn_log"),
    "regot SPLR": regot_splr,
}


def timed(solver, problem, shape, pipe):
    warnings.simplefilter("ignore")
    SOLVERS[solver](PROBLEMS[problem](8, 6, eta=0.1))  # Imports are not timed.
    instance = PROBLEMS[problem](*shape)
    pipe.send("started")
    start = time.perf_counter()
    plan, iterations = SOLVERS[solver](instance)
    seconds = time.perf_counter() - start
    gradient = np.concatenate([plan.sum(1) - instance.a, plan.sum(0) - instance.b])
    pipe.send((seconds, iterations, np.linalg.norm(gradient)))


def cell(solver, problem, shape, cap):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ot", "regot", "tuner.backends.ort.backend", "workloads.transport.solvers"])
    here, there = context.Pipe(duplex=False)
    process = context.Process(target=timed, args=(solver, problem, shape, there))
    process.start()
    there.close()
    try:
        here.recv()
        if not here.poll(cap):
            return f"over {cap:g} s"
        seconds, iterations, norm = here.recv()
        return f"{seconds:.2f} s, {iterations:,} iterations, norm {norm:.1e}"
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(1600, 1200))
    parser.add_argument("--cap", type=float, default=20, help="seconds for each solver")
    arguments = parser.parse_args()
    print("| Solver | Problem I | Problem II |\n|---|---|---|")
    for solver in SOLVERS:
        cells = [cell(solver, problem, arguments.shape, arguments.cap) for problem in PROBLEMS]
        print(f"| {solver} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
