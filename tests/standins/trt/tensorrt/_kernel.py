"""What an engine computes: the ONNX model on the CPU, with the faults that its route brought."""

import math
import re

import ml_dtypes
import numpy as np
from simulated_gpu import Fault

DTYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "INT8": np.int8,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT8": np.uint8,
    "BOOL": np.bool_,
}
_DOUBLE = 11


def element_places(shape, format):
    """Where each element lies in memory, by the subscripts in TensorFormat's documentation, and the memory's length."""
    if format == "LINEAR":
        return slice(None), math.prod(shape)
    letters, digits = re.fullmatch(r"(\D+)(\d*)", format).groups()
    axis, width = len(shape) - len(letters), int(digits or 1)
    outer, channels, pixels = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    blocks = (channels + width - 1) // width
    n, c, p = np.indices((outer, channels, pixels)).reshape(3, -1)
    if letters.startswith("C"):
        places = ((n * blocks + c // width) * pixels + p) * width + c % width
    else:
        places = (n * pixels + p) * blocks * width + c
    return places, outer * blocks * width * pixels


class Kernel:
    def __init__(self, header, model):
        self._header, self._last = header, (None, None)
        self.effect = {key: value for effect in header["effects"] for key, value in effect.items()}
        # ONNX Runtime lacks most bfloat16 kernels, and before opset 24 it had no TensorScatter.
        if header["aliases"] or any(tensor["dtype"] == "BF16" for tensor in header["inputs"] + header["outputs"]):
            from onnx.reference import ReferenceEvaluator

            self._session = ReferenceEvaluator(model)
        else:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            self._session = onnxruntime.InferenceSession(model, options)

    def evaluate(self, inputs):
        key = [(array.shape, array.tobytes()) for array in inputs.values()]
        if key != self._last[0]:
            wide = {tensor["name"] for tensor in self._header["inputs"] if tensor["onnx_type"] == _DOUBLE}
            feed = {name: array.astype(np.float64 if name in wide else array.dtype) for name, array in inputs.items()}
            results = zip(self._header["outputs"], self._session.run(None, feed), strict=True)
            self._last = key, {t["name"]: np.asarray(array, DTYPES[t["dtype"]]) for t, array in results}
        return self._last[1]

    def run(self, inputs):
        if self.effect.get("fault"):
            raise Fault("a kernel wrote out of bounds")
        if self.effect.get("unwritten"):
            return {}
        error = np.nan if self.effect.get("nan") else self.effect.get("error", 0)
        outputs = self.evaluate(inputs).items()
        outputs = {name: array + error if error and array.dtype.kind == "f" else array for name, array in outputs}
        if name := self.effect.get("flip"):
            outputs[name] = outputs[name].copy()
            outputs[name].reshape(-1).view(np.uint8)[0] ^= 1
        return outputs
