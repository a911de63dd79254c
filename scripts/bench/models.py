"""Tune real models, then check each saved engine without the tuner: `models.py DIR CASE ...`.

    python scripts/demo_model.py DIR/minilm
    python scripts/export_resnet.py DIR/resnet50
    python scripts/bench/task_models.py DIR

The check runs the lines that the tuner printed, beside a default InferenceSession on the original model. Where a model
has an unseen/ folder, the check takes its time and its loss there, and not on the samples that were tuned on.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROUNDS, ROUND_SECONDS, MAX_TIMED = 7, 0.15, 12
SPIN_DOWN = 0.06
"""Seconds for the other session's threads to stop spinning."""


@dataclass(frozen=True)
class Case:
    """A model, the loss that it is held to, and what to tune."""

    model: str
    algorithm: str
    epsilon: float
    flags: tuple[str, ...] = ("--tunePrecision",)
    traffic: str = "all"
    """Or `token`: one token of each sample; `decode`: the samples of one token; `short`: the eight shortest."""
    has_neighbour: bool = False
    """Another program takes one core for 4 ms in every 24."""


BRIEF = ("--iterations=6", "--duration=0.5", "--warmUp=50")
LIGHT = ("--iterations=10", "--warmUp=50")
CHOICES = ("--tuneBuildRoutes=-ort:threads=[auto|1]", "--tuningSearch=full")
CASES = {
    "minilm-1e-2": Case("minilm", "cos", 1e-2),
    "minilm-1e-3": Case("minilm", "cos", 1e-3, ("--tunePrecision", *LIGHT)),
    "minilm-token": Case("minilm", "cos", 1e-3, ("--tunePrecision", *LIGHT), "token"),
    "resnet50": Case("resnet50", "cos", 1e-3, ("--int8", *BRIEF)),
    "gpt2": Case("distilgpt2", "top1", 0.05, ("--tunePrecision", *BRIEF)),
    "gpt2-decode": Case("distilgpt2", "top1", 0.02, ("--tunePrecision", *BRIEF), "decode"),
    "gpt2-cos": Case("distilgpt2", "cos", 1e-2),
    "sst2": Case("distilbert-sst-2", "top1", 0.02, ("--int8", *BRIEF)),
    "piper": Case("piper", "spectral", 5, ("--int8", "--iterations=3", "--duration=0", "--warmUp=0"), "short"),
    "latency": Case("minilm", "cos", 1e-2, CHOICES),
    "throughput": Case("minilm", "cos", 1e-2, (*CHOICES, "--objective=throughput", "--iterations=5")),
    "latency-shared": Case("minilm", "cos", 1e-2, CHOICES, "token", has_neighbour=True),
    "p99-shared": Case("minilm", "cos", 1e-2, (*CHOICES, "--objective=p99"), "token", has_neighbour=True),
    "latency-1e-1": Case("minilm", "cos", 1e-1, ("--tunePrecision", *BRIEF)),
    "size": Case("minilm", "cos", 1e-1, ("--tunePrecision", "--objective=size", *BRIEF)),
}


