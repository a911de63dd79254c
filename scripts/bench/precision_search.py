"""What the search finds on real models, each beside fixed routes: `precision_search.py DIR [CASE ...]`.

    python scripts/demo_model.py DIR/minilm
    python scripts/export_resnet.py DIR/resnet50
    python scripts/bench/task_models.py DIR distilgpt2 piper

Speed-ups are timed here, in alternating rounds against the default engine. Where the model has an unseen/ folder, the
time and the agreement are taken on that. The loss is the one that the tuner reports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tuner
from tuner.backends.ort import cpu

ROUNDS, ROUND_SECONDS = 15, 0.1


@dataclass(frozen=True)
class Case:
    """A model and the loss that it is held to."""

    model: str
    algorithm: str
    epsilon: float
    beside: tuple[str, ...] = ("int8",)
    """Formats to give every region, for comparison."""
    one_token: bool = False


CASES = {
    "minilm-1e-2": Case("minilm", "cos", 1e-2),
    "minilm-1e-3": Case("minilm", "cos", 1e-3),
    "minilm-one-token": Case("minilm", "cos", 1e-3, ("int8", "w8"), one_token=True),
    "distilgpt2": Case("distilgpt2", "top1", 0.02, ("int8", "w4")),
    "resnet50": Case("resnet50", "cos", 1e-3),
    "piper": Case("piper", "spectral", 6),
}


def run(*flags: object) -> dict:
    command = [sys.executable, "-m", "tuner", "run", "--backend=onnxruntime", "--json", *map(str, flags)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout)


def one_token_each(samples: Path, folder: Path) -> Path:
    folder.mkdir()
    for number, path in enumerate(sorted(samples.glob("*.npz")), 1):
        np.savez(folder / path.name, **{name: array[:, number : number + 1] for name, array in np.load(path).items()})
    return folder


def speed_up(default: Path, tuned: Path, sample: dict) -> float:
    def median_seconds(engine) -> float:
        times = []
        while sum(times) < ROUND_SECONDS:
            start = time.perf_counter()
            engine(sample)
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    engines = [tuner.load_engine(path) for path in (default, tuned)]
    return float(np.median([np.divide(*map(median_seconds, engines)) for _ in range(ROUNDS)]))


def measure(name: str, case: Case, folder: Path, budget: list[str], scratch: Path) -> None:
    samples = one_token_each(folder / "samples", scratch / "samples") if case.one_token else folder / "samples"
    given = [f"--model={folder / 'model.onnx'}", f"--loadInputs={samples}", f"--accuracyAlgorithm={case.algorithm}"]
    scored = sorted((folder / "unseen" if (folder / "unseen").is_dir() else samples).glob("*.npz"))
    default, engine = scratch / "default.onnx", scratch / "engine.onnx"
    run(*given, "--setBuildRoute=", "--accuracyThreshold=inf", f"--saveEngine={default}")
    search = ["--tunePrecision", f"--accuracyThreshold={case.epsilon}", f"--tuningCacheFile={scratch / 'c.jsonl'}"]
    ways = {"search": [*search, *budget]}
    ways |= {
        f"all `{each}`": [f"--setBuildRoute=-precision:.*={each}", "--accuracyThreshold=inf"] for each in case.beside
    }
    for way, flags in ways.items():
        summary = run(*given, *flags, f"--saveEngine={engine}")
        gain = speed_up(default, engine, dict(np.load(scored[len(scored) // 2])))
        loss = f"{max(summary['loss'].values()):.2g}"
        unseen = f"{agreement(default, engine, scored):.3f}" if case.algorithm == "top1" else ""
        print(
            f"| {name} | {way} | {gain:.2f}× | {engine.stat().st_size / 1e6:.0f} MB | {loss} | {unseen} |", flush=True
        )


def agreement(default: Path, tuned: Path, paths: list[Path]) -> float:
    """The share of positions at which the first output has its largest entry in the same place."""
    engines, same = [tuner.load_engine(path) for path in (default, tuned)], []
    for sample in (dict(np.load(path)) for path in paths):
        exact, found = (next(iter(engine(sample).values())).argmax(-1).ravel() for engine in engines)
        same.extend(exact == found)
    return float(np.mean(same))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="|".join(CASES), default=list(CASES))
    parser.add_argument("--trials", default="40")
    parser.add_argument("--seconds", default="600")
    arguments = parser.parse_args()
    budget = [f"--maxTrials={arguments.trials}", f"--tuningTimeOut={arguments.seconds}"]
    print(
        cpu.description(), "| Case | Route | Speed-up | Size | Loss | Agreement, unseen |", "|---" * 6 + "|", sep="\n"
    )
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, CASES[name], arguments.folder / CASES[name].model, budget, Path(scratch))


if __name__ == "__main__":
    main()
