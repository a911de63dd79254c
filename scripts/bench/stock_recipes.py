"""ONNX Runtime's own quantisers, each called as its documentation advises for this CPU."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import onnx

PER_CHANNEL_OPSET = 13
ALL_BUT_CONVOLUTIONS = ["Attention", "EmbedLayerNormalization", "Gather", "LSTM", "MatMul", "Transpose"]
"""`ConvInteger` is slower than float32."""

Samples = Iterable[dict]


def has_vnni() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "vnni" in info.read_text()


def dynamic(model: Path, samples: Samples, result: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    options = {"per_channel": True, "reduce_range": not has_vnni(), "extra_options": {"EnableSubgraph": True}}
    quantize_dynamic(model, result, ALL_BUT_CONVOLUTIONS, **options)


def static(model: Path, samples: Samples, result: Path) -> None:
    """On the convolutional backbone where there is one, and else on the products."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static

    class Reader(CalibrationDataReader):
        """The samples, once."""

        remaining = iter(samples)

        def get_next(self) -> dict | None:
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory(dir=result.parent) as folder:
        prepared = Path(folder) / "prepared.onnx"
        quant_pre_process(model, prepared, skip_symbolic_shape=True)
        proto = onnx.load(prepared)
        if next(entry.version for entry in proto.opset_import if not entry.domain) < PER_CHANNEL_OPSET:
            onnx.save(onnx.version_converter.convert_version(proto, PER_CHANNEL_OPSET), prepared)
        chosen = _backbone(proto.graph) or {"op_types_to_quantize": ["Gemm", "MatMul"]}
        del proto
        quantize_static(prepared, result, Reader(), per_channel=True, activation_type=QuantType.QUInt8, **chosen)


def _backbone(graph: onnx.GraphProto) -> dict | None:
    """All that leads to a convolution, unless the convolutions are just a transformer's stem."""
    if sum(node.op_type == "Conv" for node in graph.node) < 3:
        return None
    needed, nodes = set(), []
    for node in reversed(graph.node):
        if node.op_type == "Conv" or needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return {
        "nodes_to_quantize": [node.name for node in nodes],
        "op_types_to_quantize": ["Add", "Clip", "Conv", "MaxPool", "Relu"],
    }


def narrow_weights(bits: int, model: Path, samples: Samples, result: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(model), bits=bits, block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    quantiser.model.save_model_to_file(str(result))


RECIPES: dict[str, Callable[[Path, Samples, Path], None]] = {
    "quantize_dynamic": dynamic,
    "quantize_static": static,
    "MatMulNBits8": partial(narrow_weights, 8),
    "MatMulNBits4": partial(narrow_weights, 4),
}


def quantise(name: str, model: Path, samples: Samples, result: Path) -> None:
    logging.disable(logging.WARNING)
    RECIPES[name](model, samples, result)
