"""One route file, checked on a network as each of PyTorch's two exporters writes it.

python scripts/bench/exporters.py [--torch PYTHON] [--objective NAME]

PYTHON is an interpreter with `pip install torch onnx onnxscript`. The weights are seeded, not trained: regions are
found by structure alone. The check holds a speed-up, which takes a quiet machine, or under `size` the engine's bytes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

EXPORTERS = {"TorchScript": False, "torch.export": True}
WIDTH, SIDE, SAMPLES = 192, 64, 8
EPSILON = 1e-2


def network():
    """Convolutions, two transformer blocks and a head, which the exporters name and lower differently."""
    import torch
    from torch import nn

    class Block(nn.Module):
        """Attention and a feed-forward layer."""

        def __init__(self):
            super().__init__()
            self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            self.before, self.after = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

        def forward(self, x):
            normed = self.before(x)
            heads = (each(normed).unflatten(2, (4, -1)).transpose(1, 2) for each in (self.query, self.key, self.value))
            x = x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
            return x + self.mlp(self.after(x))

    class Network(nn.Module):
        """An image classifier."""

        def __init__(self):
            super().__init__()
            stages = [(3, 32), (32, 96), (96, WIDTH)]
            layers = ((nn.Conv2d(*sizes, 3, 2, 1), nn.BatchNorm2d(sizes[1]), nn.ReLU()) for sizes in stages)
            self.stem = nn.Sequential(*(layer for stage in layers for layer in stage))
            self.blocks = nn.Sequential(Block(), Block())
            self.head = nn.Linear(WIDTH, 100)

        def forward(self, image):
            return self.head(self.blocks(self.stem(image).flatten(2).transpose(1, 2)).mean(1))

    torch.manual_seed(0)
    return Network().eval()


def export(folder):
    """Each exporter's model, the samples, and one more image with PyTorch's own answer."""
    import torch

    model, images = network(), torch.randn(SAMPLES + 1, 1, 3, SIDE, SIDE)
    (folder / "samples").mkdir()
    for number, image in enumerate(images[1:]):
        np.savez(folder / f"samples/{number}.npz", image=image.numpy())
    np.savez(folder / "unseen.npz", image=images[0].numpy(), logits=model(images[0]).detach().numpy())
    names = {"input_names": ["image"], "output_names": ["logits"]}
    for name, dynamo in EXPORTERS.items():
        torch.onnx.export(model, (images[0],), folder / f"{name}.onnx", dynamo=dynamo, external_data=False, **names)


def run(folder, *words):
    ran = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if ran.returncode not in (0, 1) or not ran.stdout:
        raise SystemExit(ran.stderr)
    return ran.stdout


def tuner(folder, *words):
    return json.loads(run(folder, sys.executable, "-m", "tuner", *words, "--json"))


def loss_without_the_tuner(folder, engine):
    import onnxruntime

    unseen = np.load(folder / "unseen.npz")
    [ours], [theirs] = onnxruntime.InferenceSession(engine).run(None, {"image": unseen["image"]})[0], unseen["logits"]
    return 1 - ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)


def tune_and_check(folder, objective, first, second):
    shutil.copy(folder / f"{first}.onnx", folder / "model.onnx")
    rule = ("--accuracyAlgorithm=cos", f"--accuracyThreshold={EPSILON}")
    search = ("--backend=onnxruntime", "--tuneBuildRoutes=-ort:threads=1", "--tunePrecision", "--tuningSearch=adaptive")
    budget = ("--maxTrials=4", "--duration=0.2", "--warmUp=50", "--overwrite", "--saveRoute=route.yaml")
    rule += (f"--objective={objective}",)
    tuned = tuner(folder, "run", "--model=model.onnx", "--loadInputs=samples", *rule, *search, *budget)
    if not tuned["changes"]:
        raise SystemExit(f"The sweep's verdict is {tuned['verdict']}, so the route names no region.")
    shutil.copy(folder / f"{second}.onnx", folder / "model.onnx")
    [found] = tuner(folder, "check", "route.yaml", f"--saveEngine={second}.engine.onnx")["files"]
    print(f"Tuned on {first}'s export, checked on {second}'s: {found['verdict']}")
    print(f"  The route converts {len(tuned['changes'])} regions.")
    for line in (*found["notes"], *(reason["message"] for reason in found["reasons"])):
        print(f"  {line}")
    if found["engine"]:
        unseen = loss_without_the_tuner(folder, folder / found["engine"])
        if found["speedup"]:
            print(f"  speed-up {tuned['speedup']:.2f}x, then {found['speedup']:.2f}x")
        print(f"  {tuned['engine_bytes']:,} bytes, then {found['engine_bytes']:,}")
        print(f"  cos {tuned['loss']['logits']:.2g}, then {found['loss']['logits']:.2g}")
        print(f"  cos of the delivered engine from PyTorch, on an unseen image: {unseen:.2g}", flush=True)
    return found["verdict"] == "pass" and unseen <= EPSILON


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch", default=sys.executable, metavar="PYTHON", help="default: this one")
    parser.add_argument("--export", type=Path, metavar="DIR", help="only write the models and samples there")
    parser.add_argument("--objective", choices=("latency", "size"), default="latency")
    arguments = parser.parse_args()
    if arguments.export:
        export(arguments.export)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([arguments.torch, __file__, f"--export={scratch}"], check=True, stdout=subprocess.DEVNULL)
        orders = EXPORTERS, reversed(EXPORTERS)
        passed = [tune_and_check(Path(scratch), arguments.objective, *order) for order in orders]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
