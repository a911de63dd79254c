"""Dynamic quantisation of matrix products."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.products import in_float32
from tuner.precision.rewrites import outliers
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.scales import pairwise_scale, quantise

_MIN_PEAK = 1e-20


@dataclass(frozen=True)
class Dynamic(Rewrite):
    """The pattern that ONNX Runtime's `quantize_dynamic` writes and its optimisers fuse, on a smoothed input."""

    per_token: bool = False
    """Divide each row by its own peak first, so that one large token does not take the steps of all the others."""
    scheme = Scheme.DYNAMIC

    def takes(self, operator: Operator) -> bool:
        return not operator.is_convolution

    def watch(self, network: Network, calibration: Calibration) -> None:
        outliers.watch(self.operators(network).values(), calibration)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for operator in map(network.operators.__getitem__, chosen):
            multiply = partial(self._product, network, operator)
            in_float32(network, operator, partial(outliers.centred, network, operator, multiply))

    def _product(self, network: Network, operator: Operator, data: ir.Value) -> ir.Value:
        weight, add = operator.matrix(), partial(network.add, operator.node)
        if found := network.measured(operator.data).divisors:
            divisors = np.array(found, np.float32)
            data, weight = add("Mul", data, network.constant(1 / divisors)), weight * divisors[:, None]
        peaks = None
        if self.per_token:
            peaks = network.reduce(operator.node, "ReduceMax", add("Abs", data), [-1], keep=1)
            peaks = add("Max", peaks, network.constant(_MIN_PEAK, np.float32))
            data = add("Div", data, peaks)
        steps = pairwise_scale(weight)
        values, weight_scale = map(network.constant, (quantise(weight, steps, self.element), steps))
        quantiser = add("DynamicQuantizeLinear", data, outputs=3).producer()
        assert quantiser
        data, scale, zero = quantiser.outputs
        sums = add("Cast", add("MatMulInteger", data, values, zero), to=ir.DataType.FLOAT)
        product = add("Mul", sums, add("Mul", scale, weight_scale))
        return add("Mul", product, peaks) if peaks else product
