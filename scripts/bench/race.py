"""Race the tuner's winner against ONNX Runtime's own quantisers: `race.py DIR CASE ...`.

    python scripts/bench/task_models.py DIR
    python scripts/bench/optimum_models.py DIR

A case is one of those below, or the name of any folder in DIR that holds model.onnx, samples/ and unseen/. Each gets
one sweep. All engines are then held to the same ε on the unseen inputs, and timed on some of them in shuffled rounds.
The stock models and their losses are kept in --stock, and `--prepare` makes only those, for which no quiet is needed.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
from models import printed_session, seconds, tuner
from race_losses import BY_MEAN, LOSSES, passes
from stock_recipes import RECIPES, quantise

CALIBRATION_SAMPLES, TIMED_SAMPLES = 8, 8
MIN_ROUNDS = 3
"""After these, only the default, our winner and the stock recipes that pass are timed further."""
ROUND_SECONDS = 0.3
"""Fewer samples are timed where the default takes longer over them."""
OURS, DEFAULT = "tuner", "default"


@dataclass(frozen=True)
class Case:
    """A model, and the loss that every engine of it is held to."""

    model: str
    algorithm: str = "cos"
    epsilon: float = 1e-2
    steps_only: bool = False
    """Leave out a decoder's prompts."""


CASES = {
    "minilm": Case("minilm"),
    "minilm-1e-3": Case("minilm", epsilon=1e-3),
    "resnet50": Case("resnet50", "kl", 0.05),
    "detr": Case("detr", "detection", 0.2),
    "distilgpt2": Case("distilgpt2-steps", "top1", 0.03),
    "smollm2": Case("smollm2", "kl", 5e-3, steps_only=True),
    "whisper-encoder": Case("whisper-encoder"),
    "whisper-decoder": Case("whisper-decoder", "kl", 1e-2),
    "lstm": Case("lstm"),
    "vit": Case("vit", "kl", 1e-2),
    "squad": Case("squad", "kl", 1e-2),
}


def sample_files(folder: Path, case: Case) -> list[Path]:
    paths = sorted(folder.glob("*.npz"), key=lambda path: path.stem.zfill(9))
    return [path for path in paths if not case.steps_only or np.load(path)["input_ids"].shape[1] == 1]


def read(paths: list[Path]) -> Iterator[dict]:
    return (dict(np.load(path)) for path in paths)


def spread(paths: list[Path], count: int) -> list[Path]:
    return random.Random(0).sample(paths, min(count, len(paths)))


def open_session(model: Path):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    return onnxruntime.InferenceSession(model)


def make_stock(name: str, model: Path, calibration: list[Path], result: Path) -> str | None:
    """Gives why it cannot be made or run."""
    try:
        quantise(name, model, read(calibration), result)
        open_session(result).run(None, next(read(calibration)))
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:100]
    return None


class Scorer:
    """The losses of engines on the unseen inputs. A decoder's caches are not judged."""

    def __init__(self, default, case: Case, unseen: list[Path], kept: Path) -> None:
        self._case, self._unseen = case, unseen
        self._names = [each.name for each in default.get_outputs() if not each.name.startswith("present")]
        self._references = [kept / f"reference-{path.name}" for path in unseen]
        for sample, reference in zip(unseen, self._references, strict=True):
            if not reference.exists():
                np.savez(reference, *default.run(self._names, dict(np.load(sample))))

    def losses(self, session, stop_once_failed: bool) -> list[float]:
        found = []
        for sample, exact in zip(read(self._unseen), read(self._references), strict=True):
            found.append(float(LOSSES[self._case.algorithm](list(exact.values()), session.run(self._names, sample))))
            if stop_once_failed and not self.passes(found):
                break
        return found

    def passes(self, losses: list[float]) -> bool:
        return passes(self._case.algorithm, self._case.epsilon, losses, len(self._unseen))

    def describe(self, losses: list[float]) -> str:
        beyond = np.mean(np.greater(losses, self._case.epsilon))
        text = f"mean {np.mean(losses):.2g}, worst {np.max(losses):.2g}"
        if self._case.algorithm not in BY_MEAN:
            text += f", {beyond:.0%} beyond ε"
        return f"{text} on {len(losses)}"


