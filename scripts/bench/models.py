"""Tune a real model's precision, then check each saved engine without the tuner.

    python scripts/demo_model.py minilm && python scripts/bench/models.py minilm --epsilon 1e-2
    python scripts/export_resnet.py resnet && python scripts/bench/models.py resnet --epsilon 1e-3

The check runs the lines that the tuner printed, and times that session against a default InferenceSession.
"""

import argparse
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np

from tuner.backends.ort import cpu
from tuner.reports.summary import summarise
from tuner.store.reading import read_cache

SEARCH = ["--tunePrecision", "--tuningTimeOut=300"]
CASES = {
    "adaptive": [*SEARCH, "--maxTrials=40"],
    "mixed": [*SEARCH, "--tuningSearch=mixed", "--maxTrials=40"],
    "mixed-fast": [*SEARCH, "--tuningSearch=mixed-fast"],
    "all-int8": ["--setBuildRoute=-precision:.*=int8"],
}
PEER = "quantize_dynamic"
ROUNDS, RUNS = 15, 7
SPIN_DOWN = 0.08
"""Seconds for the other session's threads to stop spinning."""


def tune(model_folder: Path, flags: list[str], scratch: Path) -> str:
    inputs = [f"--model={model_folder / 'model.onnx'}", f"--loadInputs={model_folder / 'samples'}"]
    outputs = [f"--saveEngine={scratch / 'best.onnx'}", f"--tuningCacheFile={scratch / 'cache.jsonl'}"]
    command = [sys.executable, "-m", "tuner", "run", "--backend=onnxruntime", *inputs, *outputs, *flags]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def printed_session(summary: str):
    lines = summary[summary.index("    import onnxruntime") :].split("\n\n")[0]
    scope = {}
    exec(textwrap.dedent(lines), scope)
    return scope["session"]


def median_ms(session, sample) -> float:
    time.sleep(SPIN_DOWN)
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        session.run(None, sample)
        times.append((time.perf_counter() - start) * 1000)
    return float(np.median(times))


def cosine_loss(default, tuned, sample) -> float:
    a, b = (session.run(None, sample)[0].ravel().astype(np.float64) for session in (default, tuned))
    return float(1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def plain_session(model: Path):
    # Imported after the tuner, which turns the runtime's telemetry off.
    import onnxruntime

    return onnxruntime.InferenceSession(model)


def check(model_folder: Path, tuned) -> list[str]:
    default = plain_session(model_folder / "model.onnx")
    samples = [dict(np.load(path)) for path in sorted((model_folder / "samples").glob("*.npz"))]
    loss = max(cosine_loss(default, tuned, sample) for sample in samples)
    rounds = np.array([[median_ms(session, samples[0]) for session in (default, tuned)] for _ in range(ROUNDS)])
    return [f"{np.median(rounds[:, 0] / rounds[:, 1]):.2f}×", f"{loss:.1e}", f"{np.median(rounds[:, 0]):.1f} ms"]


def measure(model_folder: Path, case: str, flags: list[str], scratch: Path) -> list[str]:
    start = time.perf_counter()
    printed = tune(model_folder, [*flags, *CASES[case]], scratch)
    seconds = time.perf_counter() - start
    print(printed, file=sys.stderr)
    result = summarise(read_cache(scratch / "cache.jsonl"))
    claim = "{:.2f}× ({:.2f} to {:.2f})".format(result.speedup, *result.interval) if result.interval else "-"
    reported = [str(sum(result.trials.values())), f"{seconds:.0f} s", claim, f"{max(result.loss.values()):.1e}"]
    return [case, result.verdict, *reported, *check(model_folder, printed_session(printed))]


def measure_peer(model_folder: Path, quantised: Path) -> list[str]:
    """ONNX Runtime's own quantiser, on every matrix product."""
    from onnxruntime.quantization import quantize_dynamic

    options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
    quantize_dynamic(model_folder / "model.onnx", quantised, **options)
    return [PEER, *["-"] * 5, *check(model_folder, plain_session(quantised))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds model.onnx and samples/")
    parser.add_argument("--epsilon", required=True, help="the largest cos loss")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, PEER], default=list(CASES))
    parser.add_argument("--seed", default="0")
    parser.add_argument("--keep", type=Path, help="leave each case's cache and engine in this folder")
    arguments = parser.parse_args()
    header = ["Search", "Verdict", "Builds", "Took", "Speed-up", "Loss", "Checked speed-up", "Checked loss", "Default"]
    rows = [header, ["---"] * len(header)]
    with tempfile.TemporaryDirectory() as temporary:
        for case in arguments.cases:
            if case == PEER:
                rows.append(measure_peer(arguments.folder, Path(temporary) / "quantised.onnx"))
                continue
            epsilon = "inf" if case == "all-int8" else arguments.epsilon
            flags = ["--accuracyAlgorithm=cos", f"--accuracyThreshold={epsilon}", f"--seed={arguments.seed}"]
            rows.append(measure(arguments.folder, case, flags, Path(arguments.keep or temporary) / case))
    print(cpu.description(), *(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
