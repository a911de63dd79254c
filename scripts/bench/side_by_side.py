"""Time the engines of several runs of `models.py --keep` in one run, since speed-ups drift between runs."""

import argparse
import os
import random
from pathlib import Path

import numpy as np
from models import CASES, load, printed_session, seconds

ROUNDS = 31


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("kept", type=Path, nargs="+", help="the folders that were given to --keep")
    given = parser.parse_args()
    case = CASES[given.case]
    model = given.folder / case.model
    default = onnxruntime.InferenceSession(model / "model.onnx")
    tuned = [printed_session((folder / given.case / "summary.txt").read_text()) for folder in given.kept]
    sample, times = load(model / "samples", case.traffic)[:1], {session: [] for session in (default, *tuned)}
    for _ in range(ROUNDS):
        for session in random.sample(list(times), len(times)):
            times[session].append(seconds(session, sample, "latency"))
    for folder, session in zip(given.kept, tuned, strict=True):
        print(f"{folder.name}: {np.median(np.divide(times[default], times[session])):.3f}×")


if __name__ == "__main__":
    main()
