"""For each workload: the tuned engine over the default one, and a whole solve on it over one with no flags.

python scripts/bench/workload_sweeps.py [NAME...]

A whole solve is `tuner workload solve` less Python's start: it reads the file, builds its engines and solves.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import stats

from tuner.cli.main import execute
from workloads import catalog

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


def write_instance(name, size, folder):
    problem = catalog.get(name).problem(size, None, 0)
    if name == "knapsack":
        given = problem.instance
        lines = [(len(given.values), given.capacity), *zip(given.values, given.weights, strict=True)]
        np.savetxt(folder / "instance.txt", lines, "%d")
        return folder / "instance.txt"
    if name == "transport":
        given = problem.instance
        arrays = {"M": given.cost, "a": given.a, "b": given.b, "eta": given.eta}
    else:
        arrays = {"edge_index": [problem.structure.sources, problem.structure.targets()], **problem.inputs}
    np.savez(folder / "instance.npz", **arrays)
    return folder / "instance.npz"


def tuner(*arguments):
    """The command's JSON, and its seconds."""
    out, err = io.StringIO(), io.StringIO()
    start = time.perf_counter()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = execute([*map(str, arguments), "--backend=onnxruntime", "--json"])
    seconds = time.perf_counter() - start
    if code:
        raise SystemExit(err.getvalue())
    return json.loads(out.getvalue()), seconds


def solves(name, instance, cache, pairs):
    sides = [(), ("--tuningCacheFile", cache)]
    seconds = np.zeros((pairs + 1, 2))
    for pair in range(pairs + 1):
        for side in (pair % 2, 1 - pair % 2):
            seconds[pair, side] = tuner("workload", "solve", name, instance, *sides[side])[1]
    default, tuned = seconds[1:].T  # The first pair pays for the imports.
    logs = np.log(default / tuned)
    interval = np.exp(stats.t.interval(0.95, pairs - 1, logs.mean(), stats.sem(logs)))
    return f"{1000 * np.median(default):.0f} → {1000 * np.median(tuned):.0f} ms", ratio(np.exp(logs.mean()), interval)


def ratio(speedup, interval):
    return f"{speedup:.2f}× [{interval[0]:.2f}, {interval[1]:.2f}]"


def row(name, folder, arguments):
    instance, cache = write_instance(name, arguments.size, folder), folder / "sweep.jsonl"
    flags = ["--config", CONFIGS / f"{name}.yaml", "--data", instance, "--tuningCacheFile", cache]
    found, _ = tuner("run", *flags, "--duration", arguments.duration)
    if found["verdict"] != "faster":
        rival = found["rival"]
        best = f"best rival {ratio(rival['speedup'], rival['interval'])}" if rival else "no rival"
        seconds = [tuner("workload", "solve", name, instance)[1] for _ in range(3)]
        whole = f"{1000 * np.median(seconds):.0f} ms"
        return [name, found["verdict"], f"{found['default_time_ms']:.2f} ms", best, whole, "the same route"]
    changes = " ".join(f"{knob.removeprefix('-workload:')}={value}" for knob, value in found["changes"].items())
    engine = f"{found['default_time_ms']:.2f} → {found['time_ms']:.2f} ms", ratio(found["speedup"], found["interval"])
    return [name, f"`{changes}`", *engine, *solves(name, instance, cache, arguments.pairs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=catalog.NAMES)
    parser.add_argument("--size", default="medium")
    parser.add_argument("--duration", default="0.5", help="seconds for which a contender is timed")
    parser.add_argument("--pairs", type=int, default=6, help="pairs of whole solves")
    arguments = parser.parse_args()
    print("| Workload | Winner | Engine | Speed-up | Whole solve | Speed-up |\n|---|---|---|---|---|---|")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(row(name, Path(folder), arguments))} |", flush=True)


if __name__ == "__main__":
    main()