def stock_losses(case: Case, folder: Path, scorer: Scorer, kept: Path) -> dict[str, list[float] | str]:
    """Each recipe's losses, or why it has none."""
    record = kept / "losses.json"
    found = json.loads(record.read_text()) if record.exists() else {}
    calibration = spread(sample_files(folder / "samples", case), CALIBRATION_SAMPLES)
    for name in [name for name in RECIPES if name not in found]:
        # In a process of its own, which gives back the memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            making = pool.submit(make_stock, name, folder / "model.onnx", calibration, kept / f"{name}.onnx")
            failure = "its process died" if making.exception() else making.result()
        found[name] = failure or scorer.losses(open_session(kept / f"{name}.onnx"), stop_once_failed=True)
        record.write_text(json.dumps(found))
    return found


def sweep(case: Case, folder: Path, flags: list[str], scratch: Path) -> tuple[str, float, int]:
    """Gives what the tuner printed, its seconds, and the most memory that its processes held together."""
    (scratch / "samples").mkdir(parents=True)
    for number, path in enumerate(sample_files(folder / "samples", case)):
        (scratch / "samples" / f"{number}.npz").symlink_to(path.resolve())
    command = [sys.executable, "-m", "tuner", "run", "--backend=onnxruntime", "--tunePrecision", *flags]
    command += [f"--model={folder / 'model.onnx'}", f"--loadInputs={scratch / 'samples'}"]
    command += [f"--accuracyAlgorithm={case.algorithm}", f"--accuracyThreshold={case.epsilon}"]
    start, peak = time.perf_counter(), 0
    with (scratch / "summary.txt").open("w") as summary:
        process = psutil.Popen([*command, f"--tuningCacheFile={scratch / 'cache.jsonl'}"], stdout=summary)
        while process.poll() is None:
            peak = max(peak, tree_memory(process))
            time.sleep(0.25)
    return (scratch / "summary.txt").read_text(), time.perf_counter() - start, peak


def tree_memory(process: psutil.Process) -> int:
    try:
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    except psutil.Error:
        return 0


def print_sweep(said: dict, took: float, peak: int, model_bytes: int) -> None:
    allowed = (3 * model_bytes + 500e6) / 1e6
    print(f"Sweep: {said['verdict']} in {took:.0f} s, {sum(said['trials'].values())} trials")
    print(f"  peak memory {peak / 1e6:.0f} MB, where three models and 500 MB are {allowed:.0f} MB")
    print(f"  speed-up {said['speedup'] or 1:.2f}×, loss {said['loss']}, loss_bound {said.get('loss_bound')}")
    for recipe in said.get("recipes", ()):
        print(f"  recipe {recipe['name']}: {recipe['speedup'] or 0:.2f}×, {'passes' if recipe['passes'] else 'fails'}")
    print(f"  route {said['route']}", flush=True)


def race(sessions: dict, rivals: set[str], samples: list[dict], budget: float) -> dict[str, np.ndarray]:
    """The seconds for one sample, in each round."""
    times = {name: [] for name in sessions}
    ends = time.perf_counter() + budget
    while (rounds := len(times[DEFAULT])) < MIN_ROUNDS or time.perf_counter() < ends:
        names = list(sessions) if rounds < MIN_ROUNDS else [DEFAULT, OURS, *rivals]
        for name in random.sample(names, len(names)):
            times[name].append(seconds(sessions[name], samples, "latency") / len(samples))
    return {name: np.array(each) for name, each in times.items()}


def ratio(slower: np.ndarray, faster: np.ndarray) -> str:
    """The median over the rounds that both ran in, with a bootstrap interval."""
    ratios = slower[: len(faster)] / faster[: len(slower)]
    low, high = np.quantile(np.median(np.random.default_rng(0).choice(ratios, (999, len(ratios))), 1), [0.025, 0.975])
    return f"{np.median(ratios):.2f}× ({low:.2f} to {high:.2f})"


