"""Time and peak memory to refuse input past a limit, as whole commands whose address space is capped.

python scripts/bench/workload_limits.py
"""

import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from whole_command import SOLVE, run

MAX_BYTES = 2 * 2**30
ENDLESS = "import sys\nwhile True: sys.stdout.buffer.write(b'1 2\\n' * 65536)"


def zeros_archive(path, **shapes):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, shape in shapes.items():
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                stream.write(header.getvalue())
                for _ in range(shape[0]):
                    stream.write(bytes(int(np.prod(shape[1:]))))
    return path


def report(case, *arguments, stdin=None):
    ran = run([*SOLVE, *arguments], stdin, MAX_BYTES)
    assert ran.code == 2 and "Traceback" not in ran.errors, ran.errors
    print(f"| {case} | `{arguments[0]}` | {ran.seconds:.2f} | {ran.megabytes:.0f} |", flush=True)
    print(ran.errors.splitlines()[-1], file=sys.stderr)


def main():
    print("| Input | Workload | Seconds | Peak MB |\n|---|---|---|---|")
    for name in ("knapsack", "graph-conv"):
        with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE) as writer:
            report("An endless pipe", name, "/dev/stdin", stdin=writer.stdout)
            writer.kill()
    report("`/dev/zero`", "transport", "/dev/zero")
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "items.txt").open("wb") as sparse:
            sparse.truncate(2**36)
        report("A file of 64 GiB", "knapsack", sparse.name)
        costs = zeros_archive(Path(folder, "costs.npz"), M=(2**15, 2**15), a=(2**15,), b=(2**15,))
        report("An `.npz` that inflates to 1 GiB", "transport", costs)
        graph = zeros_archive(Path(folder, "graph.npz"), edges=(1, 2), query=(2**15, 2**7, 2**7))
        report("An `.npz` that inflates to 512 MiB and lacks an array", "graph-attention", graph)


if __name__ == "__main__":
    main()
