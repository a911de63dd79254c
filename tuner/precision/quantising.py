"""Turning weights and ranges into int8, with the arithmetic of ONNX Runtime's quantiser."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto
from onnxruntime.quantization.quant_utils import compute_scale_zp, get_qmin_qmax_for_qType, quantize_nparray

from tuner.backends.precision import PrecisionStyle
from tuner.precision.calibration import Measured
from tuner.precision.graphs import attribute
from tuner.precision.operators import Operator
from tuner.precision.plan import Quantised, Store

Array = NDArray[Any]
_LARGEST_BIAS = 1 << 30


def grid(measured: Measured, style: PrecisionStyle) -> tuple[Array, Array]:
    """A tensor's scale and zero point. TensorRT takes only symmetric int8; ONNX Runtime is fastest on uint8."""
    symmetric = style == "tensorrt"
    limits = get_qmin_qmax_for_qType(TensorProto.INT8 if symmetric else TensorProto.UINT8, symmetric=symmetric)
    low, high = (np.array(value, np.float32) for value in (measured.low, measured.high))
    zero, scale = compute_scale_zp(low, high, *limits, symmetric=symmetric)
    return np.asarray(scale, np.float32), np.asarray(zero)


def matrix(product: Operator) -> Array:
    """The weight as inputs by outputs, with a Gemm's transpose and factor folded in."""
    weight = product.weight.read() if product.output_axis == 1 else product.weight.read().T
    return np.asarray(weight * np.float32(attribute(product.node, "alpha", 1)))


def dynamic_weight(product: Operator, divisors: Array | None, store: Store) -> Quantised:
    """`divisors` are what each input channel is divided by, which the weight makes up for."""
    weight = matrix(product) if divisors is None else matrix(product) * divisors[:, None]
    values, scale = _per_channel(weight, 1, "onnxruntime")
    return Quantised(store.add(values), store.add(scale))


def tensorrt_weight(operator: Operator, store: Store) -> Quantised:
    values, scale = _per_channel(operator.weight.read(), operator.output_axis, "tensorrt")
    return _stored(values, scale, operator.output_axis, store)


def convolution(operator: Operator, data: Measured, store: Store) -> tuple[Quantised, Quantised]:
    """The weight and bias for ONNX Runtime, given what was measured of the convolution's input."""
    weight = operator.weight.read()
    bias = operator.bias.read().astype(np.float64) if operator.bias else np.zeros(len(weight))
    data_scale, _ = grid(data, "onnxruntime")
    # A channel whose weights are all but zero needs a coarser scale, or its bias would overflow int32.
    values, scale = _per_channel(weight, 0, "onnxruntime", least_scale=np.abs(bias) / data_scale / _LARGEST_BIAS)
    if data.means is not None:
        # Rounding errors do not cancel over inputs that are mostly positive. The bias takes up their mean.
        groups = attribute(operator.node, "group", 1)
        errors = (values * _along(scale, 0, weight.ndim) - weight).reshape(*weight.shape[:2], -1).sum(2)
        bias -= (errors.reshape(groups, -1, weight.shape[1]) * data.means.reshape(groups, 1, -1)).sum(2).ravel()
    bias_scale = scale * data_scale
    limit = np.iinfo(np.int32).max
    with np.errstate(all="ignore"):
        bias_values = np.nan_to_num(np.rint(bias / bias_scale)).clip(-limit, limit).astype(np.int32)
    return _stored(values, scale, 0, store), _stored(bias_values, bias_scale, 0, store)


def _per_channel(
    weight: Array, axis: int, style: PrecisionStyle, least_scale: Array | float = 0
) -> tuple[Array, Array]:
    # x86 CPUs without VNNI add pairs of products in 16 bits, which overflow unless weights keep to 7 bits.
    low, high = get_qmin_qmax_for_qType(TensorProto.INT8, reduce_range=style == "onnxruntime", symmetric=True)
    peaks = np.abs(weight).max(tuple(other for other in range(weight.ndim) if other != axis))
    scale = np.maximum(peaks / np.float64(high), least_scale).astype(np.float32)
    scale[scale < np.finfo(np.float32).tiny] = 1
    with np.errstate(invalid="ignore"):
        return quantize_nparray(TensorProto.INT8, weight, _along(scale, axis, weight.ndim), 0, low, high), scale


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if other == axis else 1 for other in range(rank)])


def _stored(values: Array, scale: Array, axis: int, store: Store) -> Quantised:
    return Quantised(store.add(values), store.add(scale), store.add(np.zeros(scale.shape, values.dtype)), axis)
