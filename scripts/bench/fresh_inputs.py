"""What the bound costs in speed on real models, and whether it holds: `fresh_inputs.py DIR CASE ... --release PYTHON`.

    python scripts/bench/optimum_models.py DIR minilm
    python scripts/bench/task_models.py DIR

Each seed draws its own samples. The winners are scored without the tuner on the model's unseen/ inputs, and those of
one seed are timed together in shuffled rounds. `--release` is an earlier release's Python, to sweep beside this one.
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
from models import load, printed_session, seconds

ROUNDS, TIMED_SAMPLES = 11, 2
EFFORT = ("--iterations=6", "--duration=0.3", "--warmUp=50")


@dataclass(frozen=True)
class Case:
    """A model, its rule, and how many samples to tune on."""

    model: str
    algorithm: str
    epsilon: float
    counts: tuple[int, ...]
    """The release gets the first, and the others are tried only with the first seed."""
    seeds: int = 1
    trials: int = 15


CASES = {
    "minilm-1e-3": Case("minilm", "cos", 1e-3, (16, 8, 64), seeds=3),
    "minilm-1e-2": Case("minilm", "cos", 1e-2, (8,), trials=6),
    "sst2": Case("distilbert-sst-2", "top1", 0.03, (300,), trials=6),
}


@dataclass(frozen=True)
class Winner:
    """What one sweep gave."""

    name: str
    session: object
    summary: dict
    seconds: float


def sweep(python: str, case: Case, folder: Path, count: int, seed: int, scratch: Path) -> tuple[object, dict, float]:
    (scratch / "samples").mkdir(parents=True)
    paths = sorted((folder / "samples").glob("*.npz"))
    random.Random(seed).shuffle(paths)
    for number, path in enumerate(paths[:count]):
        (scratch / "samples" / f"{number}.npz").symlink_to(path.resolve())

    def tuner(*words: str) -> str:
        command = [python, "-m", "tuner", *words]
        return subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True, check=True).stdout

    flags = [f"--model={(folder / 'model.onnx').resolve()}", "--loadInputs=samples", "--tuningCacheFile=cache.jsonl"]
    flags += [f"--accuracyAlgorithm={case.algorithm}", f"--accuracyThreshold={case.epsilon}", "--tunePrecision"]
    started = time.perf_counter()
    printed = tuner("run", "--backend=onnxruntime", f"--maxTrials={case.trials}", f"--seed={seed}", *EFFORT, *flags)
    took = time.perf_counter() - started
    print(printed, file=sys.stderr)
    return printed_session(printed), json.loads(tuner("report", "cache.jsonl", "--json")), took


def fresh_loss(case: Case, session, unseen: list[dict], references: list[np.ndarray]) -> str:
    losses = []
    for sample, exact in zip(unseen, references, strict=True):
        found = session.run(None, sample)[0]
        if case.algorithm == "top1":
            losses.append(np.mean(found.argmax(-1) != exact.argmax(-1)))
            continue
        is_kept = sample["attention_mask"] > 0
        a, b = (each[is_kept].ravel().astype(float) for each in (exact, found))
        losses.append(1 - (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()))
    if case.algorithm == "top1":
        return f"{np.mean(losses):.2%} of {len(losses)} changed"
    return f"{np.mean(np.greater(losses, case.epsilon)):.1%} of {len(losses)} beyond ε, worst {max(losses):.2g}"


def speedups(default, winners: list[Winner], samples: list[dict]) -> list[float]:
    times = {session: [] for session in (default, *(winner.session for winner in winners))}
    for _ in range(ROUNDS):
        for session in random.sample(list(times), len(times)):
            times[session].append(seconds(session, samples, "latency"))
    return [float(np.median(np.divide(times[default], times[winner.session]))) for winner in winners]


def formats(summary: dict) -> str:
    chosen = [word.rpartition("=")[2] for word in summary["route"].split() if word.startswith("-precision:")]
    regions = [value for value in chosen if value not in ("minmax", "percentile", "entropy")]
    return ", ".join(f"{regions.count(value)} {value}" for value in sorted(set(regions)))


def run_case(name: str, folder: Path, release: str | None, seeds: list[int] | None, scratch: Path) -> None:
    import onnxruntime

    case = CASES[name]
    folder /= case.model
    default = onnxruntime.InferenceSession(folder / "model.onnx")
    unseen = load(folder / "unseen", "all")
    references = [default.run(None, sample)[0] for sample in unseen]
    for seed in seeds or range(case.seeds):
        runs = [("today", sys.executable, count) for count in case.counts[: None if seed == 0 else 1]]
        if release:
            runs.insert(0, ("release", release, case.counts[0]))
        winners = []
        for label, python, count in runs:
            found = sweep(python, case, folder, count, seed, scratch / f"{name}-{seed}-{label}-{count}")
            winners.append(Winner(f"{label}, {count} samples", *found))
        gains = speedups(default, winners, unseen[:TIMED_SAMPLES])
        for winner, gain in zip(winners, gains, strict=True):
            bound = max((winner.summary.get("loss_bound") or {}).values(), default=None)
            cells = [name, str(seed), winner.name, winner.summary["verdict"], f"{winner.seconds:.0f} s", f"{gain:.2f}×"]
            cells += [f"{gain / gains[0]:.0%}", formats(winner.summary), "-" if bound is None else f"{bound:.2g}"]
            print(f"| {' | '.join(cells)} | {fresh_loss(case, winner.session, unseen, references)} |", flush=True)


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--release", metavar="PYTHON")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--keep", type=Path, help="leave each sweep's cache and engines in this folder")
    given = parser.parse_args()
    header = ["Case", "Seed", "Sweep", "Verdict", "Took", "Speed-up", "Of the first", "Regions", "Bound", "Unseen"]
    print(f"| {' | '.join(header)} |", "|---" * len(header) + "|", sep="\n")
    for name in given.cases:
        with tempfile.TemporaryDirectory() as scratch:
            run_case(name, given.folder, given.release, given.seeds, (given.keep or Path(scratch)).resolve())


if __name__ == "__main__":
    main()
