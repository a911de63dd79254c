"""Open default and tuned engines on another CPU: `portability.py DIR [--release TUNER] [--quick]`.

DIR holds resnet50 and minilm, as `optimum_models.py` writes them. The depthwise CNN has MobileNet's layers and random
weights. The other CPU is the one that `valgrind --tool=none` presents, which has AVX2 and no VNNI, so run this on
AVX-512. Each engine is opened by a plain session and by the lines that its sweep printed.

With `--release`, the `tuner` command of an earlier release tunes ResNet-50 too, and the two winners are timed in turns.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

OTHER_CPU = Path(__file__).parents[2] / "tests/tuner/backends/ort/other_cpu.py"
TUNER = [sys.executable, "-m", "tuner"]
EPSILON = 0.01
"""The cosine loss that a tuned engine may have against its model."""
MAX_DIFFERENCE = {"default": 1e-8, "tuned": EPSILON / 2}
"""In cosine loss between the CPUs. In int8, a float rounding error moves values by whole steps, and that spreads."""
ROUNDS = 41
SPIN_DOWN_SECONDS = 0.06
MOBILENET_BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]


def write_depthwise(folder: Path) -> Path:
    generator, nodes, weights = np.random.default_rng(0), [], []

    def convolve(x: str, inputs: int, outputs: int, side: int, stride: int = 1, group: int = 1) -> str:
        name = f"conv{len(weights)}"
        values = generator.normal(size=(outputs, inputs // group, side, side))
        values *= np.sqrt(2 / values[0].size)
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"{name}.weight"))
        layout = {"pads": [side // 2] * 4, "strides": [stride] * 2, "group": group}
        nodes.append(helper.make_node("Conv", [x, f"{name}.weight"], [f"{name}.sum"], name, **layout))
        nodes.append(helper.make_node("Relu", [f"{name}.sum"], [f"{name}.result"]))
        return f"{name}.result"

    x, width = convolve("image", 3, 32, 3, stride=2), 32
    for outputs, stride in MOBILENET_BLOCKS:
        x = convolve(x, width, width, 3, stride, group=width)
        x, width = convolve(x, width, outputs, 1), outputs
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 128, 128])
    features = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, width, 4, 4])
    graph = helper.make_graph(nodes, "depthwise", [image], [features], weights)
    for part in ("samples", "unseen"):
        (folder / part).mkdir(parents=True)
        for number in range(16):
            np.savez(folder / part / f"{number}.npz", image=generator.normal(size=(1, 3, 128, 128)).astype(np.float32))
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx"
    )
    return folder


def tune(command: list[str], model: Path, engine: Path, flags: list[str]) -> None:
    """Leave the engine, with its printed lines and an unseen input beside it."""
    files = [f"--model={model / 'model.onnx'}", f"--loadInputs={model / 'samples'}", f"--saveEngine={engine}"]
    with tempfile.TemporaryDirectory() as work:
        arguments = [*command, "run", "--backend=onnxruntime", *files, *flags]
        ran = subprocess.run(arguments, cwd=work, capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"{engine.stem} failed:\n{ran.stdout}{ran.stderr}")
    print(f"{engine.stem}: {ran.stdout.splitlines()[0]}", flush=True)
    lines = ran.stdout[ran.stdout.index("    import onnxruntime") :].split("\n\n")[0]
    engine.with_suffix(".py").write_text(textwrap.dedent(lines))
    shutil.copyfile(min((model / "unseen").glob("*.npz")), engine.with_suffix(".npz"))


def run_engines(folder: Path, emulator: list[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    ran = subprocess.run([*emulator, sys.executable, OTHER_CPU, folder], check=True, stdout=subprocess.PIPE)
    return dict(np.load(folder / "outputs.npz")), json.loads(ran.stdout)


def cosine_loss(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first.ravel().astype(np.float64), second.ravel().astype(np.float64)
    return float(1 - first @ second / np.linalg.norm(first) / np.linalg.norm(second))


def all_are_right_or_refused(folder: Path) -> bool:
    here, errors = run_engines(folder, [])
    if errors:
        sys.exit(f"Engines do not open on the CPU that made them: {errors}")
    there, errors = run_engines(folder, ["valgrind", "--tool=none", "-q"])
    wrong = 0
    print("\n| Engine | Opened by | Cosine loss between the CPUs | |\n|---|---|---|---|")
    for key in sorted(here):
        name, way = key.split()
        if key in errors:
            print(f"| {name} | {way} | | refused: {errors[key]} |")
            continue
        loss = cosine_loss(there[key], here[f"{name} snippet"])
        is_right = loss <= MAX_DIFFERENCE[name.rpartition("-")[2]]
        wrong += not is_right
        print(f"| {name} | {way} | {loss:.1e} | {'right' if is_right else 'WRONG'} |")
    return not wrong


def printed_session(engine: Path) -> ort.InferenceSession:
    scope = {}
    exec(engine.with_suffix(".py").read_text(), scope)
    return scope["session"]


def race(model: Path, ours: Path, released: Path) -> None:
    sessions = {
        "the release's winner, by its printed lines": printed_session(released),
        "our winner, by its printed lines": printed_session(ours),
        "our winner, in a plain session": ort.InferenceSession(ours),
        "the model, in a plain session": ort.InferenceSession(model / "model.onnx"),
    }
    inputs, times = dict(np.load(ours.with_suffix(".npz"))), {name: [] for name in sessions}
    for _ in range(ROUNDS):
        for name in random.sample(list(sessions), len(sessions)):
            # The threads of the session before spin on for a while.
            time.sleep(SPIN_DOWN_SECONDS)
            sessions[name].run(None, inputs)
            start = time.perf_counter()
            for _ in range(3):
                sessions[name].run(None, inputs)
            times[name].append(time.perf_counter() - start)
    baseline = next(iter(times.values()))
    print("\n| ResNet-50 | Speed, as a multiple of the first row's |\n|---|---|")
    for name, taken in times.items():
        print(f"| {name} | {np.median(np.divide(baseline, taken)):.3f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", help="the `tuner` command of the release to race against")
    parser.add_argument("--quick", action="store_true", help="put every region in int8, in place of a search")
    given = parser.parse_args()
    if not shutil.which("valgrind"):
        sys.exit("Install valgrind, which presents the other CPU.")
    default = ["--maxTrials=1", "--duration=0"]
    tuned = ["--tunePrecision", "--accuracyAlgorithm=cos", f"--accuracyThreshold={EPSILON}", "--maxTrials=20"]
    if given.quick:
        tuned = [
            "--setBuildRoute=-precision:.*=int8",
            "--accuracyAlgorithm=cos",
            "--accuracyThreshold=0.5",
            "--duration=0",
        ]
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        engines = work / "engines"
        engines.mkdir()
        resnet = given.folder.resolve() / "resnet50"
        for model in (resnet, resnet.with_name("minilm"), write_depthwise(work / "depthwise")):
            tune(TUNER, model, engines / f"{model.name}-default.onnx", default)
            tune(TUNER, model, engines / f"{model.name}-tuned.onnx", tuned)
        is_portable = all_are_right_or_refused(engines)
        if given.release:
            tune([given.release], resnet, work / "released.onnx", tuned)
            race(resnet, engines / "resnet50-tuned.onnx", work / "released.onnx")
    sys.exit(0 if is_portable else 1)


if __name__ == "__main__":
    main()
