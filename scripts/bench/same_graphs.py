"""Whether two versions of the tuner convert a model to the same graphs.

    python scripts/bench/same_graphs.py BEFORE AFTER FOLDER [FOLDER ...] [--routes NAME ...]

BEFORE and AFTER are `tuner` executables, or checkouts with a .venv. Each FOLDER holds model.onnx and samples/. Every
route is built by both with --saveModel, and the models are compared byte for byte, but for their metadata.
The routes for TensorRT-RTX need that package, but no GPU. The exit code is 1 where a pair differs.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import onnx

SAMPLES = 4
ON_CPU = ("--backend=onnxruntime", "--duration=0", "--warmUp=0")
ON_RTX = ("--backend=tensorrt-rtx", "--skipInference", "--computeCapability=8.9")
ANY_LOSS = ("--accuracyAlgorithm=cos", "--accuracyThreshold=inf")


class Recipe(NamedTuple):
    """The regions take these values in turn, by their place in the list, since a version may name them otherwise."""

    flags: tuple[str, ...]
    values: tuple[str, ...]


RECIPES = {
    "int8": Recipe(ON_CPU, ("int8",)),
    "w8": Recipe(ON_CPU, ("w8",)),
    "w4": Recipe(ON_CPU, ("w4",)),
    "mixed": Recipe(ON_CPU, ("int8", "w4", "keep", "int8_token", "int8", "w8")),
    "rtx-fp16": Recipe(ON_RTX, ("fp16",)),
    "rtx-int8": Recipe(ON_RTX, ("int8",)),
}


def executable(given: str) -> Path:
    path = Path(given).absolute()
    return path / ".venv" / "bin" / "tuner" if path.is_dir() else path


def run(command: list, folder: Path) -> str:
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{ran.stdout}{ran.stderr}")
    return ran.stdout


@cache
def region_values(tuner: Path, model: Path, backend_flag: str) -> dict[str, list[str]]:
    listed = run([tuner, "knobs", "precision:", f"--model={model}", backend_flag, "--json"], model.parent)
    regions = {}
    for knob in json.loads(listed)["tuner_options"]:
        if knob["default_value"] == "keep":
            regions[knob["option"]] = knob["allowed_values"].rpartition("=")[2].strip("[]").split("|")
    return regions


def saved_model(tuner: Path, model: Path, samples: Path, recipe: Recipe, folder: Path) -> Path:
    folder.mkdir()
    terms = []
    regions = region_values(tuner, model, recipe.flags[0])
    for (name, allowed), value in zip(regions.items(), cycle(recipe.values)):
        if value in allowed:
            terms.append(f"{name}={value}")
    if not terms:
        sys.exit(f"No region of {model} takes {' or '.join(recipe.values)}, so there is nothing to compare.")
    saved = folder / "saved.onnx"
    flags = [f"--model={model}", f"--loadInputs={samples}", f"--setBuildRoute={' '.join(terms)}"]
    run([tuner, "run", *flags, *recipe.flags, *ANY_LOSS, f"--saveModel={saved}"], folder)
    return saved


def contents(path: Path) -> tuple[str, Counter]:
    """A hash of the whole model but its metadata, which says what wrote it, and the count of each operator."""
    model = onnx.load(path)
    operators = Counter(node.op_type for node in model.graph.node)
    digest = hashlib.sha256()
    # One by one, since protobuf cannot serialise over 2 GiB at once.
    for tensor in model.graph.initializer:
        digest.update(tensor.SerializeToString(deterministic=True))
    model.graph.ClearField("initializer")
    model.ClearField("metadata_props")
    digest.update(model.SerializeToString(deterministic=True))
    return digest.hexdigest(), operators


def compare(tuners: list[Path], folder: Path, recipe: Recipe) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        samples = scratch / "samples"
        samples.mkdir()
        for sample in sorted((folder / "samples").iterdir())[:SAMPLES]:
            (samples / sample.name).symlink_to(sample)
        model = folder / "model.onnx"
        old_hash, old = contents(saved_model(tuners[0], model, samples, recipe, scratch / "before"))
        new_hash, new = contents(saved_model(tuners[1], model, samples, recipe, scratch / "after"))
    if old_hash == new_hash:
        return "same"
    if old == new:
        return "differs: the same operators, in other places or with other constants"
    return f"differs: nodes gone {dict(old - new)}, nodes new {dict(new - old)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", type=executable)
    parser.add_argument("after", type=executable)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--routes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    arguments = parser.parse_args()
    print("| Model | Route | Graphs |\n|---|---|---|")
    verdicts = set()
    for folder in arguments.folders:
        for name in arguments.routes:
            verdict = compare([arguments.before, arguments.after], folder.absolute(), RECIPES[name])
            verdicts.add(verdict)
            print(f"| {folder.name} | `{name}` | {verdict} |", flush=True)
    return 0 if verdicts == {"same"} else 1


if __name__ == "__main__":
    sys.exit(main())
