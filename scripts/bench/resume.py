"""What a long sweep and a large model cost in time, memory and disk: python -m scripts.bench.resume (Linux)"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.standins.rig import Rig, on

KNOBS = {f"-family{n % 9}:some_knob_name_{n}": ["off", "on"] for n in range(200)}
ENGINE_BYTES = 1 << 20


def peak_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0.0)


def lengthen(rig: Rig, trials: int) -> None:
    """Add made-up trials, shaped like the sweep's real first one."""
    chance = random.Random(0)
    header, default = rig.rows("header")[0], rig.rows("trial")[0]
    rows = [header, default]
    for number in range(1, trials):
        changed = set(chance.sample(list(KNOBS), 6))
        route = " ".join(f"{name}={'on' if name in changed else 'off'}" for name in KNOBS)
        own = {"iter": number, "build_route": route, "identity": f"{number:064x}", "ratio": chance.uniform(1, 1.1)}
        rows.append(default | own | {"ratio_error": 0.01})
    rig.cache.write_text("".join(json.dumps(row) + "\n" for row in rows))


def resume(folder: Path, search: str, trials: int) -> tuple[float, float]:
    """Seconds from the start of the command until its first new trial has ended, and its peak memory by then."""
    rig = Rig(folder)
    rig.script(knobs=KNOBS)
    rig.start(*rig.sweep("--tuneBuildRoutes=-.*=*", f"--tuningSearch={search}", "--maxTrials=1")).communicate()
    lengthen(rig, trials)
    started = time.perf_counter()
    with rig.start(*rig.sweep("--continue", f"--maxTrials={trials + 10}")) as tuner:
        next(line for line in tuner.stderr if line.startswith(f"trial {trials} "))
        found = time.perf_counter() - started, peak_megabytes(tuner.pid)
        tuner.terminate()
        tuner.communicate()
    return found


def parent_megabytes(folder: Path, model_megabytes: int) -> float:
    """The parent's peak over a real sweep on ONNX Runtime."""
    rig = Rig(folder)
    weight = np.random.default_rng(0).standard_normal((1024, 256 * model_megabytes), np.float32)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 1024])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, weight.shape[1]])
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "wide", [x], [y], [numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), rig.model)
    words = rig.sweep("--backend=onnxruntime", "--maxTrials=1", f"--saveEngine={folder}/best.onnx")
    peak = 0.0
    with subprocess.Popen(
        [sys.executable, "-m", "tuner", *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as tuner:
        while tuner.poll() is None:
            peak = max(peak, peak_megabytes(tuner.pid))
            time.sleep(0.005)
    assert tuner.returncode == 0
    return peak


def most_engines_on_disk(folder: Path, routes: int) -> float:
    """In the worst case, where every route beats all before it."""
    rig = Rig(folder)
    names = list(KNOBS)[: routes - 1]
    gains = [on(name, time=0.5 + at / 500) for at, name in enumerate(names)]
    rig.script(*gains, knobs={name: KNOBS[name] for name in names}, engine_bytes=ENGINE_BYTES)
    most = 0
    with rig.start(*rig.sweep("--tuneBuildRoutes=-.*=*"), stderr=subprocess.DEVNULL) as tuner:
        while tuner.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                files = [Path(root, name).stat() for root, _, found in os.walk(rig.engines) for name in found]
                most = max(most, sum({file.st_ino: file.st_size for file in files}.values()))
            time.sleep(0.002)
    assert tuner.returncode == 0
    return most / ENGINE_BYTES


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        print("| Search | 1,000 trials | 10,000 trials | Ratio of times |\n|---|---|---|---|")
        for search in ("fast", "mixed", "full", "adaptive"):
            few, many = (resume(Path(root, f"{search}{count}"), search, count) for count in (1000, 10_000))
            cells = " | ".join(f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in (few, many))
            print(f"| `{search}` | {cells} | {many[0] / few[0]:.1f}× |")
        small, large = (parent_megabytes(Path(root, f"model{size}"), size) for size in (4, 400))
        print(f"\nParent: {small:.0f} MB with a 4 MB model, {large:.0f} MB with a 400 MB one ({large / small:.2f}×).")
        short, long = (most_engines_on_disk(Path(root, f"disk{count}"), count) for count in (20, 200))
        print(f"Disk: at most {short:.1f} engines in a sweep of 20 routes, and {long:.1f} in one of 200.")


if __name__ == "__main__":
    main()
