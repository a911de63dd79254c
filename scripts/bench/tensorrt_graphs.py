"""Our TensorRT graphs of real models beside NVIDIA Model Optimizer's: the compiler's layers, and the loss on a CPU.

    MODELOPT_PYTHON scripts/bench/tensorrt_graphs.py theirs MODELS OUT [MODEL...]
    python -m scripts.bench.tensorrt_graphs layers MODELS OUT [MODEL...]
    python -m scripts.bench.tensorrt_graphs loss MODELS OUT [MODEL...]

MODELS is the folder that `optimum_models.py` fills. `theirs` writes Model Optimizer's graphs into OUT, and needs only
that package. `layers` has TensorRT-RTX build both sides for compute capability 8.9, with no GPU. `loss` runs our int8
graph on the unseen inputs, which calibration never saw.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

MODELS = ("minilm", "whisper-encoder", "dinov2")
FORMATS = ("int8", "fp8")
SAMPLES_FOR_LAYERS = 1
"""Scales decide no fusion."""


def read_samples(folder):
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"), key=lambda path: int(path.stem))]


def largest_samples(source):
    samples = sorted(read_samples(source / "samples"), key=lambda sample: -sum(each.size for each in sample.values()))
    return samples[:SAMPLES_FOR_LAYERS]


def theirs(source, out):
    from modelopt.onnx.quantization import quantize

    (sample,) = largest_samples(source)
    shapes = ",".join(f"{name}:{'x'.join(map(str, array.shape))}" for name, array in sample.items())
    for value in FORMATS:
        path = out / f"{source.name}.{value}.onnx"
        if path.exists():
            continue
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            written = Path(scratch) / path.name
            quantize(
                shutil.copy(source / "model.onnx", scratch),
                value,
                sample,
                calibration_method="max",
                calibration_shapes=shapes,
                calibration_eps=["cpu"],
                output_path=str(written),
                log_level="ERROR",
            )
            written.rename(path)


def converter_for(source, scratch, formats, samples):
    from tests.tuner.backends.trt.networks import Converter

    return Converter(Path(shutil.copy(source / "model.onnx", scratch)), formats, samples)


def layers(source, out):
    from tests.tuner.backends.trt.real_compiler import RefusedError, compile_model
    from tuner.precision.region import ATTENTION

    samples = largest_samples(source)
    shapes = {name: array.shape for name, array in samples[0].items()}

    def count(label, model):
        try:
            engine = compile_model(model, shapes)
        except RefusedError as error:
            print(f"| {source.name} | {label} | refused: {str(error)[:200]} |", flush=True)
            return
        reads = "/".join(sorted({kernel["Inputs"][0]["Datatype"] for kernel in engine.fused_attentions}))
        cells = [f"{len(engine.fused_attentions)} {reads}", len(engine.conversions), len(engine.layers)]
        cells.append(f"{engine.activation_bytes / 1e6:.1f}")
        print(f"| {source.name} | {label} | " + " | ".join(map(str, cells)) + " |", flush=True)

    with tempfile.TemporaryDirectory(dir=out) as scratch:
        converter = converter_for(source, scratch, ("fp16", *FORMATS), samples)
        count("ours, fp16", converter.write(converter.in_turn(["fp16"])))
        for value in FORMATS:
            route = converter.in_turn([value])
            count(f"ours, {value}", converter.write(route))
            count(f"ours, {value}, attention quantised", converter.write(route | {ATTENTION.name: "quantised"}))
            count(f"Model Optimizer, {value}", out / f"{source.name}.{value}.onnx")


def loss(source, out):
    import onnxruntime

    from tuner.graph.ir_model import open_graph, save
    from tuner.precision.region import ATTENTION
    from tuner.precision.simulation import in_float32

    def outputs(model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model, options)
        return [session.run(None, sample)[0].ravel().astype(np.float64) for sample in unseen]

    unseen = read_samples(source / "unseen")
    expected = outputs(source / "model.onnx")
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        converter = converter_for(source, scratch, ["int8"], read_samples(source / "samples"))
        for attention in ATTENTION.values:
            path = converter.write(converter.in_turn(["int8"]) | {ATTENTION.name: attention})
            # ONNX Runtime would otherwise skip the rounding to fp16 between nodes.
            save(in_float32(open_graph(path)), path.parent, path.with_name("rounded.onnx"))
            found = outputs(path.with_name("rounded.onnx"))
            losses = [1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
            print(
                f"| {source.name} | {attention} | {len(losses)} | {np.mean(losses):.1e} | {max(losses):.1e} |",
                flush=True,
            )


HEADINGS = {
    layers: "| Model | Graph | Fused attention | Only convert | Layers | Activations, MB |",
    loss: "| Model | Attention's products | Unseen inputs | Mean cos | Worst cos |",
}


def main():
    step = {each.__name__: each for each in (theirs, layers, loss)}[sys.argv[1]]
    models, out = map(Path, sys.argv[2:4])
    out.mkdir(parents=True, exist_ok=True)
    print(HEADINGS.get(step, ""))
    for name in sys.argv[4:] or MODELS:
        step(models / name, out)


if __name__ == "__main__":
    main()
