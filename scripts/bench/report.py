"""How long `tuner report` takes on simulated sweeps, as a process from start to end.

Run it from the repository's root: python -m scripts.bench.report
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tuner.reports.caches import write_long_cache

KNOBS = (20, 200)
OUTPUTS = (["--html=report.html"], ["--html=report.html", "--csv=trials.csv"])
PARSE = "import json, sys; [json.loads(line) for line in open(sys.argv[1])]"


def seconds(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the caches for another run")
    options = parser.parse_args()
    print("| Knobs | Cache | `--html` | `--html --csv` | `json.loads` of the cache |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for knobs in KNOBS:
            cache = Path(options.keep or folder, f"{options.trials}x{knobs}.jsonl").resolve()
            if not cache.exists():
                write_long_cache(cache, options.trials, knobs)
            commands = [*(["-m", "tuner", "report", cache, *flags] for flags in OUTPUTS), ["-c", PARSE, cache]]
            runs = [[seconds(*command) for command in commands] for _ in range(options.runs)]
            times = " | ".join(f"{statistics.median(column):.2f} s" for column in zip(*runs, strict=True))
            print(f"| {knobs} | {cache.stat().st_size / 1e6:.0f} MB | {times} |")


if __name__ == "__main__":
    main()
