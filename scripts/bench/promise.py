"""How often ε fails on fresh inputs, over seeded sweeps of small random models: `promise.py cos top1 kl`.

It tunes with the `tuner` that this Python imports, so run it with a release's Python to put that beside it. Each winner
is scored here, without the tuner, on 2,000 fresh requests. The objective is size, so nothing is timed, and the machine
need not be quiet. A request's rows share a loudness and a direction, which skews the losses and ties them together.
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.special import log_softmax
from scipy.stats import binom

import tuner

WIDTHS = (64, 96, 160, 64, 128, 192, 96, 100)
FRESH_REQUESTS = 2000
BEYOND = 0.05
"""The share of inputs that may exceed ε under `cos`, and of sweeps whose promise may fail."""


@dataclass(frozen=True)
class Case:
    """A rule, with the samples to tune on. Each ε admits some layers in 4 bits, and never all."""

    epsilon: float
    samples: int
    rows: int
    output: str


CASES = {
    "cos": Case(0.018, samples=16, rows=1, output="embedding"),
    "top1": Case(0.24, samples=48, rows=8, output="logits"),
    "kl": Case(0.006, samples=16, rows=4, output="logits"),
}


def write_model(path: Path, output: str, rng: np.random.Generator) -> None:
    nodes, weights, last = [], [], "x"
    for layer, shape in enumerate(pairwise(WIDTHS)):
        weight = rng.normal(0, (2 / shape[0]) ** 0.5, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(weight, f"w{layer}"))
        is_last = layer == len(WIDTHS) - 2
        nodes.append(helper.make_node("MatMul", [last, f"w{layer}"], [output if is_last else f"product{layer}"]))
        if not is_last:
            last = f"hidden{layer}"
            nodes.append(helper.make_node("Tanh", [f"product{layer}"], [last]))
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", WIDTHS[0]])
    made = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch", WIDTHS[-1]])
    graph = helper.make_graph(nodes, "layers", [given], [made], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def requests(count: int, rows: int, rng: np.random.Generator) -> np.ndarray:
    direction = rng.standard_normal((count, 1, WIDTHS[0]))
    own = rng.standard_normal((count, rows, WIDTHS[0]))
    loudness = rng.lognormal(0, 0.3, (count, 1, 1))
    return (loudness * (0.6 * direction + 0.8 * own)).astype(np.float32)


def outputs(model: Path, inputs: np.ndarray) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    return np.array([session.run(None, {"x": request})[0] for request in inputs], np.float64)


def fresh_loss(algorithm: str, exact: np.ndarray, found: np.ndarray) -> float:
    """The figure that the promise holds within ε."""
    if algorithm == "top1":
        return float(np.mean(exact.argmax(-1) != found.argmax(-1)))
    if algorithm == "kl":
        theirs, ours = log_softmax(exact, -1), log_softmax(found, -1)
        return float(np.mean(np.sum(np.exp(theirs) * (theirs - ours), -1)))
    similarity = np.sum(exact * found, -1) / np.linalg.norm(exact, axis=-1) / np.linalg.norm(found, axis=-1)
    return float(np.quantile(1 - similarity, 1 - BEYOND))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        os.environ["TUNER_LOCK_DIR"] = name  # nothing is timed, so there is no need to take turns with other sweeps
        yield Path(name)


def sweep(algorithm: str, seed: int, trials: int, folder: Path) -> tuple[float, float]:
    """The winner's fresh loss as a share of ε, and how many times smaller it is than the default."""
    case, rng = CASES[algorithm], np.random.default_rng(seed)
    model, engine = folder / "model.onnx", folder / "best.onnx"
    write_model(model, case.output, rng)
    (folder / "samples").mkdir()
    for number, request in enumerate(requests(case.samples, case.rows, rng)):
        np.savez(folder / "samples" / f"{number}.npz", x=request)
    with contextlib.redirect_stderr(io.StringIO()):
        summary = tuner.tune(
            model,
            backend="onnxruntime",
            loadInputs=str(folder / "samples"),
            tuneBuildRoutes="-ort:threads=1 -precision:.*=[keep|w4]",
            tuningSearch="adaptive",
            tunePrecision=True,
            accuracyAlgorithm=algorithm,
            accuracyThreshold=case.epsilon,
            objective="size",
            maxTrials=trials,
            seed=seed,
            iterations=1,
            duration=0,
            warmUp=0,
            tuningCacheFile=folder / "cache.jsonl",
            saveEngine=engine,
        )
    fresh = requests(FRESH_REQUESTS, case.rows, rng)
    return fresh_loss(algorithm, outputs(model, fresh), outputs(engine, fresh)) / case.epsilon, summary["gain"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("losses", nargs="+", choices=CASES)
    parser.add_argument("--sweeps", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=8)
    given = parser.parse_args()
    for algorithm in given.losses:
        shares, gains = [], []
        for seed in range(given.first_seed, given.first_seed + given.sweeps):
            with scratch_folder() as folder:
                share, gain = sweep(algorithm, seed, given.trials, folder)
            print(f"{algorithm}, seed {seed}: {share:.3f} ε on fresh inputs, {gain:.2f}× smaller", flush=True)
            shares.append(share)
            gains.append(gain)
        failed = sum(share > 1 for share in shares)
        chance = binom.sf(failed - 1, len(shares), BEYOND)
        print(
            f"{algorithm}: the promise failed in {failed} of {len(shares)} sweeps (at a true 5%, so many have a "
            f"chance of {chance:.2g}). Median {np.median(shares):.2f} ε, most {max(shares):.2f} ε; "
            f"{np.mean(gains):.2f}× smaller on average",
            flush=True,
        )


if __name__ == "__main__":
    main()
