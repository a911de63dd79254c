"""Time and peak memory of a whole `tuner workload solve knapsack` process, by method and route.

python scripts/bench/knapsack.py [--route ROUTE]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TUNED = "-workload:shift=pad -workload:control=scan"  # The winner of configs/knapsack.yaml.


def solve(instance, method, route):
    """The value, seconds and megabytes. This process stays small, since a child's peak starts from its parent's."""
    flags = [f"--method={method}", f"--setBuildRoute={route}", "--backend=onnxruntime", "--json"]
    command = [sys.executable, "-m", "tuner", "workload", "solve", "knapsack", instance, *flags]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(output)
    return json.loads(output.splitlines()[-1])["value"], time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", default=TUNED, help="the tuned route")
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--capacity", type=int, default=50_000)
    parser.add_argument("--runs", type=int, default=3, help="of the tuned route; the other rows take one")
    arguments = parser.parse_args()
    draw = random.Random(0).randint
    lines = [f"{draw(1, 1000)} {draw(1, 1000)}" for _ in range(arguments.items)]
    cases = [(method, route) for method in ("hirschberg", "table") for route in (arguments.route, "")]
    print("| Method | Route | Value | Seconds | Peak MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        instance = Path(folder, "instance.txt")
        instance.write_text("\n".join([f"{arguments.items} {arguments.capacity}", *lines]))
        for method, route in [*cases, ("greedy", "")]:
            runs = [solve(instance, method, route) for _ in range(arguments.runs if route else 1)]
            values, seconds, peaks = zip(*runs, strict=True)
            figures = f"{values[0]:,} | {statistics.median(seconds):.2f} | {max(peaks):,.0f}"
            print(f"| {method} | {'tuned' if route else 'default'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