def run_case(name: str, case: Case, given: argparse.Namespace, scratch: Path) -> None:
    import floor

    folder = given.folder / case.model
    model, unseen = folder / "model.onnx", sample_files(folder / "unseen", case)
    kept = (given.stock or scratch) / f"{case.model}-{case.algorithm}-{case.epsilon}-{len(unseen)}"
    kept.mkdir(parents=True, exist_ok=True)
    print(f"\n## {name}: {case.algorithm} ≤ {case.epsilon}, {len(unseen)} unseen inputs", flush=True)
    if not given.prepare:
        printed, took, peak = sweep(case, folder, [f"--tuningTimeOut={given.tuningTimeOut}", *given.flag], scratch)
        said = json.loads(tuner("report", scratch / "cache.jsonl", "--json") or "null")
        if not said:
            print(f"The sweep failed after {took:.0f} s.")
            return
        print_sweep(said, took, peak, model.stat().st_size)

    sessions = {DEFAULT: open_session(model)}
    scorer = Scorer(sessions[DEFAULT], case, unseen, kept)
    losses = stock_losses(case, folder, scorer, kept)
    if given.prepare:
        for recipe, found in losses.items():
            print(f"{recipe}: {found if isinstance(found, str) else scorer.describe(found)}", flush=True)
        return
    ran = [recipe for recipe in RECIPES if not isinstance(losses[recipe], str)]
    rivals = {recipe for recipe in ran if scorer.passes(losses[recipe])}
    sessions[OURS] = printed_session(printed) if "import onnxruntime" in printed else open_session(model)
    sessions |= {recipe: open_session(kept / f"{recipe}.onnx") for recipe in ran}
    losses[OURS] = scorer.losses(sessions[OURS], stop_once_failed=False)
    timed = list(read(spread(unseen, TIMED_SAMPLES)))
    timed = timed[: max(1, int(ROUND_SECONDS / seconds(sessions[DEFAULT], timed[:1], "latency")))]
    times = race(sessions, rivals, timed, given.seconds)
    sessions.clear()

    print("\n| Engine | Time | Speed-up | Loss on unseen inputs | Within ε |", "|---" * 5 + "|", sep="\n")
    for engine in (OURS, *ran):
        figures = f"{np.median(times[engine]) * 1e3:.1f} ms", ratio(times[DEFAULT], times[engine])
        verdict = "yes" if scorer.passes(losses[engine]) else "no"
        print(f"| {engine} | {' | '.join(figures)} | {scorer.describe(losses[engine])} | {verdict} |")
    for recipe in RECIPES.keys() - ran:
        print(f"| {recipe} | | | {losses[recipe]} | no |")
    best = min([*rivals, DEFAULT], key=lambda engine: np.median(times[engine]))
    print(f"\nAgainst {best}, the fastest that passes: {ratio(times[best], times[OURS])}")
    machine = floor.measure_machine()
    least = floor.floor_seconds(machine, floor.work(model, timed))
    rates = f"{machine.multiplications / 1e9:.0f} GMAC/s and {machine.bytes / 1e9:.0f} GB/s"
    default = np.median(times[DEFAULT])
    print(f"Default {default * 1e3:.1f} ms. Floor in int8 {least * 1e3:.1f} ms, at {rates}.", flush=True)


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", metavar="CASE", help=f"{', '.join(CASES)}, or a folder's name")
    parser.add_argument("--tuningTimeOut", default="180", metavar="SECONDS")
    parser.add_argument("--algorithm", choices=LOSSES, help="in place of the case's own; for a folder, cos")
    parser.add_argument("--epsilon", type=float, help="in place of the case's own; for a folder, 0.01")
    parser.add_argument("--flag", action="append", default=[], help="one more for the sweep, as --flag=--seed=1")
    parser.add_argument("--seconds", type=float, default=15, help="of timing, for each case")
    parser.add_argument("--stock", type=Path, help="keep the stock models and their losses in this folder")
    parser.add_argument("--prepare", action="store_true", help="only fill --stock")
    parser.add_argument("--keep", type=Path, help="leave each case's cache and engines in this folder")
    given = parser.parse_args()
    for name in given.cases:
        case = CASES.get(name, Case(name))
        case = replace(case, algorithm=given.algorithm or case.algorithm, epsilon=given.epsilon or case.epsilon)
        with tempfile.TemporaryDirectory() as temporary:
            run_case(name, case, given, Path(given.keep or temporary) / name)


if __name__ == "__main__":
    main()
