"""Export a ResNet-18 with seeded weights from transformers, and eight seeded images: `export_resnet18.py DIR`.

Run it in an environment of its own, made with `pip install torch transformers onnx`. The weights are not trained: the
model serves to compare where quantisers are placed and what builds, neither of which depends on their values.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import ResNetConfig, ResNetForImageClassification

folder = Path(sys.argv[1])
(folder / "samples").mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
images = np.random.default_rng(0).standard_normal((8, 1, 3, 224, 224), np.float32)
for number, image in enumerate(images):
    np.savez(folder / "samples" / f"{number}.npz", pixel_values=image)
model, names = (
    ResNetForImageClassification(config).eval(),
    {"input_names": ["pixel_values"], "output_names": ["logits"]},
)
torch.onnx.export(model, (torch.tensor(images[0]),), folder / "model.onnx", opset_version=17, dynamo=False, **names)
