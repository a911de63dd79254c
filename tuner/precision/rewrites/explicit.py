"""Explicit quantisation, as TensorRT takes it."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.quantising import dequantised, per_channel, rounded
from tuner.precision.rewrites.base import Rewrite

_LARGEST = 127


class Explicit(Rewrite):
    """Symmetric Q/DQ on each operator's input, and weights with a scale for each output channel."""

    scheme, is_calibrated = Scheme.EXPLICIT, True

    def watch(self, network: Network, calibration: Calibration) -> None:
        for operator in self.operators(network).values():
            calibration.watch_range(operator.data)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            operator = network.operators[node]
            data, axis = network.measured(operator.data), operator.output_axis
            scale = np.array(max(data.high, -data.low) / _LARGEST or 1, np.float32)
            weight = dequantised(network, node, *per_channel(operator.weight.read(), axis, _LARGEST), axis)
            node.replace_input_with(0, rounded(network, node, operator.data, scale, np.array(0, np.int8)))
            node.replace_input_with(1, weight)
