"""A sweep's time, memory and winner beside a release's: `sweep_time.py MODELS CASE WORK --release CHECKOUT`.

MODELS and CASE are those of `models.py`. Each side's sweep is left in WORK, so `--side release` can run first, and a
later `--side today` is compared with it. The two winners are timed in one run, and scored on the unseen inputs.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from models import CASES, MAX_TIMED, Case, load, loss, printed_session, seconds

ROOT = Path(__file__).resolve().parents[2]
SIDES = ("release", "today")
ROUNDS = 15
ALLOWED_MODELS, ALLOWED_BYTES = 3, 500e6
"""Peak memory may be so many times the model's size, and so much more."""


def write_samples(model: Path, case: Case, folder: Path) -> None:
    if folder.exists():
        return
    folder.mkdir(parents=True)
    for number, sample in enumerate(load(model / "samples", case.traffic)):
        np.savez(folder / f"{number}.npz", **sample)


def standing_bytes(process: psutil.Process) -> int:
    """Of the tuner and its fork server, which are there beside every job."""
    with suppress(psutil.Error):
        return sum(each.memory_info().rss for each in (process, *process.children()))
    return 0


def sweep(source: Path, flags: list[str], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    command = [sys.executable, "-m", "tuner", "run", *flags, f"--tuningCacheFile={folder / 'cache.jsonl'}"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    started, standing = time.perf_counter(), 0
    with (folder / "summary.txt").open("w") as summary:
        process = psutil.Popen(command, stdout=summary, cwd=folder, env=environment)
        looked_at = started
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.05)
            if time.perf_counter() > looked_at + 2:
                standing, looked_at = max(standing, standing_bytes(process)), time.perf_counter()
    took = time.perf_counter() - started
    _, status, usage = ended
    if status:
        sys.exit(f"The sweep in {folder} failed.")
    rows = [json.loads(line) for line in (folder / "cache.jsonl").read_text().splitlines()]
    figures = {
        "seconds": took,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "builds": sum(row["kind"] == "trial" for row in rows),
        "verdict": [row["verdict"] for row in rows if row["kind"] == "result"][-1],
        # The largest job at its peak, and the others at theirs. What they share counts twice.
        "peak_bytes": usage.ru_maxrss * 1024 + standing,
    }
    (folder / "figures.json").write_text(json.dumps(figures))
    print(folder.name, figures, flush=True)


def compare(model: Path, case: Case, work: Path) -> None:
    import onnxruntime

    default = onnxruntime.InferenceSession(model / "model.onnx")
    winners = {side: printed_session((work / side / "summary.txt").read_text()) for side in SIDES}
    unseen = load(model / "unseen", case.traffic)
    timed = random.Random(0).sample(unseen, min(MAX_TIMED, len(unseen)))
    times = {session: [] for session in (default, *winners.values())}
    for _ in range(ROUNDS):
        for session in random.sample(list(times), len(times)):
            times[session].append(seconds(session, timed, "latency"))

    allowed = ALLOWED_MODELS * (model / "model.onnx").stat().st_size + ALLOWED_BYTES
    figures = {side: json.loads((work / side / "figures.json").read_text()) for side in SIDES}
    print(f"\n| | Verdict | Builds | Took | Peak memory, of {allowed / 1e6:.0f} MB | Checked | Unseen loss |")
    print("|---" * 7 + "|")
    for side, own in figures.items():
        speedup = np.median(np.divide(times[default], times[winners[side]]))
        cells = side, own["verdict"], own["builds"], f"{own['seconds']:.0f} s", f"{own['peak_bytes'] / 1e6:.0f} MB"
        checked = f"{speedup:.2f}×", loss(default, winners[side], unseen, case.algorithm)
        print(f"| {' | '.join(map(str, cells + checked))} |", flush=True)
    print(f"\nToday's sweep takes {figures['today']['seconds'] / figures['release']['seconds']:.2f} of the release's.")


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("work", type=Path)
    parser.add_argument("--release", type=Path, help="a checkout of the release")
    parser.add_argument("--side", choices=(*SIDES, "both"), default="both")
    parser.add_argument("--trials", default="15")
    parser.add_argument("--flag", action="append", default=[], help="one more for today's side alone")
    given = parser.parse_args()
    if given.side != "today" and not given.release:
        parser.error("give --release")

    case = CASES[given.case]
    model, work = given.models.resolve() / case.model, given.work.resolve() / given.case
    # In a process of its own, as a child's peak memory starts from its parent's.
    writer = multiprocessing.Process(target=write_samples, args=(model, case, work / "samples"))
    writer.start()
    writer.join()
    flags = [
        "--backend=onnxruntime",
        f"--model={model / 'model.onnx'}",
        f"--loadInputs={work / 'samples'}",
        f"--accuracyAlgorithm={case.algorithm}",
        f"--accuracyThreshold={case.epsilon}",
        f"--maxTrials={given.trials}",
        *case.flags,
    ]
    if given.side != "today":
        sweep(given.release.resolve(), flags, work / "release")
    if given.side != "release":
        sweep(ROOT, flags + given.flag, work / "today")
    if all((work / side / "figures.json").exists() for side in SIDES):
        compare(model, case, work)


if __name__ == "__main__":
    main()
