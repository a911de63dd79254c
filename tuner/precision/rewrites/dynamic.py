"""Dynamic quantisation of matrix products."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.editing import attribute
from tuner.precision import smoothing
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.quantising import MAX_7_BITS, per_channel
from tuner.precision.rewrites.base import Rewrite


class Dynamic(Rewrite):
    """The pattern that ONNX Runtime's `quantize_dynamic` writes and its optimisers fuse, on a smoothed input."""

    scheme, is_calibrated = Scheme.DYNAMIC, True

    def takes(self, operator: Operator) -> bool:
        return not operator.is_convolution

    def watch(self, network: Network, calibration: Calibration) -> None:
        by_input = defaultdict(list)
        for operator in self.operators(network).values():
            if not operator.is_nested:
                by_input[operator.data].append(operator)
        for data, products in by_input.items():
            calibration.watch_channels(data, partial(smoothing.divisors, products))

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            network.replace(node.outputs[0], partial(self._product, network, network.operators[node]))

    def _product(self, network: Network, operator: Operator) -> ir.Value:
        node, data, weight = operator.node, operator.data, operator.matrix()
        add = partial(network.add, node)
        if not operator.is_nested and (found := network.measured(data).divisors):
            divisors = np.array(found, np.float32)
            data, weight = add("Mul", data, network.constant(1 / divisors)), weight * divisors[:, None]
        values, weight_scale = map(network.constant, per_channel(weight, 1, MAX_7_BITS))
        quantiser = add("DynamicQuantizeLinear", data, outputs=3).producer()
        assert quantiser
        data, scale, zero = quantiser.outputs
        sums = add("Cast", add("MatMulInteger", data, values, zero), to=ir.DataType.FLOAT)
        result = add("Mul", sums, add("Mul", scale, weight_scale))
        addend, beta = (*node.inputs, None)[2], attribute(node, "beta", 1.0)
        if not (addend and beta):
            return result
        return add("Add", result, addend if beta == 1 else add("Mul", addend, network.constant(beta, np.float32)))
