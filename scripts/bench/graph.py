"""Time, memory and error of each graph layout and of a peer. Needs Linux, for its count of resident memory.

python scripts/bench/graph.py cora.cites tolokers_edges.npz        (needs `torch` and `torch-geometric`)

The peers are SciPy's CSR product for `sum` and `mean`, and PyTorch Geometric's GATv2Conv for `gatv2`.
"""

import argparse
import ctypes
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from scipy import sparse, stats

from tuner.cli.workload_engines import open_engines
from workloads.errors import WorkloadError
from workloads.graph.graph_file import read
from workloads.graph.layers import LAYERS, SLOPE
from workloads.graph.layout import LAYOUT
from workloads.graph.problem import one_layer

MAX_RUNS, ENOUGH_SECONDS, PAIRS = 15, 0.7, 10
SOLVE, PEER = "solve", "peer"


def status_mb(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def ours(workload, problem, layout, stack):
    route = None if layout == SOLVE else f"{LAYOUT.name}={layout}"
    engines = stack.enter_context(open_engines(workload, "onnxruntime", route, None))
    engine = engines.build(problem.graph(engines.route))
    return lambda: engine(problem.inputs)[problem.layers[0]]


def csr_product(problem):
    structure = problem.structure
    shares = 1 / structure.degrees[structure.targets()] if problem.layers == ("mean",) else np.ones(structure.edges)
    parts = (shares.astype(np.float32), structure.sources, structure.starts.astype(np.int32))
    matrix = sparse.csr_array(parts, shape=(structure.nodes, structure.nodes))
    return lambda: matrix @ problem.inputs["features"]


def gatv2_conv(problem):
    import torch
    from torch_geometric.nn import GATv2Conv

    nodes, heads, channels = problem.inputs["source"].shape
    layer = GATv2Conv(heads * channels, channels, heads, negative_slope=SLOPE, add_self_loops=False, bias=False).eval()
    layer.lin_l = layer.lin_r = torch.nn.Identity()  # Our features are already projected.
    layer.att.data = torch.from_numpy(problem.inputs["attention"])[None]
    features = tuple(torch.from_numpy(problem.inputs[name]).reshape(nodes, -1) for name in ("source", "target"))
    edges = torch.from_numpy(np.stack([problem.structure.sources, problem.structure.targets()])).long()
    return torch.inference_mode()(lambda: layer(features, edges).numpy().reshape(nodes, heads, channels))


PEERS = {"gatv2": gatv2_conv, "sum": csr_product, "mean": csr_product}


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(workload, problem, form):
    """In a new process, so that no earlier run has left memory to reuse."""
    with ExitStack() as stack:
        call = PEERS[problem.layers[0]](problem) if form == PEER else ours(workload, problem, form, stack)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        before, seconds = status_mb("VmRSS"), []
        output = call()
        growth = status_mb("VmHWM") - before
        while len(seconds) < MAX_RUNS and sum(seconds) < ENOUGH_SECONDS:
            seconds.append(seconds_of(call))
    return output, 1000 * float(np.median(seconds)), growth


def online_over_buckets(workload, problem):
    """The speed-up over alternating pairs of runs, with its 95% interval."""
    with ExitStack() as stack:
        calls = [ours(workload, problem, layout, stack) for layout in ("buckets", "online")]
        seconds = np.array([[seconds_of(call) for call in calls] for _ in range(PAIRS + 2)])[2:]
    logs = np.log(seconds[:, 0] / seconds[:, 1])
    low, high = np.exp(stats.t.interval(0.95, PAIRS - 1, logs.mean(), stats.sem(logs)))
    return f"{np.exp(logs.mean()):.2f}× [{low:.2f}, {high:.2f}]"


def report_layer(in_new_process, workload, problem, forms):
    [(layer, expected)] = problem.reference(problem.inputs).items()
    cells, errors = [], []
    for form in forms:
        if form == PEER and layer not in PEERS:
            cells.append("")
            continue
        try:
            output, milliseconds, growth = in_new_process(measure, workload, problem, form)
        except WorkloadError:
            cells.append("refused")
            continue
        errors.append(np.abs(output - expected).max() / np.abs(expected).max())
        cells.append(f"{milliseconds:,.1f} ms, {growth:,.0f} MB")
    assert max(errors) < 1e-5
    speedup = in_new_process(online_over_buckets, workload, problem)
    print(f"| `{layer}` | {' | '.join(cells)} | {speedup} | {max(errors):.0e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, nargs="+")
    parser.add_argument("--layouts", nargs="+", default=LAYOUT.values, choices=LAYOUT.values)
    arguments = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tuner.backends.ort.backend", "tuner.cli.workload_engines", "scipy.stats"])

    def in_new_process(function, *values):
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *values).result()

    forms = (*arguments.layouts, SOLVE, PEER)
    for path in arguments.graphs:
        print(f"\n{path.name}\n\n| Layer | {' | '.join(forms)} | online over buckets | Worst error |")
        print("|---" * (len(forms) + 3) + "|")
        for workload, layers in LAYERS.items():
            file = read(path, layers)
            for layer in layers:
                report_layer(in_new_process, workload, one_layer(file, layers, layer, seed=0), forms)


if __name__ == "__main__":
    main()
