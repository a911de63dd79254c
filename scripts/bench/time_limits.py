"""What a sweep gives under a time limit, beside whole-model recipes built by hand: time_limits.py MODELS [CASE ...]

MODELS is a folder that `optimum_models.py` filled. Speed-ups are timed here, on the unseen inputs, in shuffled rounds.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROUNDS, TIMED_SAMPLES = 9, 8
RULE = ("--accuracyAlgorithm=cos", "--accuracyThreshold=1e-2")
LOOSE_RULE = ("--accuracyAlgorithm=cos", "--accuracyThreshold=1e-1")


@dataclass(frozen=True)
class Case:
    """A sweep of one model, and the formats to try on it by hand."""

    model: str
    limit: int
    rule: tuple[str, ...]
    flags: tuple[str, ...] = ()
    by_hand: tuple[str, ...] = ("int8",)


CASES = {
    "minilm-25": Case("minilm", 25, RULE),
    "minilm-mixed-fast": Case("minilm", 300, RULE, ("--tuningSearch=mixed-fast",)),
    "minilm-size": Case("minilm", 60, LOOSE_RULE, ("--objective=size",), ("w4", "w4_fast")),
}


def run(tuner: list[str], model: Path, folder: Path, *flags: str) -> tuple[dict, float, float]:
    """The summary, the seconds, and the peak memory of the largest process in MB."""
    folder.mkdir()
    command = [*tuner, "run", f"--model={model / 'model.onnx'}", f"--loadInputs={model / 'samples'}", *flags]
    command += ["--backend=onnxruntime", "--saveEngine=engine.onnx", "--json"]
    started = time.monotonic()
    with (folder / "out").open("w") as out, (folder / "log").open("w") as log:
        _, _, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=out, stderr=log).pid, 0)
    seconds = time.monotonic() - started
    text = (folder / "out").read_text()
    summary = json.loads(text) if text else {"verdict": (folder / "log").read_text().splitlines()[-1][:80]}
    return summary, seconds, usage.ru_maxrss / 1000


def speedups(model: Path, engines: list[Path]) -> list[float]:
    import onnxruntime

    import tuner

    default = onnxruntime.InferenceSession(model / "model.onnx")
    calls = [lambda inputs: default.run(None, inputs), *map(tuner.load_engine, engines)]
    samples = [dict(np.load(path)) for path in sorted((model / "unseen").glob("*.npz"))[:TIMED_SAMPLES]]
    seconds = np.zeros((ROUNDS, len(calls)))
    for turn in range(ROUNDS):
        for at in random.sample(range(len(calls)), len(calls)):
            time.sleep(0.05)  # until the last session's threads have stopped spinning
            calls[at](samples[0])
            started = time.perf_counter()
            for sample in samples:
                calls[at](sample)
            seconds[turn, at] = time.perf_counter() - started
    return np.median(seconds[:, :1] / seconds[:, 1:], axis=0).tolist()


def measure(name: str, case: Case, models: Path, release: str | None, work: Path) -> None:
    model, today = models / case.model, [sys.executable, "-m", "tuner"]
    sweep = ("--tunePrecision", f"--tuningTimeOut={case.limit}", *case.rule, *case.flags)
    runs = {"today": (today, sweep)}
    if release:
        runs["release"] = [release], sweep
    for value in case.by_hand:
        quick = "--iterations=1", "--duration=0", "--warmUp=0"
        runs[f"all {value} by hand"] = today, (f"--setBuildRoute=-precision:.*={value}", *case.rule, *quick)
    results = {who: run(tuner, model, work / who, *flags) for who, (tuner, flags) in runs.items()}
    engines = {who: work / who / "engine.onnx" for who in results if (work / who / "engine.onnx").exists()}
    timed = dict(zip(engines, speedups(model, list(engines.values())), strict=True))
    for who, (summary, seconds, peak_mb) in results.items():
        recipes = [f"{each['name']} {each['speedup']:.2f}×" for each in summary.get("recipes", ()) if each["passes"]]
        cells = [
            name,
            who,
            summary["verdict"],
            f"{seconds:.0f}",
            str(sum(summary.get("trials", {}).values())),
            f"{summary['speedup']:.2f}×" if summary.get("speedup") else "",
            f"{timed[who]:.2f}×" if who in timed else "",
            f"{(summary.get('engine_bytes') or 0) / 2**20:.1f}",
            f"{peak_mb:.0f}",
            "; ".join(recipes),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--release", help="the `tuner` command of a release to run beside this one")
    given = parser.parse_args()
    headings = [
        "Case",
        "Who",
        "Verdict",
        "Seconds",
        "Routes",
        "Claimed",
        "Unseen",
        "MiB",
        "Peak MB",
        "Recipes that pass",
    ]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for name in given.cases or CASES:
        with tempfile.TemporaryDirectory() as work:
            measure(name, CASES[name], given.models.resolve(), given.release, Path(work))


if __name__ == "__main__":
    main()
