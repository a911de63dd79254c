"""Time, memory and error of each graph layout, on ONNX Runtime. Needs Linux, for its count of resident memory.

python scripts/bench/graph.py cora.cites tolokers_edges.npz
"""

import argparse
import ctypes
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tuner.cli.workload_engines import open_engines
from workloads.errors import WorkloadError
from workloads.graph.layout import LAYOUT
from workloads.graph.loading import read
from workloads.graph.problem import LAYERS, one_layer

MAX_RUNS, ENOUGH_SECONDS = 15, 1.0


def status_mb(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(workload, problem, layout):
    """In a new process, so that no earlier run has left memory to reuse."""
    with open_engines(workload, "onnxruntime", f"{LAYOUT.name}={layout}", None) as engines:
        engine = engines.build(problem.graph(engines.route))
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        before, seconds = status_mb("VmRSS"), []
        outputs = engine(problem.inputs)
        growth = status_mb("VmHWM") - before
        while len(seconds) < MAX_RUNS and sum(seconds) < ENOUGH_SECONDS:
            start = time.perf_counter()
            engine(problem.inputs)
            seconds.append(time.perf_counter() - start)
    return outputs, 1000 * float(np.median(seconds)), growth


def report_layer(pool, workload, problem):
    [(layer, expected)] = problem.reference(problem.inputs).items()
    cells, growths, errors = [], {}, []
    for layout in LAYOUT.values:
        try:
            outputs, milliseconds, growths[layout] = pool.submit(measure, workload, problem, layout).result()
        except WorkloadError:
            cells.append("refused")
            continue
        errors.append(np.abs(outputs[layer] - expected).max() / np.abs(expected).max())
        cells.append(f"{milliseconds:.1f} ms, {growths[layout]:.0f} MB")
    share = growths["online"] / growths["edges"]
    print(f"| {layer} | {' | '.join(cells)} | {share:.3f} | {max(errors):.0e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, nargs="+")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tuner.backends.ort.backend", "tuner.cli.workload_engines"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for path in parser.parse_args().graphs:
            print(f"\n{path.name}\n\n| Layer | {' | '.join(LAYOUT.values)} | online / edges, memory | Worst error |")
            print("|---" * (len(LAYOUT.values) + 3) + "|")
            for workload, layers in LAYERS.items():
                file = read(path, layers)
                for layer in layers:
                    report_layer(pool, workload, one_layer(file, layers, layer, seed=0))


if __name__ == "__main__":
    main()
