"""Export microsoft/resnet-50 and eight photographs for it: `export_resnet.py DIR`.

Writes DIR/model.onnx and DIR/samples/*.npz. Run it in an environment of its own, made with
`pip install torch transformers onnx scikit-image scikit-learn`: the tuner needs none of the large ones.
The photographs are the sample data of scikit-image and scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from skimage import data
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageClassification

REPOSITORY = "microsoft/resnet-50"
SIDE = 224
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def photographs() -> list[np.ndarray]:
    return [
        data.astronaut(),
        data.chelsea(),
        load_sample_image("china.jpg"),
        data.camera(),
        data.stereo_motorcycle()[0],
        data.rocket(),
        data.coffee(),
        load_sample_image("flower.jpg"),
    ]


def pixel_values(photograph: np.ndarray) -> np.ndarray:
    square = ImageOps.fit(Image.fromarray(photograph).convert("RGB"), (SIDE, SIDE), Image.Resampling.BICUBIC)
    normalised = (np.asarray(square) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    for number, photograph in enumerate(photographs()):
        np.savez(folder / "samples" / f"{number}.npz", pixel_values=pixel_values(photograph))
    torch.onnx.export(
        AutoModelForImageClassification.from_pretrained(REPOSITORY).eval(),
        (torch.zeros(1, 3, SIDE, SIDE),),
        folder / "model.onnx",
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
