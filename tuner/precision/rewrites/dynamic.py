"""Dynamic quantisation of matrix products."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.products import in_float32
from tuner.precision.rewrites import outliers
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.scales import pairwise_scale, quantise

_MIN_PEAK = 1e-20
"""So that a row of zeros is not divided by zero."""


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
        for node in chosen:
            operator = network.operators[node]
            multiply = partial(self._product, network, operator)
            in_float32(network, operator, partial(outliers.centred, network, operator, multiply))

    def _product(self, network: Network, operator: Operator, data: ir.Value) -> ir.Value:
        add = partial(network.add, operator.node)
        weight = operator.matrix()
        measured = network.measured(operator.data)
        if measured.divisors:
            divisors = np.array(measured.divisors, np.float32)
            data = add("Mul", data, network.constant(1 / divisors))
            weight = weight * divisors[:, None]
        if not self.per_token:
            return self._integer_product(network, operator.node, data, weight)
        peaks = network.reduce(operator.node, "ReduceMax", add("Abs", data), [-1], keep=1)
        peaks = add("Max", peaks, network.constant(_MIN_PEAK, np.float32))
        product = self._integer_product(network, operator.node, add("Div", data, peaks), weight)
        return add("Mul", product, peaks)

    def _integer_product(self, network: Network, node: ir.Node, data: ir.Value, weight: Array) -> ir.Value:
        add = partial(network.add, node)
        steps = pairwise_scale(weight)
        weight_values = network.constant(quantise(weight, steps, self.element))
        weight_scale = network.constant(steps)
        quantiser = add("DynamicQuantizeLinear", data, outputs=3).producer()
        assert quantiser
        data_values, data_scale, data_zero = quantiser.outputs
        sums = add("MatMulInteger", data_values, weight_values, data_zero)
        return add("Mul", add("Cast", sums, to=ir.DataType.FLOAT), add("Mul", data_scale, weight_scale))
