"""How often `tuner check` is wrong: on a simulated machine, and on the knapsack workload in ONNX Runtime.

python scripts/bench/check.py simulated
python scripts/bench/check.py real [--folder DIR]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.tuner.check.simulated import simulate

CASES = {
    "Unchanged": {},
    "Unchanged, with --against": {"against": True},
    "Unchanged; the winner was the luckiest of 20 equal builds": {"contenders": 20},
    "The route takes 3% longer": {"route_time": 1.03},
    "The route takes 8% longer": {"route_time": 1.08},
    "The route takes 12% longer": {"route_time": 1.12},
    "The speed-up falls by 12%": {"route_time": 1 / 0.88},
    "The default takes 12% less, with --against": {"default_time": 0.88, "against": True},
    "Both take 12% longer, with --against": {"route_time": 1.12, "default_time": 1.12, "against": True},
}
WORKLOAD = ("knapsack", "--size=small")
TIMING = ("--backend=onnxruntime", "--duration=0.3", "--warmUp=50")


def simulated(checks):
    print("| Case | Pass | Inconclusive | Regression | Builds per check |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        verdicts, builds = simulate(checks, **case)
        shares = (f"{verdicts[verdict] / checks:.1%}" for verdict in ("pass", "inconclusive", "regression"))
        print(f"| {name} | {' | '.join(shares)} | {builds:.1f} |", flush=True)


def tuner(folder, *words):
    ran = subprocess.run([sys.executable, "-m", "tuner", *words, "--json"], cwd=folder, capture_output=True, text=True)
    if ran.returncode not in (0, 1):
        raise SystemExit(ran.stderr)
    return json.loads(ran.stdout)


def check(folder, case, *words):
    [report] = tuner(folder, "check", *words)["files"]
    speed = report["speedup"] or report["against_speedup"]
    codes = " ".join(reason["code"] for reason in report["reasons"])
    print(f"{case}: {report['verdict']} {codes} {f'{speed:.3f}x' if speed else ''} ({report['seconds']} s)", flush=True)
    return report


def record(folder):
    if not (folder / "route.yaml").exists():
        flags = ["--tuneBuildRoutes=-ort:threads=1 -workload:shift=[gather|pad]", "--saveRoute=route.yaml"]
        exact = ("--accuracyAlgorithm=lInf", "--accuracyThreshold=0")
        tuner(folder, "run", "--workload", *WORKLOAD, *TIMING, *flags, *exact)
    measured = yaml.safe_load((folder / "route.yaml").read_text())["measured"]
    if measured["verdict"] != "faster":
        raise SystemExit(f"The sweep's verdict is {measured['verdict']}, so there is no speed-up to check.")
    print(f"Recorded: {measured['speedup']}x, interval {measured['interval']}", flush=True)


def unchanged(folder, checks):
    reports = [check(folder, "Unchanged", "route.yaml") for _ in range(checks)]
    speedups, seconds = ([report[key] for report in reports] for key in ("speedup", "seconds"))
    verdicts = dict(Counter(report["verdict"] for report in reports))
    print(f"{verdicts}; {min(speedups):.2f}x to {max(speedups):.2f}x; median {statistics.median(seconds):.1f} s")


def lost_speedups(folder):
    text = (folder / "route.yaml").read_text()
    (folder / "lost.yaml").write_text(text.replace("shift=pad", "shift=elements"))
    check(folder, "A slower formulation in the route's place", "lost.yaml")
    saved = yaml.safe_load(text)
    saved["measured"]["speedup"] /= 0.88
    (folder / "lost.yaml").write_text(yaml.safe_dump(saved))
    check(folder, "A recorded figure that today's is 12% below", "lost.yaml")


def changed_models(folder):
    """The workload as a user's model, with references on file, and two bad updates to it."""

    def export(shift):
        route = f"--setBuildRoute=-workload:shift={shift}"
        tuner(folder, "workload", "export", *WORKLOAD, route, "--out=model", "--overwrite")

    export("pad")
    outputs = ("--saveRoute=model.yaml", "--saveEngine=shipped.onnx")
    tuner(folder, "run", "--config=model/tuner.yaml", "--setBuildRoute=-ort:threads=1", *TIMING, *outputs)
    model = onnx.load(folder / "model/model.onnx")
    [body] = (attribute.g for node in model.graph.node if node.op_type == "Loop" for attribute in node.attribute)
    next(node for node in body.node if node.op_type == "Max").op_type = "Min"
    onnx.save(model, folder / "model/model.onnx")
    check(folder, "The model's Max becomes Min", "model.yaml")
    export("gather")
    check(folder, "The model becomes slower", "model.yaml", "--against=shipped.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("machine", choices=("simulated", "real"))
    parser.add_argument("--checks", type=int, help="default: 500 simulated, or 20 real")
    parser.add_argument("--folder", type=Path, help="keep the route file here, or use the one that is here")
    parser.add_argument("--unchanged-only", action="store_true")
    arguments = parser.parse_args()
    if arguments.machine == "simulated":
        simulated(arguments.checks or 500)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        record(folder)
        unchanged(folder, arguments.checks or 20)
        if not arguments.unchanged_only:
            lost_speedups(folder)
            changed_models(folder)


if __name__ == "__main__":
    main()
