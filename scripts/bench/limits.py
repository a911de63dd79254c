"""What `tuner` spends on input that is too large or never ends, as whole commands under a cap on memory and time.

python scripts/bench/limits.py [refusals] [reference] [threads]
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from whole_command import SOLVE, run
from workload_limits import ENDLESS, MAX_BYTES, zeros_archive

MAX_SECONDS = 60
TUNE = (sys.executable, "-m", "tuner", "run", "--backend=onnxruntime")
ATTENTION = """g (float[b,s,64] x) => (float[b,s,64] y) {
    t = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, t)  p = Softmax(scores)  y = MatMul(p, x) }"""
EMBEDDED_ATTENTION = ATTENTION.replace("float[b,s,64] x", "int64[b,s] ids").replace("{", "{ x = Gather(table, ids)")
LOOP = """g (float[4] x) => (float[4] y) <int64 turns = {1000000000000000}> {
    y = Loop(turns, , x) <body = turn (int64 at, bool go, float[4] old) => (bool again, float[4] new) {
        again = Identity(go)  new = Sin(old) }> }"""
SEARCH = """
import math, sys, time
from routes import Knobs, make_search, parse
from routes.knobs import Knob
from routes.searches import adaptive
if sys.argv[1] == "lifted":
    adaptive._THREAD_POOLS = adaptive._THREAD_POOLS.select(user_api="none")
search = make_search("adaptive", parse("-.*=*", Knobs(Knob(f"-k{k}", ("off", "on"), "off") for k in range(209))), 90)
start = time.perf_counter()
while (route := search.ask()) is not None:
    search.tell(route, math.prod(0.9 for name in route.changes if int(name[2:]) % 40 == 0))
print(time.perf_counter() - start)
"""


def capped(command, stdin=None):
    return run([shutil.which("timeout"), "--kill-after=2", MAX_SECONDS, *command], stdin, MAX_BYTES)


def refused(case, command, cause, stdin=None):
    ran = capped(command, stdin)
    said = ran.errors.strip().rpartition("\n")[2]
    assert ran.code == 2 and cause in said, ran.errors
    print(f"| {case} | {ran.seconds:.2f} | {ran.megabytes:.0f} |", flush=True)
    print(said, file=sys.stderr)


def model(graph, **weights):
    parsed = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    parsed.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(parsed, "model.onnx")
    return "--model=model.onnx"


@contextlib.contextmanager
def beside(code):
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def refusals():
    print("| Input | Seconds | Peak MB |\n|---|---|---|")
    tune = [*TUNE, model(ATTENTION)]
    arrays = zeros_archive(Path("arrays.npz"), **{f"wrong{at}": (2**10, 2**20) for at in range(5)})
    refused("`--loadInputs`: an `.npz` of five 1 GiB arrays", [*tune, f"--loadInputs={arrays}"], "wrong0")
    with beside(ENDLESS) as writer:
        refused(
            "`workload solve knapsack`: an endless pipe", [*SOLVE, "knapsack", "/dev/stdin"], "limit", writer.stdout
        )
    knapsack = [*TUNE, "--workload=knapsack"]
    refused("`--workload knapsack --data /dev/zero`", [*knapsack, "--data=/dev/zero"], "/dev/zero")
    with open("items.txt", "wb") as sparse:
        sparse.truncate(10**11)
    refused("`--workload knapsack --data`: a regular file of 100 GB", [*knapsack, "--data=items.txt"], "limit")
    refused("`--shapes`: an input of 2.6 TB", [*tune, "--shapes=x:100000x100000x64"], "GiB")
    refused("`--shapes`: an input of 256 MB, and 4 TB inside the model", [*tune, "--shapes=x:1x1000000x64"], "GiB")
    heavy = [*TUNE, model(EMBEDDED_ATTENTION, table=np.ones((351_562, 64), np.float32))]
    refused("The same inside a model with 90 MB of weights", [*heavy, "--shapes=ids:1x1000000"], "GiB")


def reference():
    print("| Limit | Seconds | Peak MB |\n|---|---|---|")
    for limit in ("--trialTimeOut=3", "--tuningTimeOut=5"):
        refused(f"`{limit}`", [*TUNE, model(LOOP), limit], "reference")


def threads():
    print("| BLAS threads | Seconds | Times the first row |\n|---|---|---|")
    cases = {
        "One, by `OPENBLAS_NUM_THREADS`": ("OPENBLAS_NUM_THREADS=1", "kept"),
        "As the search sets them": ("--unset=OPENBLAS_NUM_THREADS", "kept"),
        "One for each core, with the search's limit lifted": ("--unset=OPENBLAS_NUM_THREADS", "lifted"),
    }
    first = None
    with contextlib.ExitStack() as load:
        for _ in os.sched_getaffinity(0):
            load.enter_context(beside("while True: pass"))
        for case, (variable, limit) in cases.items():
            ran = capped(["env", variable, sys.executable, "-c", SEARCH, limit])
            assert ran.code == 0, ran.errors or f"it did not end in {MAX_SECONDS} s"
            first = first or float(ran.output)
            print(f"| {case} | {float(ran.output):.2f} | {float(ran.output) / first:.1f} |", flush=True)


def main():
    parts = {part.__name__: part for part in (refusals, reference, threads)}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
