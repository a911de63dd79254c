"""How long `tuner report --html --csv` takes on a simulated sweep, as a process from start to end.

Run it from the repository's root: python -m scripts.bench_report
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tuner.reports.caches import write_long_cache

TARGET_SECONDS = 5.0


def seconds(folder, *arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--knobs", type=int, default=200)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cache = write_long_cache(Path(folder, "sweep.jsonl"), options.trials, options.knobs)
        report = ["-m", "tuner", "report", str(cache), "--html=report.html", "--csv=trials.csv"]
        parse = ["-c", "import json, sys; [json.loads(line) for line in open(sys.argv[1])]", str(cache)]
        times = [(seconds(folder, *report), seconds(folder, *parse)) for _ in range(options.runs)]
        sizes = ", ".join(f"{path.name} {path.stat().st_size / 1e6:.1f} MB" for path in sorted(Path(folder).iterdir()))
    median, parsing = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"{options.trials:,} simulated trials over {options.knobs} knobs, on {os.cpu_count()} cores: {sizes}")
    print(
        f"report: median {median:.2f} s, slowest {max(times)[0]:.2f} s of {options.runs}; target {TARGET_SECONDS:g} s"
    )
    print(f"that is {median / parsing:.1f}× the {parsing:.2f} s that json.loads takes on the cache's lines")
    return 0 if median < TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