@contextlib.contextmanager
def neighbour():
    def bursts() -> None:
        while True:
            end = time.perf_counter() + 0.004
            while time.perf_counter() < end:
                pass
            time.sleep(0.02)

    process = multiprocessing.get_context("fork").Process(target=bursts, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()


def load(folder: Path, traffic: str) -> list[dict]:
    samples = [dict(np.load(path)) for path in sorted(folder.glob("*.npz"), key=lambda path: path.stem.zfill(9))]
    if traffic == "token":
        return [{name: array[:, at : at + 1] for name, array in each.items()} for at, each in enumerate(samples, 1)]
    if traffic == "decode":
        return [each for each in samples if each["input_ids"].shape[1] == 1]
    return sorted(samples, key=lambda each: each["input"].size)[:8] if traffic == "short" else samples


def tuner(*words: object) -> str:
    command = [sys.executable, "-m", "tuner", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def printed_session(summary: str):
    scope = {}
    exec(textwrap.dedent(summary[summary.index("    import onnxruntime") :].split("\n\n")[0]), scope)
    return scope["session"]


def seconds(session, samples: list[dict], objective: str) -> float:
    def once(sample: dict) -> float:
        start = time.perf_counter()
        session.run(None, sample)
        return time.perf_counter() - start

    time.sleep(SPIN_DOWN)
    if objective == "throughput":
        start = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(once, samples * 2))
        return time.perf_counter() - start
    if objective == "p99":
        return float(np.percentile([once(samples[0]) for _ in range(300)], 99))
    passes = []
    while sum(passes) < ROUND_SECONDS:
        passes.append(sum(map(once, samples)))
    return float(np.median(passes))


def spectral_distance(exact: np.ndarray, found: np.ndarray) -> float:
    from scipy.signal import stft

    a, b = (np.abs(stft(each.ravel(), nperseg=1024, noverlap=768)[2]) ** 2 for each in (exact, found))
    gap = 10 * np.log10(np.maximum(a, a.max() * 1e-8) / np.maximum(b, a.max() * 1e-8))
    return float(np.sqrt((gap**2).mean(0)).mean())


def loss(default, tuned, samples: list[dict], algorithm: str) -> str:
    if algorithm == "spectral":  # the voice takes the size of its noise as an input
        samples = [each | {"scales": each["scales"] * np.float32([0, 1, 0])} for each in samples]
    pairs = ((default.run(None, each)[0], tuned.run(None, each)[0]) for each in samples)
    if algorithm == "top1":
        same = np.concatenate([(a.argmax(-1) == b.argmax(-1)).ravel() for a, b in pairs])
        return f"{(~same).sum()} of {same.size} changed"
    if algorithm == "spectral":
        return f"{max(spectral_distance(a, b) for a, b in pairs):.2f} dB"
    flat = ((a.ravel().astype(float), b.ravel().astype(float)) for a, b in pairs)
    return f"{max(1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in flat):.1e}"


def measure(name: str, case: Case, folder: Path, flags: list[str], scratch: Path) -> list[str]:
    import onnxruntime

    (scratch / "samples").mkdir(parents=True)
    for number, sample in enumerate(load(folder / "samples", case.traffic)):
        np.savez(scratch / "samples" / f"{number}.npz", **sample)
    cache, start = scratch / "cache.jsonl", time.perf_counter()
    given = f"--model={folder / 'model.onnx'}", f"--loadInputs={scratch / 'samples'}", f"--tuningCacheFile={cache}"
    printed = tuner("run", "--backend=onnxruntime", f"--accuracyAlgorithm={case.algorithm}", *given, *flags)
    took = time.perf_counter() - start
    print(printed, file=sys.stderr)
    (scratch / "summary.txt").write_text(printed)
    said = json.loads(tuner("report", cache, "--json"))
    claim = "{:.2f}× ({:.2f} to {:.2f})".format(said["speedup"], *said["interval"]) if said["interval"] else "-"

    default, tuned = onnxruntime.InferenceSession(folder / "model.onnx"), printed_session(printed)
    scored = load(folder / ("unseen" if (folder / "unseen").is_dir() else "samples"), case.traffic)
    one_shape = len({tuple(array.shape for array in each.values()) for each in scored}) == 1
    count = 1 if case.traffic == "short" or (one_shape and said["objective"] != "throughput") else MAX_TIMED
    timed = [scored[at] for at in np.random.default_rng(0).permutation(len(scored))[:count]]
    rounds = [[seconds(session, timed, said["objective"]) for session in (default, tuned)] for _ in range(ROUNDS)]
    checked = f"{np.median([a / b for a, b in rounds]):.2f}×", loss(default, tuned, scored, case.algorithm)
    noise = sum(len(each["changes"]) for each in said["credits"] if each["status"] == "noise")
    figures = sum(said["trials"].values()), f"{took:.0f} s", f"{said['engine_bytes'] / 2**20:.0f} MiB", claim
    reported = f"{max(said['loss'].values()):.2g}", f"{len(said['changes'])} ({noise})"
    return [name, said["verdict"], *map(str, figures), *reported, *checked]


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--trials", default="15")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--all", metavar="FORMAT", help="search nothing, and give every region this format")
    parser.add_argument("--keep", type=Path, help="leave each case's cache and engines in this folder")
    arguments = parser.parse_args()
    header = [
        "Case",
        "Verdict",
        "Builds",
        "Took",
        "Size",
        "Reported",
        "Loss",
        "Changes (unclear)",
        "Checked",
        "Checked loss",
    ]
    print(f"| {' | '.join(header)} |", "|---" * len(header) + "|", sep="\n")
    for name in arguments.cases:
        case = CASES[name]
        flags = [*case.flags, f"--accuracyThreshold={case.epsilon}", f"--maxTrials={arguments.trials}"]
        if arguments.all:
            epsilon = case.epsilon if case.algorithm == "cos" and case.epsilon >= 1e-2 else "inf"
            flags = [f"--setBuildRoute=-precision:.*={arguments.all}", f"--accuracyThreshold={epsilon}", *BRIEF]
        with (
            tempfile.TemporaryDirectory() as temporary,
            (neighbour if case.has_neighbour else contextlib.nullcontext)(),
        ):
            scratch = Path(arguments.keep or temporary) / name
            row = measure(name, case, arguments.folder / case.model, [*flags, f"--seed={arguments.seed}"], scratch)
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
